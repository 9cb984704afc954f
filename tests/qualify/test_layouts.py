"""The `layouts` stage: on ranks that it starts itself, and on those of torchrun and srun."""

import json
import os
import shlex
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from megatron_ext import DirgeoError
from megatron_ext.cli.main import main
from megatron_ext.qualify.layouts import table
from megatron_ext.qualify.layouts.meeting import Meeting, RankSeat, meet
from megatron_ext.qualify.stages import LAYOUT_KINDS, MEETING, Context, Job
from megatron_ext.training.cluster.scheduler import meeting_point
from tests.examples.slurm_cluster import one_node_slurm
from tests.support.ranks import ROOT, free_port

QUALIFY = ["-m", "benchmarks.qualify", "--hang-seconds", "600", "--minutes", "120"]
TWO_RANKS = "--stages", "layouts", "--ranks", "2"
TENSOR = "tensor and sequence parallelism, value-full", "tensor and sequence parallelism, the other sites"
ON_TE = "-m", "tests.support.on_te"


def qualify(folder, *flags, launcher=(sys.executable,)):
    command = [*launcher, *QUALIFY, "--output", folder, *flags]
    code = subprocess.run(command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}).returncode
    return code, checks_in(folder)


def checks_in(folder):
    assert {path.name for path in folder.iterdir()} == {"qualify.json", "qualify.log", "qualify.txt"}
    return json.loads((folder / "qualify.json").read_text())["stages"]["layouts"]["checks"]


def having(status, checks):
    return {name for name, result in checks.items() if result["status"] == status}


def python(*words):
    return "--python", shlex.join([sys.executable, *map(str, words)])


def sabotaged(fault, *before):
    return python(*before, Path(__file__).with_name("sabotage.py"), fault)


@pytest.mark.slow
def test_two_ranks_pass_on_a_cpu(tmp_path):
    code, checks = qualify(tmp_path, *TWO_RANKS)
    assert code == 0, checks
    assert having("passed", checks) == {MEETING, *(x.name for x in table.layouts(2) if x.kind != "context")}
    assert "The job: 2 ranks on one node, on CPUs over gloo." in (tmp_path / "qualify.txt").read_text()


@pytest.mark.slow
def test_every_layout_passes_on_transformer_engines_stand_in(tmp_path):
    code, checks = qualify(tmp_path, "--stages", "layouts", "--ranks", "4", *python(*ON_TE))
    assert code == 0 and having("passed", checks) == checks.keys(), checks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "before"),
    [
        ("no_joint_sum", ()),
        ("no_joint_sum_in_the_backward_pass", ()),
        ("no_joint_sum_in_the_backward_pass", ON_TE),
    ],
)
def test_a_broken_all_reduce_of_the_joint_scope_fails(tmp_path, fault, before):
    code, checks = qualify(tmp_path, *TWO_RANKS, "--layouts", "tensor", *sabotaged(fault, *before))
    assert (code, having("failed", checks)) == (1, set(TENSOR))
    assert all(
        checks[name]["detail"].startswith("compared with one rank, the loss differs") for name in TENSOR
    )


@pytest.mark.slow
def test_launches_side_by_side_started_as_on_a_gpu(tmp_path):
    code, checks = qualify(
        tmp_path, *TWO_RANKS, "--layouts", "optimizer", "--jobs", "4", *sabotaged("no_fork")
    )
    assert (code, having("passed", checks)) == (0, {MEETING, "distributed optimizer with overlaps"})


@pytest.mark.slow
def test_a_hang_is_named_and_the_next_layout_runs(tmp_path):
    flags = "--layouts", "tensor", "optimizer", "--hang-seconds", "40"
    code, checks = qualify(tmp_path, *TWO_RANKS, *flags, *sabotaged("one_rank_hangs"))
    assert (code, having("failed", checks)) == (1, set(TENSOR))
    assert "distributed optimizer with overlaps" in having("passed", checks)
    detail = checks[TENSOR[0]]["detail"]
    assert "it hung, with no progress for 40 s: rank 0 in its step 1, in sum_over_ranks" in detail
    assert "; rank 1 in its step 1" in detail
    assert "in hang_on_rank_one" in (tmp_path / "qualify.log").read_text()


@pytest.mark.slow
def test_under_torchrun_a_crash_names_its_rank_and_the_next_layout_runs(tmp_path):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    flags = "--layouts", "tensor", "pipeline", *sabotaged("one_rank_crashes")
    code, checks = qualify(tmp_path, *flags, launcher=(*torchrun, f"--master-port={free_port()}"))
    assert (code, having("passed", checks)) == (1, {MEETING, "interleaved pipeline"})
    assert "rank 1 failed in its step 1: Segmentation fault" in checks[TENSOR[0]]["detail"]


