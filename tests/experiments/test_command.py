"""`dirgeo ab` and `dirgeo eval` on real runs."""

import json
import os
import shlex
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from megatron_ext.analysis.evaluation import Evaluation
from megatron_ext.cli.main import main
from tests.analysis.eval_tasks import questions, write_lines
from tests.examples.slurm_cluster import one_node_slurm
from tests.support.hf_models import byte_tokenizer
from tests.support.launchers import BIN, running, wait_for
from tests.support.training import TINY

pytestmark = pytest.mark.slow
LOSSES = ("label", "loss", "loss_difference", "loss_curve", "tokens_to_match")


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """The number of threads decides the last digit of a loss."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="module")
def flags(tokens):
    own = "--num-layers 2 --train-iters 60 --save-interval 20 --eval-interval 20 --eval-iters 2"
    return [*TINY.split(), *own.split(), "--data-path", str(tokens)]


def command(output, flags, *options):
    return [
        str(BIN / "dirgeo"),
        "ab",
        "--json",
        "--seeds",
        "1",
        "--output",
        str(output),
        *options,
        "--",
        *flags,
    ]


def ab(*arguments):
    run = subprocess.run(command(*arguments), capture_output=True, text=True, timeout=900)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def losses(result):
    return [{key: arm[key] for key in LOSSES} for arm in result["arms"]]


@pytest.fixture(scope="module")
def undisturbed(flags, tmp_path_factory):
    output = tmp_path_factory.mktemp("ab") / "out"
    return output, ab(output, flags)


def test_one_command_gives_a_verdict_and_a_second_trains_nothing(undisturbed, flags):
    output, result = undisturbed
    assert [arm["verdict"] for arm in result["arms"]] == [None, "cannot tell"]
    assert result["arms"][1]["verdict_sentence"] in (output / "report.html").read_text(encoding="utf-8")
    logs = {path: path.read_bytes() for path in output.glob("*/train.log")}
    assert ab(output, flags) == result
    assert len(logs) == 2 and all(path.read_bytes() == text for path, text in logs.items())


def test_killed_again_and_again_it_gives_the_same_result(undisturbed, flags, tmp_path):
    output = tmp_path / "out"
    moments = [
        "none/checkpoints/iter_0000020",  # in the first save
        "none/checkpoints/iter_0000040",  # in a later one
        "value-full/checkpoints/iter_0000060",  # between the last step and the end
    ]
    for moment in moments:
        with running(command(output, flags), tmp_path / "ab.log") as process:
            wait_for((output / moment).exists, interval=0.005)
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(ProcessLookupError):
                    os.kill(child.pid, signal.SIGKILL)
    assert losses(ab(output, flags)) == losses(undisturbed[1])


def test_branches_start_from_the_trunk(undisturbed, flags, tmp_path):
    output, trunk = undisturbed
    branch = "--branch-from", str(output / "none/checkpoints/iter_0000020"), "--ramp-steps", "10"
    none, ramped = ab(tmp_path, flags, *branch, "--jobs", "2")["arms"]
    assert none["loss_curve"] == {step: trunk["arms"][0]["loss_curve"][step] for step in ("40", "60")}
    assert ramped["label"] == "value-full, ramped over 10" and ramped["loss_difference"]["mean"]


def test_a_mistake_in_megatrons_flags_is_shown_and_can_be_corrected(flags, tmp_path, capsys):
    assert main(command(tmp_path, [*flags, "--num-attention-heads", "5"])[1:]) == 1
    assert "it needs args.hidden_size % args.num_attention_heads == 0" in capsys.readouterr().err
    assert main(command(tmp_path, flags, "--slurm")[1:]) == 0


def test_slurm_runs_the_printed_jobs(undisturbed, flags, tmp_path):
    with one_node_slurm() as slurm:
        jobs = ab(tmp_path, flags, "--slurm=--parsable --ntasks 1")["jobs"]
        for job in [slurm(*shlex.split(line)) for line in jobs]:
            assert slurm.outcome(job) == "COMPLETED"
    result = ab(tmp_path, flags, "--slurm")
    assert result["arms"][1]["loss"]["mean"] == pytest.approx(
        undisturbed[1]["arms"][1]["loss"]["mean"], abs=1e-4
    )


def test_eval_scores_each_checkpoint_of_each_run(train, tmp_path, capsys, private_code_cache):
    byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
    tokenizer = (
        "--dirgeo-change tokenizer --tokenizer-type HuggingFaceTokenizer --tokenizer-model",
        tmp_path / "tokenizer",
    )
    runs = [tmp_path / "base", tmp_path / "$edited$"]
    for run, site in zip(runs, ("none", "value-full"), strict=True):
        flags = f"--dirgeo-site {site} --num-layers 2 --save-interval 3 --max-position-embeddings 64"
        train(flags, *tokenizer, "--save", run / "checkpoints")
    write_lines(tmp_path / "quiz.jsonl", questions())
    scoring = ["--tasks", str(tmp_path / "quiz.jsonl"), "--output"]
    assert main(["eval", *map(str, runs), *scoring, str(tmp_path / "along.json")]) == 0
    along = Evaluation.load(tmp_path / "along.json")
    assert [(x.model, x.edit.sites, x.step, x.tokens) for x in along.rows] == [
        (str(run), (site,), step, step * 8 * 16)
        for run, site in zip(runs, ("none", "value-full"), strict=True)
        for step in (3, 6)
    ]
    assert [along.baseline_of(row) for row in along.rows] == [None, None, *along.rows[:2]]
    assert (tmp_path / "along.png").read_bytes().startswith(b"\x89PNG")
    assert (
        main(["export", str(runs[1] / "checkpoints/iter_0000003"), str(tmp_path / "hf"), "--no-verify"]) == 0
    )
    assert main(["eval", str(tmp_path / "hf"), *scoring, str(tmp_path / "one.json")]) == 0
    assert Evaluation.load(tmp_path / "one.json").rows[0].scores == along.rows[2].scores
    assert not list(tmp_path.rglob(".export-*"))
