"""The verdict on simulated arms, whose true difference is known."""

import json
import math
from dataclasses import replace

import numpy
import pytest

from megatron_ext import DirgeoError, Edit
from megatron_ext.checkpoints.history import Change
from megatron_ext.experiments.comparison.study import Study
from megatron_ext.experiments.comparison.verdict import Why
from megatron_ext.experiments.folder import RunEntry
from megatron_ext.experiments.overheads import Overheads
from megatron_ext.experiments.report.warnings import warnings_of
from megatron_ext.experiments.runs import Beginning, Phase
from megatron_ext.geometry.ramp import Ramp
from megatron_ext.run_record import Ending
from megatron_ext.settings.definition import RunDefinition
from tests.experiments.simulated import run, verdict, verdicts

SITES = ("none", "value-full")
GAINS = [0.049, 0.05, 0.051]
slow = pytest.mark.slow


def arms(gains=GAINS, seconds=1.0, base=None, **own):
    times = seconds if isinstance(seconds, list) else [seconds] * len(gains)
    runs = [run("none", seed, 3.0, **(base or {})) for seed in range(len(gains))]
    return runs + [
        run("value-full", seed, 3.0 - x, seconds=times[seed], **own) for seed, x in enumerate(gains)
    ]


def sweep(losses, seeds=3):
    return [
        run(site, seed, loss + seed / 1000 * (site != "none"), rate)
        for site in SITES
        for rate, loss in losses[site].items()
        for seed in range(seeds)
    ]


def damaged(runs, names, **fields):
    return [
        run(x.edit, x.seed, 2, x.rate, name=x.folder.name, **fields) if x.folder.name in names else x
        for x in runs
    ]


def test_a_gain_must_outlast_the_step_time_that_it_costs():
    assert verdict(arms()).word == verdict(arms(seconds=1.02)).word == "helps"
    # At 1.25 times the step time, the edit is 200 steps behind when the baseline ends.
    slower = verdict(arms(seconds=1.25))
    assert slower.word == "hurts"
    assert "-0.050 ± 0.002 at equal tokens, and by +0.150 ± 0.002 at equal cost" in slower.sentence
    assert verdict(arms([-gain for gain in GAINS])).word == "hurts"
    assert verdict(arms([-0.01, 0, 0.01], 0.5)).word == "cannot tell"  # a luckier machine is no gain


def test_a_cost_that_falls_before_the_first_validation_is_never_forgiven():
    assert "by at best +0.450" in (twice := verdict(arms(seconds=2.1))).sentence and twice.word == "hurts"
    once = {"steps": [1000]}
    assert verdict(arms(seconds=1.5, base=once, **once)).word == "cannot tell"
    # With the training loss of every step, a single validation is enough.
    for seconds, word in (1.01, "helps"), (1.5, "hurts"):
        runs = arms(seconds=seconds, base=once, **once)
        for each in runs:
            each.curves["lm loss"] = {step: 4 - step / 1000 for step in range(1, 1001)}
        assert verdict(runs).word == word


def test_arms_are_compared_at_equal_tokens_and_not_at_equal_steps():
    doubled = verdict(arms(batch=2, seconds=2))
    assert doubled.word == "hurts" and "+0.450 ± 0.002 at equal tokens, and by +0.450" in doubled.sentence
    # Under a decaying rate, the longer run has not had its chance.
    decaying = {"settings": {"lr_decay_style": "cosine"}}
    assert "longer schedule" in verdict(arms(batch=2, seconds=2, base=decaying, **decaying)).sentence
    # The baseline's line between two validations is above its true curve, and 3.25 is above its next point.
    between = verdict(arms([x - 0.25 for x in GAINS], base={"batch": 4, "seconds": 4}, batch=3, seconds=3))
    assert between.word == "cannot tell" and "same tokens" in between.sentence


@pytest.mark.parametrize("seconds", [[0.11, 4.8, 1], [1, 1, 5.4], [0.5, 3, 4], [1.01, 1.3, 6]])
def test_noisy_step_times_do_not_decide(seconds):
    for sign, word in (1, "helps"), (-1, "hurts"):
        found = verdict(arms([sign * gain for gain in GAINS], seconds))
        assert found.word == word and "step times are unusable" in found.sentence
        assert "at equal cost" not in found.sentence


