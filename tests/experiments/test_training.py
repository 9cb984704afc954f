"""`dirgeo ab` on runs that really train. They are forked, to spare each its imports."""

import html
import json
import os
import shutil

import pytest

from megatron_ext.cli.main import main
from megatron_ext.experiments.folder import Plan
from megatron_ext.experiments.reading import launches_of, read_run, read_runs
from tests.analysis.eval_tasks import write_lines
from tests.support.hf_models import byte_tokenizer, save_tiny_model
from tests.support.training import TINY, write_tokens


@pytest.fixture
def ab(tokens, tmp_path, monkeypatch, capsys, forked_runs):
    """Return the report's JSON, or the message of a command that failed."""
    shared = [*TINY.split(), "--data-path", str(tokens), "--num-layers", "2", "--eval-iters", "1"]

    def ab(*options, flags="", output="out", before=None):
        monkeypatch.setattr(forked_runs, "before", staticmethod(before or (lambda flags: None)))
        command = ["ab", "--json", "--seeds", "1", "--output", str(tmp_path / output), *map(str, options)]
        flags = flags.split() if isinstance(flags, str) else flags
        status = main([*command, "--", *shared, "--eval-interval", "2", *flags])
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out) | {"notes": printed.err}

    return ab


@pytest.fixture
def real_tokenizer(tmp_path):
    """The test data was not made with it, which a launch must be told."""
    byte_tokenizer().save_pretrained(folder := tmp_path / "tokenizer")
    return f"--dirgeo-change tokenizer --tokenizer-type HuggingFaceTokenizer --tokenizer-model {folder}"


def nan_in(site, call, once=None):
    """From this forward pass on, the loss of `site` is NaN. With the file `once`, only a single time."""

    def before(flags):
        import torch

        calls = []

        def hook(module, _, output):
            if type(module).__name__ == "GPTModel" and module.training and flags[-1] == site:
                calls.append(1)
                if len(calls) >= call and not (once and once.exists()):
                    once and once.touch()
                    return output * float("nan")
            return None

        torch.nn.modules.module.register_module_forward_hook(hook)

    return before


