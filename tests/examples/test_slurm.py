"""The Slurm job, on a real Slurm."""

import os

import pytest

from megatron_ext.analysis.evaluation.results import Evaluation
from megatron_ext.run_record import TRAINING_LOSS
from tests.examples.scripts import (
    AWKWARD,
    JOBS,
    RECIPE,
    RECIPES,
    SHRUNK,
    lines,
    run,
    with_stand_ins,
)
from tests.examples.slurm_cluster import one_node_slurm
from tests.support.launchers import wait_for
from tests.support.ranks import ROOT
from tests.support.training import read_curves


@pytest.fixture(scope="module")
def slurm():
    with one_node_slurm() as cluster:
        yield cluster


@pytest.fixture
def submit(slurm, tmp_path):
    def submit(*arguments, **variables):
        shrunk = "--nodes=1", "--ntasks-per-node=2", "--gpus-per-node=0", f"--output={tmp_path}/log"
        return slurm("sbatch", "--parsable", *shrunk, JOBS / "slurm.sh", *arguments, **variables)

    yield submit
    print("\n".join(lines(tmp_path / "log")[-60:]))


@pytest.fixture
def job(submit, output):
    def job(*plans, **variables):
        return submit(RECIPE, *plans, **with_stand_ins(OUTPUT_DIR=output, **variables))

    return job


@pytest.mark.slow
def test_a_real_run_survives_a_requeue(slurm, submit, real_run, tmp_path):
    folder, log = real_run["OUTPUT_DIR"], tmp_path / "log"
    job = submit(RECIPES / "296m.sh", *SHRUNK, "--train-iters", "100", "--num-workers", "1", **real_run)
    wait_for(lambda: "lm loss" in str(lines(log)) or slurm.state(job) == "FAILED", interval=0.3)
    slurm("scancel", "--batch", "--signal=USR1", job)  # as Slurm does before the time limit
    assert slurm.outcome(job) == "COMPLETED"

    assert "Restarts=1" in slurm("scontrol", "show", "job", job)
    assert log.read_text().count("lm loss:") == 100  # no step was lost or repeated
    assert list(read_curves(folder / "tensorboard")[TRAINING_LOSS]) == list(range(1, 101))
    assert Evaluation.load(folder / "zero-shot.json").rows[0].edit.sites == ("value-full",)


@pytest.mark.slow
def test_saves_and_requeues_on_preemption(slurm, job, output):
    running = job("wait", "finish", ANY_NAME=f"{AWKWARD},\n")
    wait_for(lambda: len(list(output.glob("waiting-*"))) == 2)
    slurm("sbatch", "--partition=high", "--exclusive", "--output=/dev/null", "--wrap=true")
    assert slurm.outcome(running) == "COMPLETED"
    assert (output / "checkpoints/iter_0000001").exists()
    assert lines(output / "commands") == ["export", "eval"]
    assert f"ANY_NAME={AWKWARD},\n" in (output / "environment-1").read_text().split("\0")


@pytest.mark.slow
def test_saves_and_requeues_before_the_time_limit(slurm, job, output):
    running = job("wait", "finish")
    wait_for(lambda: len(list(output.glob("waiting-*"))) == 2)
    # The script asks for its signal 10 minutes ahead, and Slurm looks every 30 seconds.
    slurm("scontrol", "update", f"JobId={running}", "TimeLimit=10")
    wait_for(lambda: len(lines(output / "attempts-0")) == 2 or slurm.state(running) == "FAILED", interval=1)
    assert (output / "checkpoints/iter_0000001").exists() and len(lines(output / "attempts-0")) == 2
    slurm.outcome(running)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plans", "failing", "attempts"), [("crash fail finish", "", 2), ("finish finish", "eval", 1)]
)
def test_a_lasting_failure_ends_the_job(slurm, job, output, plans, failing, attempts):
    assert slurm.outcome(job(*plans.split(), FAILING=failing)) == "FAILED"
    assert len(lines(output / "attempts-0")) == attempts


@pytest.mark.slow
def test_a_cancelled_job_saves_and_stays_cancelled(slurm, job, output):
    running = job("wait", "finish")
    wait_for(lambda: len(list(output.glob("waiting-*"))) == 2)
    slurm("scancel", running)
    assert slurm.outcome(running) == "CANCELLED"
    assert (output / "checkpoints/iter_0000001").exists() and not lines(output / "commands")


@pytest.fixture
def container(tmp_path):
    """What a job with a container tells a stand-in for srun: its words, its mounts, and HF_HOME."""
    (tmp_path / "srun").write_text('#!/bin/sh\nprintf "%s\\n" "$@" "$HF_HOME"\n')
    (tmp_path / "srun").chmod(0o755)
    (tmp_path / "scontrol").symlink_to("/bin/true")
    (tmp_path / "data").mkdir()
    variables = {"DATA_PATH": "data/corpus", "OUTPUT_DIR": "run", "DIRGEO_ROOT": ROOT, "SLURM_JOB_ID": 1}
    variables |= {"SLURM_JOB_NUM_NODES": 1, "CONTAINER": "image.sqsh", "CONTAINER_MOUNTS": "/a:/b"}
    variables |= {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "HOME": tmp_path, "HF_HOME": ""}

    def container(**more):
        result = run(JOBS / "slurm.sh", RECIPES / "2.7b.sh", cwd=tmp_path, **variables | more)
        *words, cache = result.stdout.splitlines()
        return words, set(words[words.index("--container-mounts") + 1].split(",")), cache

    return container


def test_the_container_is_writable_and_sees_the_folders_under_their_own_paths(container, tmp_path):
    words, mounts, _ = container()
    assert words[words.index("--container-image") + 1] == "image.sqsh" and "--container-writable" in words
    assert mounts >= {"/a:/b", *(f"{path}:{path}" for path in (ROOT, tmp_path / "data", tmp_path / "run"))}


def test_the_container_gets_a_hugging_face_cache_that_outlives_it(container, tmp_path):
    def check(expected, **variables):
        _, mounts, cache = container(**variables)
        assert cache == str(tmp_path / expected) and f"{cache}:{cache}" in mounts

    check("run/huggingface")
    (tmp_path / ".cache/huggingface").mkdir(parents=True)
    check(".cache/huggingface")
    check("not made yet", HF_HOME="not made yet")