def test_one_run_on_a_bad_node_does_not_hide_a_slow_arm():
    assert verdict(arms(seconds=[1.5, 1.5, 15])).word == "hurts"
    assert verdict(arms(seconds=[1.5, 3, 15])).word == "hurts"
    elsewhere = verdict(arms(seconds=0.5, base={"hardware": {"device": "A"}}, hardware={"device": "B"}))
    assert "different hardware" in elsewhere.sentence


def test_a_known_overhead_replaces_the_measured_one(tmp_path):
    (path := tmp_path / "qualify.json").write_text(
        json.dumps({"overhead": {"value-full": 0.25}, "device": "H"})
    )
    for given in "25%", "value-full=25%", str(path):
        found = verdict(arms(seconds=[0.5, 1, 4]), overheads=Overheads.parse([given]))
        assert found.word == "hurts" and "+0.150 ± 0.002 at equal cost" in found.sentence
    assert verdict(arms(seconds=3), overheads=Overheads.parse(["1%"])).word == "helps"
    for mistake in "1.2", "x%", "nan%", "-100%", "other=1%":
        with pytest.raises(DirgeoError, match="--overhead"):
            verdict(arms(), overheads=Overheads.parse([mistake]))


def test_the_seeds_that_it_asks_for_would_tell():
    undecided, single = verdict(arms([0.0, 0.02, 0.04])), verdict(arms([0.1]))
    assert (undecided.word, single.word, single.seeds_needed) == ("cannot tell", "cannot tell", 3)
    random = numpy.random.default_rng(0)
    words = [verdict(arms(random.normal(0.02, 0.02, undecided.seeds_needed))).word for _ in range(150)]
    assert 0.72 < words.count("helps") / len(words) < 0.92


@pytest.mark.parametrize("rates", [pytest.param(1, marks=slow), pytest.param(3, marks=slow), 6])
@pytest.mark.parametrize("seeds", [pytest.param(2, marks=slow), 3, pytest.param(5, marks=slow)])
@pytest.mark.parametrize("noise", [pytest.param((0.02, 0.02), marks=slow), (0.005, 0.04)], ids=str)
def test_with_no_true_difference_it_seldom_says_helps(rates, seeds, noise):
    """No rate is truly better, which is where picking the best one flatters most."""
    random, trials, helps = numpy.random.default_rng(seeds), 600, 0
    for _ in range(trials):
        runs = [
            run(site, seed, 3 + luck + random.normal(0, spread), rate + 1)
            for seed, luck in enumerate(random.normal(0, 0.05, seeds))
            for site, spread in zip(SITES, noise, strict=True)
            for rate in range(rates)
        ]
        helps += verdict(runs).word == "helps"
    print(f"RESULT helps {helps / trials:.1%}")
    assert helps / trials <= 0.05


def test_each_arm_is_reported_at_its_own_rate_and_at_the_baselines():
    study = Study(sweep({"none": {1: 3.2, 2: 3.0, 4: 3.1}, "value-full": {1: 3.2, 2: 2.95, 4: 2.8}}))
    assert study.results[1].contrast.loss_difference().mean == pytest.approx(-0.199)
    assert study.results[1].difference_at_baselines_rate().mean == pytest.approx(-0.049)
    assert warnings_of(study, []) == [
        "The best rate of value-full, 4, is the highest that was tried. Add a rate beyond it to the sweep."
    ]


def test_a_run_that_fell_short_moves_nothing_and_is_named():
    runs = sweep({"none": {1: 4, 2: 3.0, 4: 3.3}, "value-full": {1: 4, 2: 3.1, 4: 3.2}})
    for fields, words in [
        ({"steps": [100]}, "is unfinished, at step 100 of 1000"),
        ({"steps": []}, "has trained no step"),
        ({"steps": [100], "last_step": 100}, "ends at 100 tokens"),
        ({"steps": [100], "ending": Ending.DIVERGED}, "diverged"),
    ]:
        found = verdict(damaged(runs, ["value-full-1-2"], **fields))
        assert (
            found.word == "hurts"
            and "+0.101" in found.sentence
            and f"value-full-1-2 {words}" in found.sentence
        )
    assert "none is missing seed 0 at the rate 1" in verdict(runs[1:]).sentence


def test_a_baseline_that_lost_its_best_rate_is_not_beaten_at_its_second_best():
    runs = sweep(dict.fromkeys(SITES, {1: 3.3, 2: 3.0, 4: 3.3}))  # noqa: RUF024
    crashed = verdict(damaged(runs, [f"none-2-{seed}" for seed in range(3)], steps=[100]))
    diverged = verdict(damaged(runs, ["none-2-0"], steps=[100], ending=Ending.DIVERGED))
    assert (crashed.word, diverged.word) == ("cannot tell",) * 2
    assert "no result at the rate 2" in crashed.sentence and "at its best learning rate" in diverged.sentence


