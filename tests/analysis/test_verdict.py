"""The verdict on simulated arms, whose true difference is known."""

from pathlib import Path

import numpy
import pytest

from megatron_ext import Edit
from megatron_ext.analysis.comparison.caveats import caveats
from megatron_ext.analysis.comparison.paired import Comparison
from megatron_ext.analysis.comparison.rates import RateSweep
from megatron_ext.analysis.comparison.runs import Run
from megatron_ext.analysis.comparison.verdict import verdict_on

SITES = ("none", "value-full")
slow = pytest.mark.slow


def run(site, seed, last, rate=0.1, seconds=1.0):
    """The loss falls by 0.001 with each of 1,000 steps."""
    curves = {"lm loss validation": {step: last + (1000 - step) / 1000 for step in (500, 1000)}}
    curves |= {"lm loss": {1000: last}, "iteration-time": {1000: seconds}}
    return Run(Path(f"{site}-{rate}-{seed}"), Edit(site), seed, {"lr": str(rate)}, curves, None)


def verdict(gains, seconds=1.0):
    runs = [run("none", seed, 3.0) for seed in range(len(gains))]
    runs += [run("value-full", seed, 3.0 - gain, seconds=seconds) for seed, gain in enumerate(gains)]
    comparison = Comparison(runs)
    return verdict_on(comparison, comparison.arms[1])


def test_a_gain_must_outlast_the_step_time_that_it_costs():
    gains = [0.049, 0.05, 0.051]
    assert verdict(gains).word == verdict(gains, seconds=1.02).word == "helps"
    # At 1.25 times the step time, the edit is 200 steps behind when the baseline ends.
    slow = verdict(gains, seconds=1.25)
    assert slow.word == "hurts"
    assert "-0.050 ± 0.002 at equal tokens, and by +0.150 ± 0.002 at equal cost" in slow.sentence
    assert verdict([-gain for gain in gains]).word == "hurts"
    assert verdict([-0.01, 0, 0.01], seconds=0.5).word == "cannot tell"  # a luckier machine is no gain


def test_the_seeds_that_it_asks_for_would_tell():
    undecided = verdict([0.0, 0.02, 0.04])
    assert (undecided.word, verdict([0.1]).word, verdict([0.1]).seeds_needed) == ("cannot tell",) * 2 + (3,)
    random = numpy.random.default_rng(0)
    words = [verdict(random.normal(0.02, 0.02, undecided.seeds_needed)).word for _ in range(300)]
    assert 0.72 < words.count("helps") / len(words) < 0.92


@pytest.mark.parametrize("rates", [1, pytest.param(3, marks=slow), 6])
@pytest.mark.parametrize("seeds", [pytest.param(2, marks=slow), 3, pytest.param(5, marks=slow)])
@pytest.mark.parametrize("noise", [(0.02, 0.02), (0.005, 0.04)], ids=["equal noise", "a noisier edit"])
def test_with_no_true_difference_it_seldom_says_helps(rates, seeds, noise):
    """No rate is truly better, which is where picking the best one flatters most."""
    random, trials, helps, naive = numpy.random.default_rng(seeds), 600, 0, []
    for _ in range(trials):
        runs = [
            run(site, seed, 3 + luck + random.normal(0, spread), rate + 1)
            for seed, luck in enumerate(random.normal(0, 0.05, seeds))
            for site, spread in zip(SITES, noise, strict=True)
            for rate in range(rates)
        ]
        sweep = RateSweep(runs)
        comparison = sweep.at_own_rates() if rates > 1 else Comparison(runs)
        helps += verdict_on(comparison, comparison.arms[1]).word == "helps"
        best = Comparison([x for x in runs if x.rate == sweep.best_rate(x.edit.sites[0])])
        naive.append(verdict_on(best, best.arms[1]).word == "helps")
    print(f"RESULT helps {helps / trials:.1%}; at the rates that look best {numpy.mean(naive):.1%}")
    assert helps / trials <= 0.05


def test_each_arm_is_reported_at_its_own_rate_and_at_the_baselines():
    losses = {"none": {1: 3.2, 2: 3.0, 4: 3.1}, "value-full": {1: 3.2, 2: 2.95, 4: 2.8}}
    runs = [
        run(site, seed, loss, rate)
        for site in SITES
        for rate, loss in losses[site].items()
        for seed in (1, 2)
    ]
    sweep = RateSweep(runs)
    own, shared = sweep.at_own_rates(), sweep.at_baselines_rate("none")
    assert own.loss_difference(own.arms[1]).mean == pytest.approx(-0.2)
    assert shared.loss_difference(shared.arms[1]).mean == pytest.approx(-0.05)
    assert [text for text in caveats(own, sweep) if "rate" in text] == [
        "The best rate of value-full, 4, is the highest that was tried. Try one beyond it."
    ]
