"""A job on one node listens on loopback alone. Each job runs in a network namespace of its own."""

import ctypes
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest

from tests.support.launchers import BIN, SCRIPT, running, wait_for
from tests.support.ranks import on_ranks

ADDRESS, NAME = "192.0.2.1", "node"
# The namespace has an interface that is not loopback, and leads nowhere. The host's name resolves to it.
NETWORK = f"""set -e; hostname {NAME}; mount --bind "$0" /etc/hosts; ip link set lo up
ip link add eth0 type veth peer name eth1; ip address add {ADDRESS}/24 dev eth0
ip link set eth0 up; ip link set eth1 up; echo ready; exec sleep infinity"""
INTERFACES = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
LAUNCHED = {
    "by hand, with the host's name": {"MASTER_ADDR": NAME},
    "by hand, with its address": {"MASTER_ADDR": ADDRESS},
    "deepspeed": {"MASTER_ADDR": ADDRESS, "LOCAL_SIZE": "2"},
    "torchrun": {"MASTER_ADDR": NAME, "LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_USE_AGENT_STORE": "False"},
    "srun": {"MASTER_ADDR": NAME, "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"},
    "mpirun": {"MASTER_ADDR": NAME, "OMPI_COMM_WORLD_LOCAL_SIZE": "2"},
}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """The id of a process in the namespace."""
    (hosts := tmp_path_factory.mktemp("node") / "hosts").write_text(
        f"127.0.0.1 localhost\n{ADDRESS} {NAME}\n"
    )
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("needs unshare, nsenter and ip")
    command = ["unshare", "--net", "--uts", "--mount", "bash", "-c", NETWORK, hosts]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as holder:
        try:
            if holder.stdout.readline() != "ready\n":
                pytest.skip("needs root, for a network namespace")
            yield holder.pid
        finally:
            holder.kill()


def enter(node):
    os.unshare(os.CLONE_FS)
    here = Path.cwd()
    for kind in ("net", "uts", "mnt"):
        os.setns(os.open(f"/proc/{node}/ns/{kind}", os.O_RDONLY))
    os.chdir(here)
    for name in INTERFACES:
        del os.environ[name]


def listening(processes):
    sockets = (each for process in processes for each in process.net_connections())
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


def meet(node, variables, identity=None):
    """Return where this rank listens once it has a process group."""
    from argparse import Namespace

    import torch
    import torch.distributed as dist

    from megatron_ext.training.cluster import rendezvous

    enter(node)
    os.environ.update(variables)
    rank = int(os.environ["RANK"])
    if identity:
        rendezvous.network_identity = lambda: identity[rank]
    flags = {"exit_signal_handler": False, "inprocess_restart": False, "distributed_timeout_minutes": 1}
    _, store = rendezvous.connect(None, Namespace(rank=rank, world_size=2, **flags))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    dist.all_reduce(total := torch.ones(1))
    found = listening([psutil.Process()])
    dist.barrier()
    return total.item(), found, [os.environ.get(name) for name in INTERFACES]


@pytest.mark.parametrize("launcher", LAUNCHED)
def test_the_store_and_gloo(node, launcher):
    assert on_ranks(lambda: meet(node, LAUNCHED[launcher]), 2) == [(2, {"127.0.0.1"}, ["lo", "lo"])] * 2


@pytest.mark.parametrize(
    ("variables", "identity"),
    [
        ({}, "ab"),
        ({"LOCAL_SIZE": "1"}, None),
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2"}, None),
    ],
    ids=["by hand", "deepspeed", "srun"],
)
def test_two_nodes_meet_on_the_interface_that_leads_to_the_first(node, variables, identity):
    first, second = on_ranks(lambda: meet(node, {"MASTER_ADDR": NAME, **variables}, identity), 2)
    assert second == (2, {ADDRESS}, ["eth0", None]) and first[1] > {ADDRESS}


def test_an_interface_that_the_user_names_is_kept(node):
    variables = {**LAUNCHED["deepspeed"], **dict.fromkeys(INTERFACES, "eth0")}
    assert on_ranks(lambda: meet(node, variables), 2)[1] == (2, {ADDRESS}, ["eth0", "eth0"])


@pytest.mark.parametrize(("is_one_node", "expected"), [(True, "127.0.0.1"), (False, ADDRESS)])
def test_the_first_socket_of_nccl(node, is_one_node, expected):
    """It needs no GPU. NCCL's later sockets take the same interface."""
    libraries = Path(psutil.__file__).parents[1].glob("nvidia/nccl/lib/libnccl.so*")
    if not (library := next(libraries, None)):
        pytest.skip("needs NCCL")

    def bootstrap():
        from megatron_ext.training.cluster import rendezvous

        enter(node)
        rendezvous.choose_interfaces(is_one_node)
        assert ctypes.CDLL(str(library)).ncclGetUniqueId(ctypes.create_string_buffer(128)) == 0
        return listening([psutil.Process()])

    assert on_ranks(bootstrap) == [{expected}]


def test_a_launch_of_one_process(node, train):
    def before():
        enter(node)
        os.environ["MASTER_ADDR"] = socket.gethostname()

    flags = "--dirgeo-site none --train-iters 1"
    assert train(flags, before=before, inspect=lambda _: listening([psutil.Process()])).values == [
        {"127.0.0.1"}
    ]


def launcher_of_ab():
    from megatron_ext.experiments.commands import default_launcher

    with mock.patch("torch.cuda.device_count", return_value=2):
        return ["2" if word == "gpu" else word for word in default_launcher()]


REAL = {
    "deepspeed": lambda: [BIN / "deepspeed", "--num_gpus", 2, "--master_addr", NAME],
    "torchrun": launcher_of_ab,
    "mpirun": lambda: ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2, sys.executable],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_under_a_real_launcher(node, train, tmp_path, name):
    if name == "mpirun" and not shutil.which(name):
        pytest.skip("needs Open MPI")
    inside = ["nsenter", f"--target={node}", "--net", "--uts", "--mount", f"--wd={tmp_path}", "env"]
    inside += [f"--unset={variable}" for variable in INTERFACES]
    arguments, log = train.arguments("--dirgeo-site none --train-iters 3000")[0], tmp_path / "log"
    with running(
        [*inside, *REAL[name](), SCRIPT, *arguments], log, MASTER_ADDR=NAME, MASTER_PORT="29500"
    ) as job:
        wait_for(lambda: "lm loss" in log.read_text() or job.poll() is not None)
        assert job.poll() is None, log.read_text()[-4000:]
        family = psutil.Process(job.pid).children(recursive=True)
        # mpirun has ports of its own.
        ids = {process.pid for process in family} | (set() if name == "mpirun" else {job.pid})
        table = subprocess.check_output([*inside, "ss", "-Hltnp"], text=True).splitlines()
        for process in family:  # torchrun and mpirun give each rank a group of its own
            process.kill()
    found = {row.split()[3].rpartition(":")[0] for row in table if any(f"pid={x}," in row for x in ids)}
    assert found == {"127.0.0.1"}, table
