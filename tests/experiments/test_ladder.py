"""Ladders whose laws are known."""

import csv
import json
import math
import os
from dataclasses import replace
from itertools import permutations, product
from pathlib import Path

import numpy
import pytest
import torch
from scipy.interpolate import PchipInterpolator

from megatron_ext import DirgeoError, Edit
from megatron_ext.cli.main import main
from megatron_ext.experiments.comparison.study import Study
from megatron_ext.experiments.folder import RunEntry
from megatron_ext.experiments.ladder.reach import Shortfall, Target, shortfall, sizes_to_add
from megatron_ext.experiments.ladder.scaling import Rung, Scaling
from megatron_ext.experiments.ladder.trend import NoFit, is_telling, sizes_of, trends_of
from megatron_ext.experiments.probes import probe_model, round_weight
from megatron_ext.experiments.report.health import count_spikes
from megatron_ext.experiments.report.ladder import ladder_table
from megatron_ext.experiments.report.wording import trend_sentence
from tests.examples.scripts import RECIPES, printed_command
from tests.experiments.simulated import run, verdicts, write_launch


def law(compute, exponent=0.15):
    return 1.8 + 1.6 * (compute / 1e18) ** -exponent


def ladder(multiplier, seconds=1.0, seeds=3, computes=(1e18, 4e18, 16e18), noise=1e-4, exponent=0.15):
    """The arm is the baseline with `multiplier(compute)` times the compute."""
    random = numpy.random.default_rng(0)
    return [
        run(
            site,
            seed,
            law(compute * factor, exponent) + random.normal(0, noise),
            seconds=time,
            settings={"hidden_size": width},
            flops_per_token=compute / 1000,
            name=f"{site}-{width}-{seed}",
        )
        for width, compute in enumerate(computes, 1)
        for site, factor, time in (("none", 1, 1), ("value-full", multiplier(compute), seconds))
        for seed in range(seeds)
    ]


FIVE = [1e18 * 4**power for power in range(5)]


def trend(runs, target="10x"):
    [only] = trends_of(sizes_of(Study(runs)), Target.parse(target))
    return only


def rung_of(compute, base, own, ratio=1):
    return Rung(compute, dict(enumerate(base)), dict(enumerate(own - base)), ratio)