def test_an_early_lead_is_no_verdict_while_the_baseline_has_gone_further():
    early = verdict(arms(steps=[500]))
    assert early.word == "cannot tell" and "-0.050" in early.sentence
    level = verdict(arms(steps=[250, 500], base={"steps": [250, 500]}))
    assert level.word == "helps" and "value-full-0.1-2 is unfinished, at step 500 of 1000" in level.sentence


@pytest.mark.parametrize(
    "name", ["hidden_size", "qk_layernorm", "data_path", "tokenizer_model", "seq_length"]
)
def test_other_models_or_data_are_never_pooled(name):
    runs = [
        run(
            site,
            seed,
            last + gain * (site != "none") + seed * gain / 100,
            rate,
            settings={name: value},
            name=f"{value}{site}{seed}",
        )
        for value, rate, last, gain in (("A", 2, 4, -0.1), ("B", 1, 3, 0.1))
        for site in SITES
        for seed in range(3)
    ]
    words = {label: x.word for label, x in verdicts(runs).items()}
    assert words == {f"value-full ({name} A)": "helps", f"value-full ({name} B)": "hurts"}
    assert "several models or data" in warnings_of(Study(runs), [])[0]
    crossed = [*runs[:3], *runs[9:]]
    assert verdict(crossed).word == "cannot tell" and name in verdict(crossed).sentence
    assert verdict(crossed, ignored=[name, "lr"]).word == "helps"


def test_a_planned_arm_may_change_the_model_but_not_the_text_of_its_loss():
    def planned(name):
        runs = arms(base={"settings": {name: "A"}}, settings={name: "B"})
        flags = {"none": [], "value-full": [f"--{name.replace('_', '-')}", "B"]}
        return [
            replace(x, entry=RunEntry(x.edit.sites[0], flags[x.edit.sites[0]], x.seed, None, 0, True, ""))
            for x in runs
        ]

    assert verdict(planned("qk_layernorm")).word == "helps"
    assert "validated on different text" in verdict(planned("data_path")).sentence


def test_an_edit_that_never_came_fully_in_is_not_reported_as_that_edit():
    [(label, found)] = verdicts(arms(ramp=Ramp(Edit("none"), Edit("value-full"), 0, 25_000))).items()
    assert label.startswith("an incomplete ramp") and found.word == "cannot tell"
    assert "parallel scale 0.96" in found.sentence and "changes by" not in found.sentence
    assert verdict(arms(ramp=Ramp(Edit("none"), Edit("value-full"), 0, 999))).word == "helps"


@pytest.mark.parametrize("ramp", [None, Ramp(Edit("none"), Edit("value-full"), 100, 200)])
def test_the_jump_as_an_edit_enters_is_no_divergence(ramp):
    def branch(site, seed, losses, **fields):
        curve = dict(zip((100, 200, 400, 1000), losses, strict=True))
        curves = {"lm loss validation": curve, "lm loss": curve, "tokens": {x: x for x in curve}}
        return run(site, seed, 0, curves=curves, start=100, start_tokens=100, origin=Beginning(100), **fields)

    def branches(last):
        first = {"lm loss validation": 3 if ramp else 5}
        runs = [branch("none", seed, [3] * 4) for seed in range(3)]
        losses = [3, 3.1 if ramp else 4.5, 5 if ramp else 4]
        return runs + [
            branch("value-full", s, [*losses, last + s / 1e4], ramp=ramp, first_losses=first)
            for s in range(3)
        ]

    found = verdict(branches(3.5))
    assert (
        found.word == "hurts"
        and "rose 2.000 above the baseline's. Since then, the run has closed 75%" in found.sentence
    )
    assert all("diverged" in verdict(branches(last)).sentence for last in (7, math.nan))


def test_slowing_any_one_run_never_improves_the_verdict():
    random, rank = numpy.random.default_rng(0), ["hurts", "cannot tell", "helps"]
    for _ in range(150):
        gains = random.normal(random.choice([-0.03, 0.01, 0.03, 0.1]), 0.002, 3)
        before = numpy.exp(random.normal(0, random.choice([0.01, 0.05, 0.5]), 3))
        after = before * random.choice([1, 1.02, 1.1, 3], 3)
        words = [verdict(arms(gains, list(seconds))).word for seconds in (before, after)]
        assert rank.index(words[1]) <= rank.index(words[0]), (gains, before, after)