@pytest.mark.slow
def test_under_srun_with_no_variable_set(tmp_path):
    with one_node_slurm() as slurm:
        slurm("srun", "--ntasks=2", sys.executable, *QUALIFY, "--output", tmp_path, "--layouts", "optimizer")
    assert having("passed", checks_in(tmp_path)) == {MEETING, "distributed optimizer with overlaps"}


def test_a_rank_that_never_comes_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    with pytest.raises(DirgeoError, match="ranks 1, 2 had not reached rank 0"):
        meet(Context("cpu", 0, tmp_path), Job(3, hang_seconds=1, rank=0))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("MASTER_PORT", str(taken.getsockname()[1]))
        with pytest.raises(DirgeoError, match="MASTER_PORT to a free port"):
            meet(Context("cpu", 0, tmp_path), Job(3, hang_seconds=1, rank=0))


def test_a_folder_that_a_rank_cannot_see_is_named(tmp_path):
    with pytest.raises(DirgeoError, match="a folder that all nodes share"):
        meet(Context("cpu", 0, tmp_path / "on another node"), Job(2, hang_seconds=1))


def test_ranks_that_share_a_gpu_pass_for_different_hosts_and_say_so():
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="2", NCCL_SOCKET_IFNAME="eth7"):
        shared = Meeting(
            None, "127.0.0.1", [RankSeat(rank, "a", 0, "GPU-0") for rank in range(2)], range(2), None
        )
        apart = replace(shared, seats=[RankSeat(0, "a", 0, "GPU-0"), RankSeat(1, "b", 3, "GPU-1")])
        first, second, own = (
            shared.environment(0, 2, 1),
            shared.environment(1, 2, 1),
            apart.environment(1, 2, 1),
        )
    assert str(shared).startswith("2 ranks on one node share one GPU")
    assert first["NCCL_HOSTID"] != second["NCCL_HOSTID"] and "LOCAL_WORLD_SIZE" not in first
    assert (second["LOCAL_RANK"], second["NCCL_SOCKET_IFNAME"]) == ("0", "lo")
    assert str(apart) == "2 ranks on 2 nodes, each with its own GPU, over NCCL"
    assert (own["LOCAL_RANK"], own["NCCL_SOCKET_IFNAME"]) == ("3", "eth7")
    assert not {"NCCL_HOSTID", "NCCL_IB_DISABLE", "NCCL_P2P_DISABLE"} & own.keys()


@pytest.mark.parametrize(
    ("nodes", "count", "address"),
    [
        ("gpu[03-07,09],login", 7, "gpu03"),
        ("rack[1-2]n[5,7]", 4, "rack1n5"),
        ("a-1,b[1-2]", 3, "a-1"),
        ("gpu03", 1, "127.0.0.1"),
    ],
)
def test_the_tasks_of_srun_meet_on_its_first_node(nodes, count, address):
    step = {"SLURM_STEP_NODELIST": nodes, "SLURM_STEP_NUM_NODES": str(count), "SLURM_JOB_ID": "123456"}
    with mock.patch.dict(os.environ, step, clear=True):
        points = [meeting_point() for os.environ["SLURM_STEP_ID"] in "01"]
        os.environ.update(MASTER_ADDR="chosen", MASTER_PORT="5")
        assert meeting_point() == ("chosen", 5)
    assert points[0][0] == address and points[0][1] != points[1][1]


def test_every_kind_has_a_layout_and_any_batch_can_be_split():
    assert tuple(dict.fromkeys(layout.kind for layout in table.layouts(4))) == LAYOUT_KINDS
    for ranks in (2, 3, 6, 37, 512):
        batch, micro_batch = map(int, table.batch_flags(ranks, on_one_rank=True).split()[1::2])
        assert batch % micro_batch == batch % (ranks * table.MICRO_BATCH) == 0


@pytest.mark.parametrize(
    ("flags", "job", "remedy"),
    [
        ("--stages layouts", {}, "Pass --ranks 2"),
        ("--layouts zero", {}, "Pass --ranks 2"),
        ("--ranks 1", {}, "Pass --ranks 2"),
        ("--ranks 2 --stages doctor", {}, "Add that stage to --stages"),
        ("--ranks 2", {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_RANK": "0"}, "Drop --ranks"),
        ("--stages layouts step", {"RANK": "1", "WORLD_SIZE": "4", "LOCAL_RANK": "1"}, "Drop --stages"),
        ("", {"PMI_RANK": "1", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1"}, "Set MASTER_ADDR"),
    ],
)
def test_a_mistake_about_the_ranks_gets_its_remedy(flags, job, remedy, tmp_path, capsys):
    with mock.patch.dict(os.environ, job, clear=True), pytest.raises(SystemExit, match="2"):
        main(["qualify", "--output", str(tmp_path), *flags.split()])
    assert remedy in capsys.readouterr().err and not any(tmp_path.iterdir())
