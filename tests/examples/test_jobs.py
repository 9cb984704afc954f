"""The hostfile job and Kubernetes' pod script. `ssh` is a stand-in throughout, and the recipe in most."""

import shlex
import signal

import pytest

from megatron_ext.analysis.evaluation.results import Evaluation
from tests.examples.scripts import (
    AWKWARD,
    JOBS,
    RECIPE,
    RECIPES,
    SHRUNK,
    STAND_INS,
    finish,
    lines,
    start,
    with_stand_ins,
)
from tests.support.launchers import wait_for
from tests.support.ranks import free_port

FINISHED = ["export", "eval"]


@pytest.fixture
def job(tmp_path, output):
    def job(*plans, hosts="one slots=8", **variables):
        (tmp_path / "the hosts").write_bytes(hosts.encode())
        variables = with_stand_ins(OUTPUT_DIR=output, **variables)
        return start(JOBS / "hostfile.sh", "the hosts", RECIPE, *plans, cwd=tmp_path, **variables)

    return job


@pytest.fixture
def pod(output):
    def pod(*plans, index=0):
        cluster = {"NODES": 2, "GPUS_PER_NODE": 8, "MASTER_ADDR": "127.0.0.1", "JOB_COMPLETION_INDEX": index}
        return start(JOBS / "pod.sh", RECIPE, *plans, **with_stand_ins(OUTPUT_DIR=output, **cluster))

    return pod


def test_every_host_gets_the_environment_intact(job, output, tmp_path):
    value = f"{AWKWARD}\n\\ ; * !"
    hosts = "\ufeff# two hosts\r\none slots=8\r\n\r\ntwo slots=8 # spare"
    result = finish(job("finish", hosts=hosts, ANY_NAME=value))
    assert result.returncode == 0, result.stderr
    for node in (0, 1):
        received = (output / f"environment-{node}").read_text().split("\0")
        assert {f"ANY_NAME={value}", "MASTER_ADDR=one"} <= set(received)
        assert lines(output / f"attempts-{node}") == [str(tmp_path)]
    assert lines(output / "commands") == FINISHED


@pytest.mark.parametrize(
    ("devices", "expected"),
    [("4,6,7", {"one": [4, 6], "two": [4]}), ("3", None), ("GPU-ab,GPU-cd", None)],
)
def test_visible_devices_reach_the_launcher_or_are_named(job, output, devices, expected):
    from deepspeed.launcher.runner import parse_inclusion_exclusion

    result = finish(job("finish", hosts="one slots=2\ntwo\tslots=1", CUDA_VISIBLE_DEVICES=devices))
    variables = dict(line.partition("=")[::2] for line in (output / "environment-1").read_text().split("\0"))
    launcher = shlex.split(variables["LAUNCHER"])
    assert ("CUDA_VISIBLE_DEVICES" in result.stdout + result.stderr) == (expected is None)
    assert ("--include" in launcher) == (expected is not None)
    if expected:
        include = launcher[launcher.index("--include") + 1]
        assert parse_inclusion_exclusion({"one": 1000, "two": 1000}, include, "") == expected


@pytest.mark.parametrize(
    ("plans", "attempts", "commands"),
    [("stop crash finish", 3, FINISHED), ("fail finish", 1, []), ("crash fail finish", 2, [])],
)
def test_tries_again_only_after_a_new_checkpoint(job, output, plans, attempts, commands):
    result = finish(job(*plans.split()))
    assert result.returncode == (0 if commands else 1)
    assert (len(lines(output / "attempts-0")), lines(output / "commands")) == (attempts, commands)


def test_a_finished_run_trains_again_only_with_other_flags(job, output):
    assert finish(job("finish", "fail", FAILING="eval")).returncode == 1
    assert finish(job("finish", "fail")).returncode == 0
    assert len(lines(output / "attempts-0")) == 1
    assert finish(job("other", "fail")).returncode == 1
    assert lines(output / "commands") == FINISHED * 2


def test_finishing_again_deletes_no_scores(output):
    def finish_again(**variables):
        return finish(start(JOBS / "finish.sh", **with_stand_ins(OUTPUT_DIR=output, **variables))).returncode

    output.mkdir(exist_ok=True)
    scores, ours = output / "zero-shot.json", '{"format": "dirgeo-evaluation", "version": 1}'
    scores.write_text(ours)
    assert finish_again(FAILING="export") == 1 and scores.read_text() == ours
    (output / "zero-shot.earlier-1.json").write_text("older")
    assert finish_again(FAILING="eval") == 1 and not scores.exists()
    assert [path.read_text() for path in sorted(output.glob("zero-shot.earlier-*"))] == ["older", ours]
    scores.write_text("mine")
    assert finish_again() == 0 and scores.read_text() == "mine"


def test_an_interrupt_during_start_up_still_saves_and_exports_nothing(job, output):
    running = job("wait", "finish")
    wait_for((output / "importing-0").exists)
    running.send_signal(signal.SIGINT)
    result = finish(running)
    assert result.returncode == 75 and "at step 1." in result.stderr
    assert lines(output / "logs/node-0.log")[-1] == "saving" and not lines(output / "commands")


def test_the_ranks_save_if_the_job_is_killed(job, output):
    running = job("wait")
    wait_for((output / "waiting-0").exists)
    running.kill()
    finish(running, timeout=30)
    assert lines(output / "checkpoints/latest_checkpointed_iteration.txt") == ["1"]


@pytest.mark.parametrize(("plan", "second"), [("hang,fail", "two"), ("hang", "down")])
def test_no_host_is_left_waiting_for_one_that_failed(job, plan, second):
    result = finish(job(plan, hosts=f"one slots=8\n{second} slots=8"), timeout=30)
    assert result.returncode == 1 and f"{second} ended with status" in result.stderr


def test_a_pod_saves_on_eviction_and_only_the_first_exports(pod, output):
    running = pod("wait", "finish")
    wait_for((output / "waiting-0").exists)
    running.terminate()
    assert finish(running).returncode == 75
    assert not lines(output / "commands")
    assert finish(pod("wait", "finish")).returncode == 0
    # A pod that is replaced after the others have ended must not wait for them.
    assert finish(pod("wait", "finish", index=1), timeout=30).returncode == 0
    assert lines(output / "commands") == FINISHED


def test_a_pod_that_saves_nothing_counts_as_a_failure(pod):
    assert finish(pod("fail")).returncode == 1


@pytest.mark.slow
def test_two_real_nodes_save_on_sigterm_then_resume_export_and_evaluate(real_run, tmp_path):
    folder = real_run["OUTPUT_DIR"]
    (tmp_path / "hosts").write_text("127.0.0.1 slots=1\nlocalhost slots=1\n")
    command = JOBS / "hostfile.sh", tmp_path / "hosts", RECIPES / "296m.sh", *SHRUNK, "--train-iters", "8"
    variables = real_run | {"SSH": STAND_INS / "ssh", "MASTER_PORT": free_port()}

    running = start(*command, **variables)
    wait_for(lambda: "spawned" in str(lines(folder / "logs/node-1.log")) or running.poll() is not None)
    running.terminate()
    result = finish(running)
    assert result.returncode == 75 and "at step 1." in result.stderr, result.stdout[-4000:]
    assert not (folder / "hf").exists()

    result = finish(start(*command, **variables))
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    assert "iteration        2/" in result.stdout and "iteration        1/" not in result.stdout
    assert Evaluation.load(folder / "zero-shot.json").rows[0].edit.sites == ("value-full",)
