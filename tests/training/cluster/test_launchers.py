"""Every way to start a job gives the same losses."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from megatron_ext.checkpoints.locate import tracked_folder
from tests.support.launchers import BIN, SCRIPT, run_all, running, wait_for
from tests.support.ranks import free_port
from tests.support.training import Result, read_curves

EDIT = "--dirgeo-site value-exclude-self --dirgeo-scope joint --dirgeo-layers -3:"


def deepspeed_nodes(folder, port):
    (hostfile := folder / "hostfile").write_text("first slots=1\nsecond slots=1\n")
    common = BIN / "deepspeed", "--hostfile", hostfile, "--no_ssh", "--master_addr", "127.0.0.1"
    return [[*common, "--master_port", port, "--node_rank", node] for node in range(2)]


def deepspeed_hostfile(folder, port):
    """The launcher's own fan-out over pdsh, with a pdsh that runs each node's command on this machine."""
    (hostfile := folder / "hostfile").write_text("first slots=1\nsecond slots=1\n")
    (pdsh := folder / "pdsh").write_text(
        '#!/bin/bash\nwhile [ "$1" != -w ]; do shift; done; shift 2; line="$*"\n'
        'bash -c "${line//%n/0}" & first=$!\nbash -c "${line//%n/1}" && wait $first\n'
    )
    pdsh.chmod(0o755)
    address = "--master_addr", "127.0.0.1", "--master_port", port
    return [[BIN / "deepspeed", "--hostfile", hostfile, "--no_ssh_check", *address]]


def torchrun_nodes(folder, port):
    """torchrun's store listens on every interface, so its nodes share a network that has only loopback."""
    isolated = ["unshare", "--map-root-user", "--net", "bash", "-c"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "ip link set lo up"]).returncode:
        pytest.skip("needs unshare, ip and user namespaces")
    node = f'"$0" --nnodes 2 --master-addr 127.0.0.1 --master-port {port} --node-rank'
    return [[*isolated, f'ip link set lo up; {node} 0 "$@" & {node} 1 "$@" && wait $!', BIN / "torchrun"]]


def python(folder, port):
    return [[sys.executable]]


@pytest.mark.slow
@pytest.mark.parametrize("launchers", [python, deepspeed_nodes, deepspeed_hostfile, torchrun_nodes])
def test_launchers_agree(train, tmp_path, launchers):
    arguments, board = train.arguments(EDIT)
    commands = [[*launcher, SCRIPT, *arguments] for launcher in launchers(tmp_path, free_port())]
    run_all(commands, tmp_path, PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    Result("", read_curves(board), []).assert_follows(train(EDIT))


def test_a_signal_to_the_deepspeed_command_saves_and_stops_its_ranks(train, tmp_path):
    saved, log = tmp_path / "saved", tmp_path / "log"
    flags = EDIT, "--train-iters 3000 --lr-decay-iters 3000 --load", saved, "--save", saved
    arguments, board = train.arguments(*flags, "--exit-signal-handler --num-workers 1")
    command = BIN / "deepspeed", "--num_gpus", 2, "--master_port", free_port(), SCRIPT, *arguments
    with running(command, log) as launcher:
        wait_for(lambda: "lm loss" in log.read_text() or launcher.poll() is not None)
        assert launcher.poll() is None, log.read_text()[-4000:]
        family = psutil.Process(launcher.pid).children(recursive=True)
        listening = {
            c.laddr.ip for p in family for c in p.net_connections() if c.status == psutil.CONN_LISTEN
        }
        launcher.send_signal(signal.SIGTERM)
        wait_for(lambda: log.read_text().count("exits successfully") == 2, seconds=120)
    assert listening == {"127.0.0.1"}
    assert log.read_text().count("dirgeo: backend:") == 1
    assert "not installed" not in log.read_text(), "the line on the backend says so"
    stopped = Result("", read_curves(board), [])
    steps = len(stopped.losses)
    assert tracked_folder(saved).name == f"iter_{steps:07d}"
    assert stopped.losses[:2] == pytest.approx(
        train(*flags[:1], "--train-iters 3000 --exit-interval 2").losses, abs=1e-5
    )
    assert list(train(*flags, f"--exit-interval {steps + 1}").curves["lm loss"]) == [steps + 1]


def test_a_rank_can_come_from_either_flag_or_the_environment(train):
    def local_rank(context):
        from megatron.training import get_run_config

        return get_run_config().dist.local_rank

    def as_under_srun():
        names = {"RANK": "SLURM_PROCID", "WORLD_SIZE": "SLURM_STEP_NUM_TASKS", "LOCAL_RANK": "SLURM_LOCALID"}
        os.environ.update({theirs: os.environ.pop(ours) for ours, theirs in names.items()})

    flags = "--dirgeo-site none --train-iters 1"
    for spelling in ("--local_rank=3", "--local-rank 3"):
        assert train(flags, spelling, inspect=local_rank).values == [3]
    assert train(flags, ranks=2, before=as_under_srun, inspect=local_rank).values == [0, 1]


def test_ranks_that_disagree_stop_at_start_up(train):
    def second_node_has_another_scale():
        if os.environ["RANK"] == "1":
            sys.argv += ["--dirgeo-parallel-scale", "0.5"]

    message = train.refusal("--dirgeo-site value-full", ranks=2, before=second_node_has_another_scale)
    assert "Rank 0 has value-full (parallel scale 0," in message
    assert "rank 1 has value-full (parallel scale 0.5," in message
