"""Ladders whose laws are known."""

import json
import math
from dataclasses import replace

import numpy
import pytest
import torch

from megatron_ext import DirgeoError, Edit
from megatron_ext.cli.main import main
from megatron_ext.experiments.comparison.health import count_spikes
from megatron_ext.experiments.comparison.study import Study
from megatron_ext.experiments.folder import Entry
from megatron_ext.experiments.ladder.scaling import Rung, Scaling
from megatron_ext.experiments.ladder.section import ladder_table
from megatron_ext.experiments.ladder.trend import Target, sizes_of, trends_of
from megatron_ext.experiments.probes import probe_model, round_weight
from tests.examples.scripts import RECIPES, printed_command
from tests.experiments.simulated import run, verdicts, write_launch


def law(compute, exponent=0.15):
    return 1.8 + 1.6 * (compute / 1e18) ** -exponent


def ladder(multiplier, seconds=1.0, seeds=3, computes=(1e18, 4e18, 16e18), noise=1e-4):
    """The arm is the baseline with `multiplier(compute)` times the compute."""
    random = numpy.random.default_rng(0)
    return [
        run(
            site,
            seed,
            law(compute * factor) + random.normal(0, noise),
            seconds=time,
            settings={"hidden_size": str(width)},
            flops_per_token=compute / 1000,
            name=f"{site}-{width}-{seed}",
        )
        for width, compute in enumerate(computes, 1)
        for site, factor, time in (("none", 1, 1), ("value-full", multiplier(compute), seconds))
        for seed in range(seeds)
    ]


def trend(runs, target="10x"):
    [only] = trends_of(sizes_of(Study(runs)), Target.parse(target))
    return only


@pytest.mark.parametrize("has_gain", [True, False])
def test_the_intervals_hold_the_truth_as_often_as_they_say(has_gain, trials=500):
    """Seeds move a loss by 0.01 in all sizes alike, and by 0.001 to 0.004 more in each run."""
    random, hits, gains = numpy.random.default_rng(0), numpy.zeros(3), 0
    for _ in range(trials):
        computes = 1e18 * random.choice([2.5, 4, 6]) ** numpy.arange(random.choice([3, 3, 4, 5]))
        exponent, noise, ratio = random.uniform(0.08, 0.3), random.uniform(0.001, 0.004), 1 + has_gain * 0.02
        first, power = has_gain * random.uniform(0, 0.4), has_gain * random.uniform(-0.04, 0.04)
        target, luck = 10 * computes[-1], random.normal(0, 0.01, random.choice([2, 3, 3, 5]))
        worth = {x: math.exp(first) * (x / 1e18) ** power for x in (*computes, target)}
        rungs = []
        for compute in computes:
            base, own = (
                law(compute * x, exponent) + luck + random.normal(0, noise, len(luck))
                for x in (1, worth[compute])
            )
            rungs.append(Rung(compute, dict(enumerate(base)), dict(enumerate(own - base)), ratio))
        scaling = Scaling(rungs)
        truths = [
            math.prod(worth[x] for x in computes) ** (1 / len(computes)) / ratio,
            worth[target] / ratio,
            law(target * worth[target] / ratio, exponent) - law(target, exponent),
        ]
        found = scaling.multiplier(), *scaling.forecast(target)
        hits += [x.low <= truth <= x.high for x, truth in zip(found, truths, strict=True)]
        gains += found[0].low > 1
    print(f"RESULT multiplier, forecast and its loss hold {hits / trials}; a gain in {gains / trials:.1%}")
    assert all(0.90 <= share <= 0.99 for share in hits / trials)
    assert gains / trials > 0.5 if has_gain else gains / trials <= 0.05


def test_the_multiplier_pays_for_the_step_time_and_is_forecast():
    found = trend(ladder(lambda compute: 1.5, seconds=1.02), "7B:10B")
    assert found.scaling.multiplier().value == pytest.approx(1.5 / 1.02, rel=0.01)
    assert (found.target, found.with_size, found.along_a_run) == (4.2e20, "holds", "holds")
    multiplier, change = found.forecast
    assert multiplier.low < 1.5 / 1.02 < multiplier.high
    assert change.value == pytest.approx(law(4.2e20 * 1.5 / 1.02) - law(4.2e20), rel=0.05)


def test_noisy_step_times_at_one_size_do_not_tilt_the_forecast():
    noisy = {"value-full-1-0": 1.1, "value-full-1-1": 1.3, "value-full-1-2": 1.6}
    timed = {seconds: ladder(lambda compute: 2, seconds) for seconds in (1, *noisy.values())}
    found = trend([timed[noisy.get(x.folder.name, 1)][i] for i, x in enumerate(timed[1])])
    (charged,) = {rung.time_ratio for rung in found.rungs}
    assert charged >= 1.1 and f"the most that any showed, {charged - 1:+.1%}" in found.sentence()
    assert found.forecast[0].value == pytest.approx(2 / charged, rel=0.02)


@pytest.mark.parametrize(("power", "word"), [(0.1, "grows"), (-0.1, "shrinks")])
def test_it_says_which_way_the_gain_moves(power, word):
    runs = ladder(lambda compute: 1.5 * (compute / 1e18) ** power)
    for each in (each for each in runs if not each.edit.is_none):
        each.curves["lm loss validation"][500] += power
    found = trend(runs)
    assert (found.with_size, found.along_a_run) == (word, word)
    assert found.forecast[0].value == pytest.approx(1.5 * 160**power, rel=0.03)