def test_a_little_noise_in_the_times_seldom_makes_an_equal_arm_hurt():
    random = numpy.random.default_rng(0)
    trials = (arms(random.normal(0, 0.002, 3), list(random.normal(1, 0.014, 3))) for _ in range(200))
    assert sum(verdict(runs).word == "hurts" for runs in trials) <= 0.05 * 200


def planned(home, name, flags, site, last, is_baseline=False, seeds=range(3)):
    return [
        run(
            site,
            seed,
            last + seed * last / 1e4,
            name=f"{home}/{name}{seed}",
            is_planned_baseline=is_baseline,
            entry=RunEntry(name, flags, seed, None, 0, True, ""),
        )
        for seed in seeds
    ]


def test_the_arms_of_two_folders_keep_their_own_baselines_and_their_own_flags():
    first = planned("A", "none", [], "none", 3, True) + planned("A", "edit", ["x"], "value-full", 2.9)
    second = planned("B", "attn", [], "residual-attn", 2.8, True, range(3, 6))
    second += planned("B", "edit", ["y"], "value-full", 2.9, seeds=range(3, 6))
    for runs in first + second, second + first:
        found = verdicts(runs)
        assert {label: x.word for label, x in found.items()} == {"edit of A": "helps", "edit of B": "hurts"}
        assert "Its baseline is attn." in found["edit of B"].sentence


@pytest.mark.parametrize("name", ["world_size", "lr", "hidden_size"])
def test_an_ignored_setting_is_disclosed(name):
    found = verdict(arms(base={"settings": {name: 2}}, settings={name: 1}), ignored=[name])
    assert found.word == "helps" and f"ignores that the runs differ in {name}" in found.sentence


def test_noise_overfitting_and_a_passing_nan_are_no_divergence():
    for seed in range(20):
        noisy = dict(enumerate(numpy.random.default_rng(seed).normal(3, 0.3, 1001), 1))
        assert not run("none", 1, 3, curves={"lm loss": noisy}).has_diverged
    falling = {step: 5 - step / 50 for step in range(1, 101)}
    for training, expected in (falling, False), (falling | dict.fromkeys(range(70, 101), 5), True):
        curves = {"lm loss": training, "lm loss validation": {50: 4, 100: 5}}
        assert run("none", 1, 3, curves=curves).has_diverged == expected
    overfitted = arms()
    overfitted[0].curves.update({"lm loss": falling, "lm loss validation": {500: 2, 1000: 3}})
    assert "none-0.1-0 ends well above its own best" in verdict(overfitted).sentence
    runs = arms(seconds=1.01, steps=(250, 500, 1000))
    runs[-1].curves["lm loss validation"][500] = math.nan
    assert verdict(runs).word == "helps"


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("lr", 0.002, 0.02),
        ("weight_decay", 0.1, 0),
        ("global_batch_size", 8, 16),
        ("optimizer", "adam", "muon"),
        ("lr_warmup_iters", 0, 100),
        ("hidden_dropout", 0.1, 0.0),
        ("init_method_std", 0.02, 0.01),
        ("params_dtype", "torch.float32", "torch.bfloat16"),
        ("reset_attention_mask", False, True),
    ],
)
def test_whatever_else_can_move_the_loss_gives_no_verdict(name, old, new):
    for gains in GAINS, [-gain for gain in GAINS]:
        runs = arms(gains, base={"settings": {name: old}}, settings={name: new})
        found = verdict(runs)
        assert (found.word, found.why) == ("cannot tell", Why.UNDECLARED)
        assert f"--ignore-setting {name}" in found.sentence and verdict(runs, ignored=[name]).why is None


@pytest.mark.parametrize(
    "name", ["tensor_model_parallel_size", "micro_batch_size", "log_interval", "eval_interval", "num_workers"]
)
def test_what_only_changes_how_a_run_is_computed_blocks_nothing(name):
    assert verdict(arms(base={"settings": {name: 1}}, settings={name: 2})).word == "helps"


def contents(training, validated="same", path="corpus"):
    stored = RunDefinition({}, None, [[None, training]], [[None, "held out"]]).contents()
    return {"data_path": [path], "dirgeo_contents": stored, "dirgeo_validated_digest": validated}