def test_arms_of_any_flags_train_survive_a_fault_and_are_branched(ab, tmp_path, monkeypatch):
    def no_locks(*arguments):
        raise OSError(38, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", no_locks)
    arms = "--arm", "qk=--qk-layernorm", "--arm", "edit=--dirgeo-site value-full --dirgeo-layers 1:"
    typo = ab(*arms, flags="--num-layer 3")
    assert "every run are refused: --num-layer is not" in typo and not (tmp_path / "out").exists()

    flags = "--save-interval 2"
    result = ab(*arms, flags=flags, before=nan_in("value-full", 14, once=tmp_path / "glitched"))
    assert "edit is resumed after a transient fault. Step 4 gave a NaN" in result["notes"]
    endings = [(x.start, x.ending) for x in launches_of(tmp_path / "out/edit")]
    assert endings == [(0, "transient fault"), (2, "finished")]
    baseline, edit = result["arms"]
    assert (baseline["label"], edit["label"], edit["edit"]["layers"]) == ("qk", "edit", "1:")
    assert list(edit["loss_curve"]) == ["2", "4", "6"] and edit["tokens"] == 6 * 8 * 16
    assert [warning[:15] for warning in result["warnings"]] == ["One paired seed"]
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert all(x in page for x in ("2 layers, width 32", "1 × CPU", "--qk-layernorm", "parallel to"))
    again = ab(*arms, flags=flags)
    assert "0 of 2 runs to train" in again["notes"] and again["arms"] == result["arms"]

    # With the loader and the counts untouched, the baseline's branch goes on as the trunk did.
    trunk = tmp_path / "out/qk/checkpoints/iter_0000002"
    none, _ = ab("--branch-from", trunk, flags="--qk-layernorm", output="branch")["arms"]
    assert none["loss_curve"] == {step: baseline["loss_curve"][step] for step in ("4", "6")}
    first = [
        read_run(tmp_path / "branch" / x).first_losses["lm loss validation"] for x in ("none", "value-full")
    ]
    assert 1e-3 < abs(first[1] - first[0]) < 1 and first[0] > none["loss"]["mean"]
    jump = f"takes the validation loss from {first[0]:.3f} to {first[1]:.3f}\n"
    assert jump in (tmp_path / "branch/value-full/train.log").read_text()


@pytest.mark.slow
def test_a_branch_may_change_its_seed_and_its_arms_flags(ab, train, tmp_path):
    train("--dirgeo-site none --num-layers 2 --exit-interval 2 --save-interval 2 --save", tmp_path / "trunk")
    arms = "--arm", "same=", "--arm", "other=--weight-decay 0.5 --hidden-dropout 0.1"
    result = ab(*arms, "--seeds", "2", "--branch-from", tmp_path / "trunk")
    same, other = result["arms"]
    assert len(set(same["loss"]["by_seed"].values())) == 2 and all(
        other["loss_difference"]["by_seed"].values()
    )
    assert other["verdict_reason"] not in ("undeclared", "other_text")
    assert "--dirgeo-change" in ab("--branch-from", tmp_path / "trunk", flags="--adam-beta2 0.5", output="b")


@pytest.mark.parametrize("engine", ["", "--rerun-mode disabled", "zero"])
def test_a_run_that_diverges_is_a_result_and_the_others_go_on(ab, tmp_path, engine):
    flags = ["--train-iters", "3", *engine.split()]
    if engine == "zero":
        (config := tmp_path / "zero.json").write_text(json.dumps({"zero_optimization": {"stage": 1}}))
        # In the first step only the engine looks for a NaN.
        flags[2:] = ["--deepspeed", "--deepspeed_config", str(config)]
    options = "--sites", "value-full", "none"
    result = ab(*options, flags=flags, before=nan_in("value-full", 1 if engine == "zero" else 9))
    assert "value-full diverged, and the other runs go on" in result["notes"]
    none, edited = result["arms"]
    assert list(none["progress"].values()) == ["is finished"]
    assert edited["verdict"] == "cannot tell" and "value-full diverged" in edited["verdict_sentence"]
    assert "0 of 2 runs to train" in ab(*options, flags=flags)["notes"]


@pytest.mark.slow
def test_the_arms_start_from_an_import(ab, tmp_path, tokens, capsys):
    save_tiny_model(tmp_path / "hf", "llama")
    assert main(["import", str(tmp_path / "hf"), str(tmp_path / "import"), "--no-verify"]) == 0
    flags = (
        "--seq-length 16 --micro-batch-size 2 --train-iters 4 --eval-iters 1 --eval-interval 2 "
        "--num-workers 0 --split 90,10,0 --dirgeo-change tokenizer"
    )
    options = (
        "--json",
        "--seeds",
        "1",
        "--output",
        tmp_path / "out",
        "--branch-from",
        tmp_path / "import",
        "--ramp-steps",
        "2",
    )
    capsys.readouterr()
    assert (
        main(["ab", *map(str, options), "--", *flags.split(), "--lr", "1e-12", "--data-path", str(tokens)])
        == 0
    )
    edited = json.loads(capsys.readouterr().out)["arms"][1]
    assert edited["label"] == "value-full, ramped over 2" and "changes by" in edited["verdict_sentence"]
    first = [read_run(tmp_path / "out" / name).first_losses for name in ("none", "value-full-ramp2")]
    assert first[0] == pytest.approx(first[1]) and first[0]


def test_a_ramp_out_is_an_arm_like_any_other(ab, tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_ext.experiments.planning._STEPS_BETWEEN_SAVES", 2)
    out = "--dirgeo-site value-full --dirgeo-ramp-out"
    result = ab(
        "--arm",
        "base=",
        "--arm",
        f"out={out} 2 67%",
        flags="--global-batch-size 2",
    )
    _, out = result["arms"]
    assert (out["label"], out["edit"]["sites"], out["jump"]) == ("out", ["none"], None)
    assert "changes by" in out["verdict_sentence"] and out["loss_difference"]["mean"]
    assert [x.name for x in (tmp_path / "out/out/checkpoints").glob("iter_*")] == ["iter_0000006"]
    assert "saving checkpoint at iteration       4" in (tmp_path / "out/out/train.log").read_text()
    assert "ramped out after step 2" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_a_rank_that_is_killed_is_named_and_its_steps_are_kept(ab, tmp_path):
    def before(flags):
        from megatron_ext.training.recorder import Recorder

        Recorder.on_eval_end = lambda *_: os.kill(os.getpid(), 9)

    assert "ended by signal 9" in ab(before=before)
    assert read_run(tmp_path / "out/none").progress() == "is unfinished, at step 2 of 6"
    assert main(["compare", str(tmp_path / "out")]) == 0


@pytest.mark.slow
def test_one_command_goes_from_flags_to_a_ladders_page(ab, tmp_path, real_tokenizer, private_code_cache):
    (text := tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 4)
    flags = f"{real_tokenizer} --save-interval 4"
    sizes = [
        f"--size=w{x}=--hidden-size {x} --train-iters {x // 2} --lr {0.3 / x} "
        f"--eval-global-batch-size {x // 4}"
        for x in (16, 32, 64)
    ]
    options = *sizes, "--seeds", "2", "--overhead", "1%", "--probe", text
    planned = ab(*options, "--dry-run", flags=flags)
    assert (planned["runs_to_train"], planned["tokens_to_train"]) == (12, 4 * (8 + 16 + 32) * 8 * 16)
    assert not (tmp_path / "out").exists()

    def killed_in_the_second_size(flags):
        from megatron_ext.training.recorder import Recorder

        if "/w32-value-full/" in " ".join(flags):
            Recorder.on_checkpoint_saved = lambda *_: os.kill(os.getpid(), 9)

    assert "signal 9" in ab(*options, flags=flags, before=killed_in_the_second_size)
    result = ab(*options, flags=flags)
    trained = {
        x.name: [len(y.curves["lm loss"]) for y in launches_of(x)] for x in (tmp_path / "out").glob("w*")
    }
    assert trained.pop("w32-value-full") == [4, 12] and all(len(x) == 1 for x in trained.values())
    assert [(x["name"], x["tokens"]) for x in result["sizes"]] == [(f"w{x}", x * 64) for x in (16, 32, 64)]
    assert all(5 < x["flops"] / x["tokens"] / x["parameters"] < 8 for x in result["sizes"])
    last = result["arms"][-1]
    assert (last["label"], last["baseline"]) == ("value-full (w64)", "none (w64)")
    assert last["probe"]["by_weights"]["4-bit"]["difference"]["margin"] and last["health"]["device_hours"]
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert html.escape(result["trends"][0]["sentence"]) in page
    digests = {read_run(x).settings["dirgeo_validated_digest"] for x in (tmp_path / "out").glob("w*")}
    assert len(digests) == 1 and None not in digests
    stored = Plan.read(tmp_path / "out").runs
    assert [stored[f"{x['name']}-none"].flops_per_token * x["tokens"] for x in result["sizes"]] == [
        pytest.approx(x["flops"]) for x in result["sizes"]
    ]
    assert "scored" not in ab(*options, flags=flags)["notes"]


def test_all_that_would_fail_later_is_refused_before_anything_is_trained(ab, tmp_path, real_tokenizer):
    (damaged := tmp_path / "damaged.jsonl").write_text('{"query": "a"')
    (short := tmp_path / "short.txt").write_text("Twenty-six letters of text.")
    sizes = "--size=a=", "--size=b=--seq-length 32 --max-position-embeddings 32", "--size=c=--hidden-size 30"
    said = ab(*sizes, "--tasks", damaged, "--probe", short, flags=real_tokenizer)
    assert "The flags of c-none and c-value-full are refused" in said and "a-none" not in said
    assert "damaged.jsonl" in said and "short.txt has 28 tokens, too few for a window of 32" in said
    assert "--context" not in said
    assert "the tokenizer's end token is 256" in ab(flags=real_tokenizer.split()[2:])
    unchecked = "--skip-flag-check", "--tasks"
    assert "does not exist" in ab(*unchecked, tmp_path / "absent.jsonl", flags=real_tokenizer)
    assert "NullTokenizer cannot" in ab(*unchecked, damaged)
    assert not (tmp_path / "out").exists()


def test_a_target_out_of_reach_is_refused_and_a_dry_run_prices_the_ladder_that_reaches_it(ab, tmp_path):
    qualified = {"device": "H100", "overhead": {"value-full": 0.02}, "flops_per_second": 1e9}
    (tmp_path / "qualify.json").write_text(json.dumps(qualified))
    options = *(f"--size=w{x}=--hidden-size {x}" for x in (16, 32, 64)), "--seeds", "2", "--target", "5e12"
    assert "cannot forecast 5.0e+12 FLOPs: it reaches only to" in ab(*options)
    planned = ab(*options, "--dry-run", "--overhead", tmp_path / "qualify.json")
    *old, new = sizes = planned["sizes_for_target"]
    assert [x["name"] for x in old[:3]] == ["w16", "w32", "w64"] and new["is_new"]
    assert 5e10 <= new["flops"] < 1e11 and all(x["runs"] == 4 for x in sizes)
    assert all(x["gpu_hours"] == pytest.approx(x["flops"] * 2 * 2.02 / 1e9 / 3600) for x in sizes)
    assert planned["gpu_hours_to_train"] == pytest.approx(sum(x["gpu_hours"] for x in old[:3]))
    # The ladder has far fewer tokens a parameter than this target. Its shape would overshoot the model.
    *_, new = ab(*options[:-1], "1M:100M", "--dry-run")["sizes_for_target"]
    assert old[2]["parameters"] < new["parameters"] < 1e6
    assert new["flops"] == pytest.approx(6 * new["parameters"] * new["tokens"])
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_no_score_outlives_its_task_or_its_model(ab, tmp_path, real_tokenizer, private_code_cache):
    def scored(gold):
        lines = (
            {"query": "abc"[: i % 3 + 1] * (i // 3 + 1), "choices": ["aa", "zz"], "gold": gold}
            for i in range(7)
        )
        write_lines(tmp_path / "quiz.jsonl", lines)
        result = ab("--tasks", tmp_path / "quiz.jsonl", flags=real_tokenizer)
        return result["notes"].count(": scored"), result["arms"][0]["zero_shot"]["quiz"]["score"]["mean"]

    count, accuracy = scored(0)
    assert count == 2 and scored(0) == (0, accuracy) and scored(1) == (2, pytest.approx(1 - accuracy))
    for name in "checkpoints", "dirgeo-record", "tensorboard":
        shutil.rmtree(tmp_path / "out/none" / name)
        shutil.copytree(tmp_path / "out/value-full" / name, tmp_path / "out/none" / name)
    assert read_runs([tmp_path / "out/none"])[0].has_stale_scores
    assert not read_runs([tmp_path / "out/value-full"])[0].has_stale_scores
    write_lines(tmp_path / "quiz.jsonl", [])
    assert read_runs([tmp_path / "out/value-full"])[0].has_stale_scores


def test_more_seeds_are_refused_once_the_data_has_changed(ab, real_tokenizer, tmp_path):
    flags = f"{real_tokenizer} --train-iters 2 --data-path {write_tokens(tmp_path / 'text')}"
    assert "arms" in ab(flags=flags) and isinstance(ab("--seeds", 2, "--dry-run", flags=flags), dict)
    write_tokens(tmp_path / "text", seed=1)
    assert "The data has changed since" in ab("--seeds", 2, flags=flags)
    assert not (tmp_path / "out/none-seed1235").exists()