@pytest.mark.parametrize(
    ("options", "target", "reason"),
    [
        ({"computes": (1e18, 8e18)}, "10x", "needs three sizes"),
        ({"computes": (1e18, 1.4e18, 1.8e18)}, "10x", "only 1.8 times the compute"),
        ({"seeds": 1}, "10x", "one seed"),
        ({}, "1000x", "reaches only"),
        ({"noise": 0.03}, "100x", "too wide|clearly enough"),
    ],
)
def test_a_ladder_that_cannot_support_a_forecast_says_so(options, target, reason):
    found = trend(ladder(lambda compute: 1.5, **options), target)
    assert found.forecast is None and any(x in found.sentence() for x in reason.split("|"))


def test_a_size_whose_runs_are_not_whole_is_left_out_and_named():
    runs = ladder(lambda compute: 1.5)
    runs[-1].curves["lm loss validation"][1000] = math.nan
    found = trend(runs)
    assert found.forecast is None and "leaves out none (hidden_size 3)" in found.sentence()
    assert "value-full-3-2" in found.sentence()
    other_data = [replace(x, settings=x.settings | {"data_path": x.settings["hidden_size"]}) for x in runs]
    assert sizes_of(Study(other_data)) == []


@pytest.mark.parametrize("text", ["7B", "x", "0x", "1e999", "7B:"])
def test_a_target_that_could_be_misread_is_refused(text):
    with pytest.raises(DirgeoError, match="7B:140B"):
        Target.parse(text)


def test_compare_finds_the_sizes_in_runs_that_it_did_not_plan(tmp_path, capsys):
    for width, loss in (256, 3), (64, 4), (128, 3.4):
        for site, seed in ((site, seed) for site in ("none", "value-full") for seed in (1, 2)):
            last = loss - (site != "none") * (0.1 + seed / 1000)
            write_launch(
                tmp_path / f"{site}{width}{seed}",
                Edit(site),
                seed,
                [5, last],
                hidden_size=width,
                num_layers=2,
                lr=1 / width,
            )
    assert main(["compare", "--json", str(tmp_path)]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [size["name"] for size in result["sizes"]] == [f"none (hidden_size {x})" for x in (64, 128, 256)]
    assert result["sizes"][0]["flops"] == 6 * 64 * 2 * (12 * 64 + 8) * 20 * 64
    assert result["trends"][0]["is_gain"] and all(arm["rates"] is None for arm in result["arms"])


def test_a_spike_is_counted_once_and_noise_never():
    losses = 3 + numpy.linspace(1, 0, 2000) + numpy.random.default_rng(0).normal(0, 0.02, 2000)
    assert count_spikes(run("none", 1, 0, curves={"lm loss": dict(enumerate(losses))})) == 0
    losses[[500, 501, 502, 1500]] += 0.5
    assert count_spikes(run("none", 1, 0, curves={"lm loss": dict(enumerate(losses))})) == 2


def test_a_probe_gives_the_models_own_loss_by_position_and_with_rounded_weights():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, initializer_range=0.3, **sizes)).eval()
    # Its own best guesses, which any damage makes less likely.
    windows = model.generate(torch.arange(3, 23)[:, None], min_length=12, max_length=12, do_sample=False)
    embeddings = model.get_input_embeddings().weight.clone()
    whole, start = (model(x, labels=x).loss.item() for x in (windows, windows[:, :3].contiguous()))
    probe = probe_model(model, windows)
    assert list(probe.by_position) == ["2", "4", "8", "11"]
    assert (probe.loss, probe.by_position["2"]) == pytest.approx((whole, start))
    assert 0 < abs(probe.by_bits["8"] - whole) < abs(probe.by_bits["4"] - whole)
    assert torch.equal(model.get_input_embeddings().weight, embeddings)
    weight = torch.randn(2, 32)
    step = weight.abs().amax(1, keepdim=True) / 7
    torch.testing.assert_close(round_weight(weight, 4), (weight / step).round() * step)


def test_the_recipe_plans_the_papers_three_small_sizes(tmp_path, capsys):
    arguments = "--dry-run", "--json", "--seeds", "2", "--", "--global-batch-size", "128"
    command = printed_command(
        RECIPES / "ladder.sh", *arguments, DATA_PATH="corpus", OUTPUT_DIR=str(tmp_path / "out")
    )
    assert main(command[command.index("ab") :]) == 0
    runs = json.loads(capsys.readouterr().out)["runs"]
    assert [(x["name"], x["tokens"] // (128 * 2048)) for x in runs[::4]] == [
        ("296m-none", 4000),
        ("436m-none", 10_000),
        ("528m-none", 20_000),
    ]


def planned(runs):
    """As `dirgeo ab --arm --size` plans them, which declares that the arms' flags are meant to differ."""
    entries = (
        Entry(x.folder.name.rsplit("-", 2)[0], [], x.seed, None, 0, True, "", f"w{x.settings['hidden_size']}")
        for x in runs
    )
    return [replace(x, entry=entry) for x, entry in zip(runs, entries, strict=True)]


def test_an_arm_is_never_judged_against_the_baseline_of_another_size():
    runs = [x for x in planned(ladder(lambda compute: 1)) if not x.folder.name.startswith("none-3")]
    found = verdicts(runs)["value-full (w3)"]
    assert (found.word, found.is_fair) == ("cannot tell", False)
    assert "it has the size w3, and its baseline the size w1" in found.sentence


def test_a_size_that_has_not_trained_shows_no_figures():
    runs = [
        replace(x, curves={}, settings={}, flops_per_token=None) if x.entry.size == "w3" else x
        for x in planned(ladder(lambda compute: 1.5))
    ]
    sizes = sizes_of(Study(runs))
    assert ladder_table(sizes, trends_of(sizes, Target())).rows[-1] == ["w3", "", "", "", "", "n/a"]
