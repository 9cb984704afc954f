"""`dirgeo compare` on logs whose answers can be worked out by hand, and on one that Megatron wrote."""

import json
import math
import re
import shutil
import time
from dataclasses import replace

import pytest
from scipy import stats
from torch.utils.tensorboard import SummaryWriter

from megatron_ext import Edit
from megatron_ext.analysis.evaluation.results import Evaluation, Row, Score
from megatron_ext.cli.main import main
from megatron_ext.experiments.reading import read_run
from megatron_ext.geometry.ramp import Ramp
from megatron_ext.run_record import RECORD, record_fault
from tests.experiments.simulated import write_launch
from tests.support.launchers import wait_for
from tests.support.training import log_arguments


def write_run(
    folder, edit, seed, losses, seconds=1.0, accuracy=None, examples=None, start=0, batch=None, **arguments
):
    """One launch, from step `start`. Validation every 10 steps; the batch doubles after step 10."""
    with SummaryWriter(folder / "tensorboard") as writer:
        settings = {"seed": seed, "seq_length": 8, "lr": 0.1, "save": folder, "dirgeo_edit": edit.to_dict()}
        for name, value in (settings | arguments).items():
            writer.add_text(name, str(value), start)
        for index, loss in enumerate(losses, 1 + start // 10):
            logged = {"lm loss": 9, "lm loss validation": loss, "batch-size": batch or min(index, 2) * 4}
            logged["iteration-time"] = seconds * (50 if index == 1 else 1)
            logged |= {f"dirgeo/self-attention-weight/layer-0{layer}": layer + seed for layer in (0, 1)}
            for tag, value in logged.items():
                writer.add_scalar(tag, value, 10 * index)
        writer.add_scalar(
            "lm loss validation", 99, start + 10 * len(losses)
        )  # as Megatron logs its test loss
    if accuracy is not None:
        examples = examples or [accuracy] * 2
        scores = {"task": Score("acc", accuracy, 0.01, 0, len(examples), "digest", {}, examples)}
        Evaluation([Row("hf", edit, "float32", scores)], {"mean": {"task": 1.0}}, {}).save(
            folder / "zero-shot.json"
        )
    return folder


def compare(capsys, *arguments):
    assert main(["compare", "--json", *map(str, arguments)]) == 0
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


def test_differences_are_paired_by_seed(tmp_path, capsys):
    base, gains = {1: 3.0, 2: 5.0, 3: 4.0}, {1: 0.25, 2: 0.5, 3: 0.125}
    for seed, last in base.items():
        write_run(tmp_path / f"z{seed}", Edit("none"), seed, [9, last + 1, last], accuracy=0.5)
        edited = [9, last + 1 - gains[seed], last - gains[seed]]
        write_run(tmp_path / f"a{4 - seed}", Edit("value-full"), seed, edited, 1.25, 0.5 + gains[seed] / 2)
        write_run(tmp_path / f"b{seed}", Edit("residual-attn"), seed, [9, 8, last + (seed == 1) - 0.5])
    result = compare(capsys, tmp_path)
    none, full, residual = result["arms"]
    assert (result["step"], none["edit"]["sites"]) == (30, ["none"])
    [unscored] = result["warnings"]
    assert "were not scored" in unscored and all(f"b{seed}" in unscored for seed in base)

    low, high = stats.ttest_rel([base[s] - gains[s] for s in base], list(base.values())).confidence_interval()
    assert full["loss_difference"]["mean"] == pytest.approx((low + high) / 2)
    assert full["loss_difference"]["margin"] == pytest.approx((high - low) / 2)
    # Seed 2 crosses halfway from step 20 to 30: 40 + 80 + 40 of the baseline's 200 samples.
    assert full["tokens_to_match"]["by_seed"]["2"] == pytest.approx(0.8)
    assert residual["tokens_to_match"] is None
    assert full["step_time_ratio"]["mean"] == 1.25
    assert full["zero_shot"]["mean"]["difference"]["by_seed"] == {str(s): g / 2 for s, g in gains.items()}
    assert residual["zero_shot"]["mean"]["score"] is None
    assert full["geometry"] == {"self-attention-weight": dict.fromkeys(("10", "20", "30"), 2.5)}


def test_seeds_that_agree_by_chance_do_not_make_a_zero_shot_gain_certain(tmp_path, capsys):
    base, edited = [1, 0, 0, 1, 0], [1, 1, 1, 0, 0]
    for seed in (1, 2):
        write_run(tmp_path / f"a{seed}", Edit("none"), seed, [5], accuracy=0.4, examples=base)
        write_run(tmp_path / f"b{seed}", Edit("value-full"), seed, [4], accuracy=0.6, examples=edited)
    scores = compare(capsys, tmp_path)["arms"][1]["zero_shot"]["mean"]
    assert scores["difference"]["margin"] == 0
    plain = stats.norm.ppf(0.975) * stats.sem([a - b for a, b in zip(edited, base, strict=True)])
    assert (expected := scores["example_margin"]) == pytest.approx(plain, rel=0.2)
    for runs in ([tmp_path], [tmp_path / "a1", tmp_path / "b1"]):
        assert main(["compare", *map(str, runs)]) == 0
        assert f"+20.0% ± {expected:.1%}" in capsys.readouterr().out


def test_what_would_mislead_is_warned_about(tmp_path, capsys):
    write_run(tmp_path / "a", Edit("none"), 1, [5, 4, 3])
    write_run(tmp_path / "b", Edit("value-full"), 1, [5, math.nan], lr=0.2)
    write_run(tmp_path / "c", Edit("value-full"), 2, [5, 1])
    result = compare(capsys, tmp_path)
    assert result["step"] == 20
    assert list(result["arms"][1]["loss_difference"]["by_seed"]) == ["1"]
    for expected in (
        "lr 0.2 against 0.1",
        "none is missing seed 2",
        "One paired seed",
        "c ends at 960 tokens",
        "diverged",
    ):
        assert sum(expected in warning for warning in result["warnings"]) == 1, expected


def difference(result):
    return result["arms"][1]["loss_difference"]["mean"]


def test_a_launch_that_was_abandoned_leaves_no_steps_behind(tmp_path, capsys):
    write_run(tmp_path / "a", Edit("none"), 1, [5, 4, 3, 2])
    write_run(tmp_path / "b", Edit("value-full"), 1, [9, 9, 9, 9], lr=7)
    write_run(tmp_path / "b", Edit("value-full"), 1, [5, 3.5])
    result = compare(capsys, tmp_path)
    assert (result["step"], difference(result)) == (20, -0.5)
    assert not any("lr" in warning.split() for warning in result["warnings"])


def test_launching_a_finished_run_again_changes_nothing(tmp_path, capsys):
    write_run(tmp_path / "a", Edit("none"), 1, [5, 4])
    write_run(tmp_path / "b", Edit("value-full"), 1, [5, 3])
    before = compare(capsys, tmp_path)
    write_run(tmp_path / "b", Edit("value-full"), 1, [], start=20)  # which validates once more, and gets 99
    assert compare(capsys, tmp_path) == before


def test_a_setting_that_changed_between_launches_is_named(tmp_path, capsys):
    for name, site in ("a", "none"), ("b", "value-full"):
        write_run(tmp_path / name, Edit(site), 1, [5, 4], weight_decay=0.1 + (name == "b"), log_interval=1)
        write_run(tmp_path / name, Edit(site), 1, [3], start=20, weight_decay=0.1, log_interval=2)
    [warning] = [text for text in compare(capsys, tmp_path)["warnings"] if "between its launches" in text]
    assert warning.endswith("b changed between its launches: weight_decay 1.1 to 0.1 after step 20.")


def test_a_seed_that_diverged_to_a_finite_loss_withholds_the_verdict(tmp_path, capsys):
    for seed in range(3):
        write_run(tmp_path / f"a{seed}", Edit("none"), seed, [5, 4, 3 if seed else 7])
        write_run(tmp_path / f"b{seed}", Edit("value-full"), seed, [5, 4, 2])
    result = compare(capsys, tmp_path)
    assert result["warnings"] == [f"{tmp_path / 'a0'} has diverged."]
    assert result["arms"][1]["verdict"] == "cannot tell"
    assert "a0 diverged" in result["arms"][1]["verdict_sentence"]


def test_the_page_opens_with_the_decision_and_the_terminal_ends_with_it(tmp_path, capsys):
    for seed in range(3):
        write_run(tmp_path / f"runs/a{seed}", Edit("none"), seed, [5, 4, 3])
        write_run(tmp_path / f"runs/b{seed}", Edit("value-full"), seed, [5, 4, 2 + seed / 100])
    assert main(["compare", str(tmp_path / "runs"), "--output", str(tmp_path / "report")]) == 0
    results = json.loads((tmp_path / "report/results.json").read_text())
    [decision] = results["decisions"]
    assert capsys.readouterr().out.endswith(f"{decision['text']}\n")
    assert (decision["action"], [arm["verdict"] for arm in results["arms"]]) == ("adopt", [None, "helps"])
    page = (tmp_path / "report/report.html").read_text(encoding="utf-8")
    assert page.index("Adopt value-full") < page.index("3 of 3") < page.index("<img") < page.index("<table")


def test_a_launch_that_kept_no_record_joins_those_that_did(tmp_path, capsys):
    write_launch(tmp_path / "a", Edit("none"), 1, [5, 4, 3])
    write_run(tmp_path / "b", Edit("value-full"), 1, [5, 9], batch=8)
    write_launch(tmp_path / "b", Edit("value-full"), 1, [3.5, 2.5], start=10, save=str(tmp_path / "b"))
    assert compare(capsys, tmp_path)["arms"][1]["loss_curve"] == {"10": 5, "20": 3.5, "30": 2.5}


def test_asking_for_fewer_seeds_hides_no_run(tmp_path, capsys):
    def ab(seeds):
        assert (
            main(
                [
                    "ab",
                    "--skip-flag-check",
                    "--json",
                    "--slurm",
                    "--seeds",
                    seeds,
                    "--output",
                    str(tmp_path),
                    "--",
                    "--x",
                ]
            )
            == 0
        )
        return json.loads(capsys.readouterr().out)

    ab("3")
    for seed, suffix in enumerate(["", "-seed1235", "-seed1236"], 1234):
        write_launch(tmp_path / f"none{suffix}", Edit("none"), seed, [5, 4], ending="finished")
        last = math.nan if seed == 1236 else 3 + seed / 1e4
        write_launch(tmp_path / f"value-full{suffix}", Edit("value-full"), seed, [5, last], ending="finished")
    assert "value-full-seed1236 diverged" in ab("2")["arms"][1]["verdict_sentence"]


def test_only_steps_on_the_present_hardware_are_timed(tmp_path):
    path = write_launch(tmp_path, Edit("value-full"), 1, [5, 4])
    path.write_text(path.read_text().replace('"X"', '"Y"'))
    write_launch(tmp_path, Edit("value-full"), 1, [3], start=20)
    assert list(read_run(tmp_path).curves["iteration-time"]) == [30]


def test_it_reads_a_run_that_a_resume_has_changed(tmp_path, capsys):
    edit, none = Edit("value-full"), Edit("none")
    write_launch(tmp_path / "base", none, 1, [5, 4, 3, 2])
    for name in "out", "seed", "dropped":
        write_launch(tmp_path / name, edit, 1, [5], last_step=40)
    write_launch(tmp_path / "out", none, 1, [4, 3], start=10, last_step=40, ramp=Ramp(edit, none, 15, 10))
    write_launch(tmp_path / "out", none, 1, [1], start=30)
    write_launch(tmp_path / "seed", edit, 7, [4, 3, 1], start=10)
    write_launch(tmp_path / "dropped", none, 1, [4, 3, 1], start=10)
    arms = {x["label"]: x for x in compare(capsys, tmp_path, "--overhead", "8%")["arms"][1:]}
    assert {label: (x["verdict_reason"], x["step_time_ratio_used"]) for label, x in arms.items()} == {
        "none after value-full": ("one_seed", pytest.approx(1.02)),
        "value-full, ramped out": ("one_seed", pytest.approx(1.05)),
        "value-full": ("undeclared", pytest.approx(1.08)),
    }


def test_every_column_is_a_mean_over_the_paired_seeds(tmp_path, capsys):
    for name, site, seeds in (
        ("a", "none", (1, 2, 3)),
        ("b", "value-full", (1, 2, 9)),
        ("c", "residual-mlp", (3,)),
    ):
        for seed in seeds:
            write_run(
                tmp_path / f"{name}{seed}", Edit(site), seed, [20, seed + (name == "a")], accuracy=seed / 10
            )
    _, full, residual = compare(capsys, tmp_path)["arms"]
    means = [
        [x[key]["mean"] for key in ("loss", "baseline_loss", "loss_difference")] for x in (full, residual)
    ]
    assert means == [[1.5, 2.5, -1], [3, 4, -1]]
    assert full["zero_shot"]["mean"]["score"]["mean"] == pytest.approx(0.15)


def test_it_keeps_the_options_that_ab_was_given(tmp_path, capsys):
    options = "--overhead", "value-full=7%", "--ignore-setting", "lr", "--target", "30x"
    assert main(["ab", "--skip-flag-check", "--slurm", *options, "--output", str(tmp_path), "--", "--x"]) == 0
    write_launch(tmp_path / "none", Edit("none"), 1234, [5, 4])
    write_launch(tmp_path / "value-full", Edit("value-full"), 1234, [5, 3], lr=9)
    capsys.readouterr()
    for folders in [tmp_path], [tmp_path / "none", tmp_path / "value-full"]:
        result = compare(capsys, *folders)
        assert (result["arms"][1]["step_time_ratio_used"], result["arms"][1]["verdict_reason"]) == (
            1.07,
            "one_seed",
        )
        assert "--target needs a ladder" in result["warnings"][-1]
    assert compare(capsys, tmp_path, "--overhead", "1%")["arms"][1]["step_time_ratio_used"] == 1.01
    assert len(compare(capsys, tmp_path / "none")["arms"]) == 1


def test_a_launchs_warnings_reach_the_report_and_a_live_one_is_called_running(train, tmp_path, capsys):
    def before():
        from megatron_ext import log
        from megatron_ext.training.recorder import Recorder

        def pause(*_):
            (tmp_path / "paused").touch()
            time.sleep(600)

        log.warn("a cable is loose")
        Recorder.on_eval_end = pause

    flags = "--dirgeo-site none --num-layers 1 --eval-iters 1 --eval-interval 2"
    job, board = train.start(flags, before=before)
    try:
        wait_for((tmp_path / "paused").exists)
        running = compare(capsys, board)
    finally:
        job.kill()
        job.wait()
    assert f"The launch of {board.name} warned: a cable is loose" in running["warnings"]
    states = [list(x["arms"][0]["progress"].values()) for x in (running, compare(capsys, board))]
    assert states == [["is running, at step 2 of 6"], ["is unfinished, at step 2 of 6"]]


def test_scores_of_an_earlier_step_are_left_out(tmp_path, capsys):
    write_run(tmp_path, Edit("none"), 1, [5, 4], accuracy=0.5)
    scores = Evaluation.load(tmp_path / "zero-shot.json")
    for step in 20, 10:
        replace(scores, rows=[replace(scores.rows[0], exported_step=step)]).save(
            tmp_path / "zero-shot.json", True
        )
        result = compare(capsys, tmp_path)
        assert bool(result["arms"][0]["zero_shot"]) == (step == 20)
    assert any("their model or task has changed" in text for text in result["warnings"])


def test_every_planned_run_is_accounted_for(tmp_path, capsys):
    assert (
        main(
            [
                "ab",
                "--skip-flag-check",
                "--slurm",
                "--seeds",
                "4",
                "--output",
                str(tmp_path),
                "--",
                "--lr",
                "0.1",
            ]
        )
        == 0
    )
    capsys.readouterr()
    for seed, suffix in enumerate(["", "-seed1235", "-seed1236"], 1234):
        write_launch(tmp_path / f"none{suffix}", Edit("none"), seed, [5, 4])
        write_launch(tmp_path / f"value-full{suffix}", Edit("value-full"), seed, [5, 3 + seed / 1e4])
    (tmp_path / "none-seed1237").rmdir()
    record_fault(tmp_path / "value-full-seed1237" / RECORD, 0, OSError("Disk full"))
    result = compare(capsys, tmp_path)
    sentence = result["arms"][1]["verdict_sentence"]
    assert "none-seed1237 is missing; value-full-seed1237 has trained no step" in sentence
    assert result["arms"][1]["verdict"] == "helps" and "Disk full" in result["warnings"][1]


def test_the_report_keeps_text_as_text_and_replaces_only_itself(tmp_path, capsys):
    name = "<b>[red]$x$ é"
    runs = [
        write_run(tmp_path / name, Edit("none"), 1, [5, 4]),
        write_run(tmp_path / "b", Edit("value-full"), 1, [5, 3], lr=1),
    ]
    command = ["compare", *map(str, runs), "--output", str(tmp_path / "report")]
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert "-1.0000" in printed
    assert name in printed
    page = (tmp_path / "report" / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;[red]$x$ é" in page
    assert "<b>" not in page
    assert (main(command), main([*command, "--overwrite"])) == (1, 0)
    (runs[0] / "report.html").touch()
    assert main([*command[:-1], str(runs[0]), "--overwrite"]) == 1
    assert (runs[0] / "tensorboard").exists()


def test_mistakes_are_named(tmp_path, capsys):
    def message(*folders):
        assert main(["compare", *map(str, folders)]) == 1
        return capsys.readouterr().err

    assert "no TensorBoard log" in message(tmp_path)
    twins = [write_run(tmp_path / name, Edit("none"), 1, [5]) for name in "ab"]
    assert "same edit, seed and learning rate" in message(*twins)
    write_run(twins[0], Edit("value-full"), 1, [5])
    assert any("logs of a run with another edit" in text for text in compare(capsys, twins[0])["warnings"])


def test_real_runs_that_differ_only_in_their_edit_and_a_restart_raise_no_alarm(train, tmp_path, capsys):
    def run(name, flags):
        saved = tmp_path / "runs" / name / "checkpoints"
        train(
            "--eval-iters 1 --eval-interval 2 --log-timers-to-tensorboard",
            flags,
            "--load",
            saved,
            "--save",
            saved,
            before=log_arguments,
        )
        board = tmp_path / f"tensorboard-{train.launches}"
        shutil.copytree(board, saved.with_name("tensorboard"), dirs_exist_ok=True)

    run("a", "--dirgeo-site none")
    run("b", "--dirgeo-site value-full --exit-interval 4")
    run("b", "")
    result = compare(capsys, tmp_path / "runs")
    assert [warning[:15] for warning in result["warnings"]] == ["One paired seed"]
    assert list(result["arms"][1]["loss_curve"]) == ["2", "4", "6"]
    assert result["arms"][1]["edit"] == Edit("value-full").to_dict()
    # Without their records, they are read from TensorBoard to the same result.
    for name in "ab":
        shutil.rmtree(tmp_path / "runs" / name / "tensorboard" / RECORD)
        logged = compare(capsys, tmp_path / "runs")
        assert logged["warnings"] == result["warnings"]
        assert logged["arms"][1]["loss_curve"] == pytest.approx(result["arms"][1]["loss_curve"])


def test_tokens_to_match_is_a_bound_if_the_first_validation_is_already_there(tmp_path, capsys):
    for seed in 1, 2:
        write_run(tmp_path / f"none{seed}", Edit("none"), seed, [5, 4])
        write_run(tmp_path / f"early{seed}", Edit("value-full"), seed, [3, 2])
        write_run(tmp_path / f"late{seed}", Edit("residual-mlp"), seed, [4.5, 3.5])
    arms = {arm["label"]: arm["tokens_to_match_is_bound"] for arm in compare(capsys, tmp_path)["arms"]}
    assert arms == {"none": None, "value-full": True, "residual-mlp": False}
    assert main(["compare", str(tmp_path)]) == 0
    assert len(re.findall(r"at most \d+%", capsys.readouterr().out)) == 1