def test_data_is_known_by_its_content():
    def why(**own):
        return verdict(arms(base={"settings": contents("a")}, settings=contents(**own))).why

    assert why(training="a", path="moved") is None
    assert why(training="b") is Why.UNDECLARED
    assert why(training="a", validated="other") is why(training="a", validated=None) is Why.OTHER_TEXT


@pytest.mark.parametrize(
    ("flags", "own", "why"),
    [
        ("--dirgeo-site value-full", {"weight_decay": 0}, Why.UNDECLARED),
        ("--weight-decay 0", {"weight_decay": 0, "end_weight_decay": 0}, None),
        ("--weight-decay 0", {"weight_decay": 0, "lr": 9}, Why.UNDECLARED),
        ("--swiglu", {"swiglu": True, "ffn_hidden_size": 88}, None),
        ("--swiglu", {"swiglu": True, "global_batch_size": 16}, Why.UNDECLARED),
        ("--disable-bias-linear", {"add_bias_linear": False}, None),
        ("--disable-bias-linear", contents("b"), Why.UNDECLARED),
        ("--train-data-path other", contents("b"), None),
        ("--data-path other", contents("b", validated="other"), Why.OTHER_TEXT),
    ],
)
def test_an_arm_declares_its_own_flags_and_what_megatron_derives_from_them(flags, own, why):
    shared = {"weight_decay": 0.1, "end_weight_decay": 0.1, "swiglu": False, "ffn_hidden_size": 128}
    shared |= {"global_batch_size": 8, "add_bias_linear": True, **contents("a")}
    runs = [
        replace(
            x,
            entry=RunEntry(
                x.edit.sites[0], [] if x.edit.is_none else flags.split(), x.seed, None, 0, True, ""
            ),
        )
        for x in arms(base={"settings": shared}, settings=shared | own)
    ]
    assert verdict(runs).why is why


def test_how_a_run_began_and_what_it_changed_on_the_way_count_too():
    change = [Change(500, "lr", 1.0, 0.1)]
    assert verdict(arms(changes=change)).why is Why.UNDECLARED
    assert verdict(arms(changes=change, base={"changes": change})).word == "helps"
    pretrained = Beginning(0, "run", "pretrained", 7, "weights")
    assert "first_weights" in verdict(arms(origin=pretrained, base={"origin": Beginning(0, "base")})).sentence
    assert verdict(arms(origin=pretrained, base={"origin": pretrained._replace(path="moved")})).why is None
    assert (
        verdict(arms(origin=Beginning(9, "run", "base", 9), base={"origin": Beginning(0, "base")})).why
        is None
    )


def test_an_arm_that_was_tuned_does_not_beat_a_baseline_that_was_not():
    runs = sweep({"none": {1: 3.2}, "value-full": {1: 3.2, 2: 3.0}})
    assert (verdict(runs).why, verdict(runs, ignored=["lr"]).word) == (Why.UNTRIED_RATE, "helps")


def ramped_out(after, steps=100, **fields):
    """The edit takes 5% of a step until its ramp has ended."""
    ramp = Ramp(Edit("value-full"), Edit("none"), after, steps)
    runs = [
        run("none", seed, 2.9, ramp=ramp, name=f"out{after}-{seed}", steps=range(10, 1001, 10), **fields)
        for seed in range(3)
    ]
    for each in runs:
        each.curves["iteration-time"].update(dict.fromkeys(range(10, after + steps + 1, 10), 1.05))
    return runs


@pytest.mark.parametrize("given", [Overheads(), Overheads({"": 0.05}), Overheads({}, {"value-full": 0.05})])
def test_each_ramp_is_an_arm_and_is_charged_for_the_steps_that_had_the_edit(given):
    study = Study([*arms()[:3], *ramped_out(200), *ramped_out(800)], given)
    assert {x.arm.label: x.cost.ratio for x in study.judged} == {
        "value-full, ramped out (steps 201 to 301)": pytest.approx(1.015),
        "value-full, ramped out (steps 801 to 901)": pytest.approx(1.045),
    }


def test_a_run_that_once_had_an_edit_is_no_baseline():
    earlier = (Phase(Edit("value-full"), None, 400),)
    dropped = [
        run("none", seed, 2.9, earlier=earlier, start=400, start_tokens=400, name=f"x{seed}")
        for seed in range(3)
    ]
    [result] = Study([*arms()[:3], *dropped], Overheads({}, {"value-full": 0.05})).judged
    assert (result.arm.label, result.cost.ratio) == ("none after value-full", pytest.approx(1.02))