@pytest.mark.parametrize("trials", [150, pytest.param(500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("has_gain", [True, False])
def test_the_intervals_hold_the_truth_as_often_as_they_say(has_gain, trials):
    """As in published runs, a loss lies 0.008 to 0.04 off the law, and a smallest size often much more.

    A random share of that offset is the same in both arms. Seeds add 0.001 to 0.004.
    """
    random, hits, gains, trends = numpy.random.default_rng(0), numpy.zeros(3), 0, 0
    for _ in range(trials):
        computes = 1e18 * random.choice([2.5, 4, 6]) ** numpy.arange(random.integers(3, 7))
        exponent, noise, ratio = random.uniform(0.1, 0.22), random.uniform(0.001, 0.004), 1 + has_gain * 0.02
        first, power = has_gain * random.uniform(0, 0.4), has_gain * random.uniform(-0.04, 0.04)
        scatter, shared = 0.008 * 5 ** random.random(), random.random()
        odd = random.normal(0, 0.3) if random.random() < 0.3 else 0
        target, luck = 10 * computes[-1], random.normal(0, 0.01, random.choice([2, 3, 3, 5]))
        worth = {x: math.exp(first) * (x / 1e18) ** power for x in (*computes, target)}
        rungs = []
        for compute in computes:
            offset = random.normal(0, scatter * math.sqrt(shared)) + (odd if compute == 1e18 else 0)
            offsets = offset + random.normal(0, scatter * math.sqrt(1 - shared), (2, 1))
            losses = law(compute * numpy.array([[1], [worth[compute]]]), exponent) + offsets + luck
            rungs.append(rung_of(compute, *(losses + random.normal(0, noise, losses.shape)), ratio))
        scaling = Scaling(rungs)
        truths = [
            math.prod(worth[x] for x in computes) ** (1 / len(computes)) / ratio,
            worth[target] / ratio,
            law(target * worth[target] / ratio, exponent) - law(target, exponent),
        ]
        found = scaling.multiplier(), *scaling.forecast(target)
        hits += [x.low <= truth <= x.high for x, truth in zip(found, truths, strict=True)]
        gains += not found[0].low <= 1 <= found[0].high
        trends += not scaling.growth().low <= 1 <= scaling.growth().high
    print(
        f"RESULT held {hits / trials}; a difference in {gains / trials:.1%}; a trend in {trends / trials:.1%}"
    )
    leeway = 0 if trials == 500 else 0.02
    assert all(0.90 - leeway <= share <= 0.99 + leeway / 4 for share in hits / trials)
    assert gains / trials > 0.4 if has_gain else max(gains, trends) / trials <= 0.05 + leeway


def test_forecasts_from_published_runs_hold_what_was_measured():
    """One corpus is the baseline and another the arm. The runs have one seed, so noise stands for more."""
    if not (path := Path(os.environ.get("DIRGEO_TEST_DATA", ""), "scaling/runs.csv")).exists():
        pytest.skip("DIRGEO_TEST_DATA does not name a folder with scaling/runs.csv")
    rows = list(csv.DictReader(path.read_text().splitlines()))
    corpora = sorted({row["trained_on"] for row in rows})
    computes = sorted({6.0 * int(row["parameters"]) * int(row["tokens"]) for row in rows})
    texts = [name for name in rows[0] if name.startswith("loss_")]
    random, held = numpy.random.default_rng(0), []
    for pair, text in product(permutations(corpora, 2), texts):
        base, own = ([float(row[text]) for row in rows if row["trained_on"] == name] for name in pair)
        compute_at = PchipInterpolator(base[::-1], numpy.log(computes)[::-1], extrapolate=False)
        for first, end in (x for x in product(range(3), range(3, 6)) if x[1] - x[0] >= 3):
            if 1 / 5 < (truth := math.exp(compute_at(own[end])) / computes[end]) < 5:
                rungs = [
                    rung_of(computes[i], *random.normal([[base[i]], [own[i]]], 0.002, (2, 3)))
                    for i in range(first, end)
                ]
                found = Scaling(rungs).forecast(computes[end])[0]
                held += [found.low <= truth <= found.high] if is_telling(found) else []
    print(f"RESULT {sum(held)} of {len(held)} forecasts hold the next size's multiplier")
    assert len(held) >= 40 and sum(held) >= 0.85 * len(held)


@pytest.mark.parametrize(("size", "offset"), [(1, 0.02), (1, -0.02), (2, 0.03), (0, 0.4), (0, -0.2)])
def test_a_size_that_lies_off_the_law_is_not_taken_for_its_curvature(size, offset):
    random = numpy.random.default_rng(0)
    rungs = [
        rung_of(x, *random.normal(law(x * numpy.array([[1], [1.2]])) + offset * (i == size), 0.001, (2, 3)))
        for i, x in enumerate((1e18, 4e18, 16e18))
    ]
    found = Scaling(rungs).forecast(16e19)[0]
    assert found.low < 1.2 < found.high < 3


def test_the_multiplier_pays_for_the_step_time_and_is_forecast():
    found = trend(ladder(lambda compute: 1.5, seconds=1.02, computes=FIVE), "7B:100B")
    assert found.scaling.multiplier().value == pytest.approx(1.5 / 1.02, rel=0.02)
    assert (found.target, found.with_size, found.along_a_run) == (4.2e21, "holds", "holds")
    multiplier, change = found.forecast
    assert multiplier.low < 1.5 / 1.02 < multiplier.high
    assert change.value == pytest.approx(law(4.2e21 * 1.5 / 1.02) - law(4.2e21), rel=0.1)


def test_noisy_step_times_at_one_size_do_not_tilt_the_forecast():
    noisy = {"value-full-1-0": 1.1, "value-full-1-1": 1.3, "value-full-1-2": 1.6}
    timed = {seconds: ladder(lambda compute: 2, seconds) for seconds in (1, *noisy.values())}
    found = trend([timed[noisy.get(x.folder.name, 1)][i] for i, x in enumerate(timed[1])])
    (charged,) = {rung.time_ratio for rung in found.rungs}
    assert charged >= 1.1 and f"the highest measured overhead, which is {charged - 1:+.1%}" in trend_sentence(
        found
    )
    assert found.forecast[0].value == pytest.approx(2 / charged, rel=0.1)


@pytest.mark.parametrize(("power", "word"), [(0.1, "grows"), (-0.1, "shrinks")])
def test_it_says_which_way_the_gain_moves(power, word):
    runs = ladder(lambda compute: 1.5 * (compute / 1e18) ** power, computes=FIVE)
    for each in (each for each in runs if not each.edit.is_none):
        each.curves["lm loss validation"][500] += power
    found = trend(runs)
    assert (found.with_size, found.along_a_run) == (word, word)
    assert found.forecast[0].value == pytest.approx(1.5 * 2560**power, rel=0.05)


@pytest.mark.parametrize(
    ("options", "target", "reason"),
    [
        ({"computes": (1e18, 8e18)}, "10x", Shortfall.FEW_SIZES),
        ({"computes": (1e18, 1.7e18, 2.9e18)}, "10x", Shortfall.NARROW_SPAN),
        ({"exponent": 0.001}, "10x", NoFit.FLAT_LAW),
        ({"seeds": 1}, "10x", NoFit.ONE_SEED),
        ({}, "1000x", Shortfall.TOO_FAR),
        ({"noise": 0.03}, "100x", NoFit.TOO_WIDE),
    ],
)
def test_a_ladder_that_cannot_support_a_forecast_says_so(options, target, reason):
    found = trend(ladder(lambda compute: 1.5, **options), target)
    assert (found.forecast, found.no_forecast) == (None, reason) and "forecast" in trend_sentence(found)


def test_the_proposed_sizes_reach_any_target():
    random = numpy.random.default_rng(0)
    for _ in range(300):
        computes, target = (
            list(10 ** random.uniform(18, 19, random.integers(1, 5))),
            10 ** random.uniform(17, 25),
        )
        added = sizes_to_add(computes, target)
        assert not shortfall([*computes, *added], target) and bool(added) == bool(shortfall(computes, target))
        assert max(added, default=0) <= max(2 * max(computes), target / 50)


def test_sizes_may_have_their_own_context():
    runs = [
        replace(x, settings=x.settings | {"seq_length": x.settings["hidden_size"]})
        for x in ladder(lambda c: 1.5)
    ]
    assert trend(runs).forecast


def test_a_size_whose_runs_are_not_whole_is_left_out_and_named():
    runs = ladder(lambda compute: 1.5)
    runs[-1].curves["lm loss validation"][1000] = math.nan
    found = trend(runs)
    assert found.forecast is None and "leaves out none (hidden_size 3)" in trend_sentence(found)
    assert "value-full-3-2" in trend_sentence(found)
    other_data = [
        replace(x, settings=x.settings | {"data_path": str(x.settings["hidden_size"])}) for x in runs
    ]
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
    arguments = "--dry-run", "--skip-flag-check", "--json", "--seeds", "2", "--", "--global-batch-size", "128"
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
        RunEntry(
            x.folder.name.rsplit("-", 2)[0], [], x.seed, None, 0, True, "", f"w{x.settings['hidden_size']}"
        )
        for x in runs
    )
    return [replace(x, entry=entry) for x, entry in zip(runs, entries, strict=True)]


def test_an_arm_is_never_judged_against_the_baseline_of_another_size():
    runs = [x for x in planned(ladder(lambda compute: 1)) if not x.folder.name.startswith("none-3")]
    found = verdicts(runs)["value-full (w3)"]
    assert (found.word, found.is_fair) == ("cannot tell", False)
    assert "It has the size w3, and its baseline the size w1" in found.sentence


def test_a_size_that_has_not_trained_shows_no_figures():
    runs = [
        replace(x, curves={}, settings={}, flops_per_token=None) if x.entry.size == "w3" else x
        for x in planned(ladder(lambda compute: 1.5))
    ]
    sizes = sizes_of(Study(runs))
    assert ladder_table(sizes, trends_of(sizes, Target())).rows[-1] == ["w3", "", "", "", ""]
