"""What must hold for every verdict, on simulated experiments with crashes, NaNs and relaunches."""

import math
from dataclasses import replace
from pathlib import Path

import numpy
import pytest

from megatron_ext import Edit
from megatron_ext.experiments.reading import run_from
from megatron_ext.run_record import Ending, LaunchRecord
from tests.experiments.simulated import verdicts

ARM, RANK = "value-full", {"hurts": 0, "cannot tell": 1, "helps": 2}
DAMAGE = ("crash", "NaN", "stopped by NaN", "explosion", "never started", "restart", "resume")


class Experiment:
    """Arms whose curves cross, so that reading them early gives the wrong answer."""

    def __init__(self, seed, has_difference):
        self.random = random = numpy.random.default_rng(seed)
        self.steps = numpy.linspace(0, 1000, random.choice([2, 3, 6]), dtype=int)[1:]
        rates = 1e-3 * 2.0 ** numpy.arange(random.choice([1, 1, 2, 4]))
        by_rate, luck = random.normal(0, 0.1, len(rates)), random.normal(0, 0.05, random.integers(2, 6))
        noise, jitter = random.choice([0.003, 0.02]), random.choice([0, 0.005, 0.5])
        self.launches = {}
        for site in ("none", ARM, "residual-attn"):
            differs = has_difference and site != "none"
            gain, cost = differs * random.normal(0, 0.1), 1 + differs * random.choice([0, 0.01, 0.1])
            for rate, penalty in zip(rates, by_rate, strict=True):
                fall = random.uniform(0.3, 1.5)
                for seed, own in enumerate(luck):
                    losses = 3 + gain + penalty + own + random.normal(0, noise, len(self.steps))
                    losses += fall * (1 - self.steps / 1000) ** 2
                    seconds = cost * math.exp(random.normal(0, jitter))
                    self.launches[f"{site}-{rate}-{seed}."] = [
                        self._launch(site, rate, seed, losses, seconds)
                    ]

    def _launch(self, site, rate, seed, losses, seconds):
        curve = dict(zip(self.steps.tolist(), losses.tolist(), strict=True))
        curves = {"lm loss": curve, "lm loss validation": curve, "tokens": {step: 8 * step for step in curve}}
        curves["iteration-time"] = dict.fromkeys(curve, seconds)
        settings = {"seed": seed, "lr": float(rate), "eval_iters": 1}
        return LaunchRecord(
            0, last_step=1000, settings=settings, edit=Edit(site), curves=curves, ending=Ending.FINISHED
        )

    def damage(self):
        """Damage some runs, and return the names of those that are no longer whole."""
        broken, share = set(), self.random.choice([0.05, 0.15, 0.4])
        for name, [whole] in self.launches.items():
            if self.random.random() > share:
                continue
            kind, cut = self.random.choice(DAMAGE), int(self.random.choice([0, *self.steps[:-1]]))
            part = replace(whole, curves=between(whole, 0, cut), ending=None)
            ended = dict.fromkeys(("lm loss", "lm loss validation"))
            wild = whole.curves["lm loss"] | {1000: math.nan if kind == "NaN" or len(self.steps) == 1 else 9}
            self.launches[name] = {
                "crash": [part],
                "stopped by NaN": [replace(part, ending=Ending.DIVERGED)],
                "never started": [replace(part, curves={})],
                "restart": [whole, replace(part, time=1, curves=between(whole, 0, max(cut, self.steps[0])))],
                "resume": [
                    part,
                    replace(whole, time=1, start=cut, start_tokens=8 * cut, curves=between(whole, cut, 1000)),
                ],
            }.get(kind, [replace(whole, curves=whole.curves | dict.fromkeys(ended, wild))])
            if kind != "resume" and not (kind == "restart" and len(self.steps) == 1):
                broken.add(name)
        return broken

    def runs(self):
        return [run_from(Path(name), launches) for name, launches in self.launches.items()]


def between(launch, after, last):
    curves = {
        tag: {s: x for s, x in curve.items() if after < s <= last} for tag, curve in launch.curves.items()
    }
    return {tag: curve for tag, curve in curves.items() if curve}


def slowed(run, factor):
    times = {step: factor * x for step, x in run.curves.get("iteration-time", {}).items()}
    return replace(run, curves=run.curves | {"iteration-time": times}) if times else run


@pytest.fixture(params=[150, pytest.param(1000, marks=pytest.mark.slow)])
def count(request):
    return request.param


def test_only_an_arms_own_runs_and_its_baselines_decide(count):
    words = []
    for seed in range(count):
        experiment = Experiment(seed, has_difference=True)
        broken, runs, random = experiment.damage(), experiment.runs(), experiment.random
        found, own = verdicts(runs)[ARM], [run for run in runs if run.edit.sites != ("residual-attn",)]
        if not any(run.has_trained for run in own):
            continue
        words.append(found.word)
        assert verdicts(own)[ARM] == found, seed
        others = [
            replace(own[i], folder=Path(str(name))) for name, i in enumerate(random.permutation(len(own)))
        ]
        again = verdicts(others)[ARM]
        assert (again.word, again.sentence.split(". ")[0]) == (found.word, found.sentence.split(". ")[0]), (
            seed
        )
        assert all(name in found.sentence for name in broken if not name.startswith("residual")), seed
        factor = random.choice([1.01, 1.2, 2.1, 50])
        slower = verdicts([slowed(run, factor) if run.edit.sites == (ARM,) else run for run in own])[ARM]
        assert RANK[slower.word] <= RANK[found.word], seed
    print("RESULT", {word: words.count(word) for word in RANK})
    assert all(words.count(word) > count / 30 for word in RANK)


def test_with_no_true_difference_damage_seldom_makes_it_say_helps(count):
    helps = 0
    for seed in range(count):
        experiment = Experiment(seed, has_difference=False)
        experiment.damage()
        helps += verdicts(experiment.runs())[ARM].word == "helps"
    print(f"RESULT helps {helps / count:.1%}")
    assert helps / count <= 0.05
