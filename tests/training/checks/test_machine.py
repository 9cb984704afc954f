"""The checks of a machine, and the settings picked for it. Folders and mocks play its GPUs and network."""

import json
import os
import resource
import socket
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch

from megatron_ext import DirgeoError
from megatron_ext.training.checks import machine
from megatron_ext.training.cluster import cuda_connections, network, triton_cache
from megatron_ext.training.cluster.gpu_choice import choose_gpu
from megatron_ext.training.rules import delta_kernels
from scripts import bundle
from tests.support.ranks import Job

CONNECTIONS = cuda_connections.VARIABLE
TP = "--tensor-model-parallel-size"


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        for name in (CONNECTIONS, "TRITON_CACHE_DIR", "TRITON_HOME"):
            os.environ.pop(name, None)
        yield


def finding(name):
    (found,) = (found for found in machine.examine_machine() if found.name == name)
    return found


@pytest.mark.parametrize(
    ("flags", "nvidia_smi", "before", "after"),
    [
        (f"--bf16 {TP} 2", "echo 9.0; echo 9.0", None, "1"),
        ("--context-parallel-size=4", "echo 8.0", None, "1"),
        (f"{TP} 2", "echo 10.0", None, None),
        (f"{TP} 2", "echo 9.0", "32", "32"),
        (f"{TP} 2 {TP} 1 --pipeline-model-parallel-size 2", "echo 9.0", None, None),
        (f"{TP} 2 --use-megatron-fsdp", "echo 9.0", None, None),
        (f"{TP} 2 --overlap-moe-expert-parallel-comm", "echo 9.0", None, None),
        (f"{TP} 2", "echo No devices were found", None, None),
        (f"{TP} 2", "exit 9", None, None),
        (f"{TP} 2", None, None, None),
        (f"--help {TP}", None, None, None),
    ],
)
def test_one_cuda_connection_only_where_megatron_needs_it(flags, nvidia_smi, before, after, tmp_path):
    if nvidia_smi:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    os.environ.update({"PATH": str(tmp_path)} | ({CONNECTIONS: before} if before else {}))
    with mock.patch.object(torch.cuda, "is_initialized", return_value=True):
        assert not cuda_connections.limit_connections(flags.split())
    with mock.patch.object(torch.cuda, "is_initialized", return_value=False):
        notes = cuda_connections.limit_connections(flags.split())
    assert os.environ.get(CONNECTIONS) == after and bool(notes) == (before != after)


def test_the_interface_toward_a_host(monkeypatch, tmp_path):
    routes = "Iface Destination Gateway\ndocker0 000011AC 00000000\neth0 00000000 0100000A\neth1 00000000 0\n"
    (tmp_path / "routes").write_text(routes)
    monkeypatch.setattr(network, "ROUTES", tmp_path / "routes")
    assert network.interface_toward("127.0.1.1") == "eth0"  # a host's own name on Ubuntu

    own = {"docker0": "172.17.0.1", "eth0": "10.0.0.5", "ib0": "10.1.0.5"}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {k: [SimpleNamespace(address=own[k])] for k in own})
    monkeypatch.setattr(network, "_own_address_toward", mock.Mock(side_effect=["10.1.0.5", socket.gaierror]))
    assert network.interface_toward("first") == "ib0"
    assert network.interface_toward("not known yet") is None


def test_infiniband_needs_its_devices_and_locked_memory(monkeypatch, tmp_path):
    def faults(memlock=resource.RLIM_INFINITY, capabilities="0", users="0 0 4294967295"):
        (tmp_path / "status").write_text(f"CapPrm:\tffffff\nCapEff:\t{capabilities}\nCapBnd:\tffffff\n")
        (tmp_path / "uid_map").write_text(users)
        with mock.patch.object(resource, "getrlimit", return_value=(0, memlock)):
            return [found.name for found in machine.infiniband() if found.remedy]

    monkeypatch.setattr(machine, "ADAPTERS", tmp_path / "adapters")
    monkeypatch.setattr(machine, "DEVICES", tmp_path)
    monkeypatch.setattr(machine, "PROCESS", tmp_path)
    assert faults(65536) == []
    (tmp_path / "adapters/mlx5_0").mkdir(parents=True)
    assert faults() == ["InfiniBand"]
    (tmp_path / "uverbs0").touch()
    assert faults() == faults(65536, capabilities="4000") == []
    assert faults(65536) == faults(65536, capabilities="4000", users="0 1000 1") == ["locked memory"]


@pytest.mark.parametrize(
    ("name", "variable"), [("Triton's cache", "TRITON_CACHE_DIR"), ("Hugging Face's cache", "HF_HOME")]
)
def test_a_cache_must_be_writable(name, variable, tmp_path):
    os.environ[variable] = str(tmp_path / "not/made/yet")
    assert finding(name) == machine.Finding(name, os.environ[variable])
    (tmp_path / "not").touch()  # a file: root may write to any folder
    assert variable in finding(name).remedy


def test_tritons_cache_must_not_be_shared(monkeypatch, tmp_path):
    kinds = {"/": "ext4", tmp_path: "nfs4", tmp_path / "local": "xfs"}
    mounts = [SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in kinds.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    os.environ["TRITON_HOME"] = str(tmp_path)
    assert "on nfs4" in finding("Triton's cache").found
    os.environ["TRITON_HOME"] = str(tmp_path / "local")
    assert finding("Triton's cache").remedy is None


def test_triton_gets_a_private_cache_on_the_node(monkeypatch, tmp_path):
    def cache(**variables):
        with mock.patch.dict(os.environ, TMPDIR=str(tmp_path), **variables):
            triton_cache.use_local_triton_cache()
            return os.environ.get("TRITON_CACHE_DIR")

    monkeypatch.setattr(triton_cache, "TEMPORARY_FOLDERS", [tmp_path / "absent", tmp_path / "spare"])
    assert cache(TRITON_CACHE_DIR="/chosen") == "/chosen" and cache(TRITON_HOME="/chosen") is None
    chosen = cache()
    (folder,) = tmp_path.iterdir()
    assert chosen == cache() == str(folder) and folder.stat().st_mode & 0o777 == 0o700
    with mock.patch.object(socket, "gethostname", lambda: "another-node"):
        assert cache() != chosen
    with mock.patch.object(os, "statvfs", lambda path: SimpleNamespace(f_flag=os.ST_NOEXEC)):
        assert cache() is None
    folder.chmod(0o777)
    assert cache() is None
    folder.chmod(0o700)
    folder.symlink_to(folder.rename(tmp_path / "spare"))
    assert cache() == str(tmp_path / "spare" / folder.name)


@pytest.mark.parametrize(
    ("gpus", "local_rank", "variables", "expected"),
    [
        (8, 5, {}, 5),
        (1, 5, {}, 0),  # --ntasks-per-gpu 1, or --gpus-per-task 1
        (1, 0, {"LOCAL_WORLD_SIZE": "1"}, 0),
        (2, 3, {}, "--ntasks-per-node and --gpus-per-node"),
        (1, 0, {"LOCAL_WORLD_SIZE": "2"}, "--nproc-per-node 1"),
        (4, 1, {"LOCAL_SIZE": "8"}, "--num_gpus 4"),
    ],
)
def test_each_rank_gets_a_gpu_that_it_can_see(gpus, local_rank, variables, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    os.environ.update(variables)
    args = SimpleNamespace(local_rank=local_rank, external_gpu_device_mapping=False)
    if isinstance(expected, int):
        choose_gpu(args)
        assert args.local_rank == expected
    else:
        with pytest.raises(DirgeoError, match=expected):
            choose_gpu(args)
        choose_gpu(SimpleNamespace(local_rank=local_rank, external_gpu_device_mapping=True))


@pytest.mark.parametrize(
    ("release", "imports", "gpu", "triton", "fault", "extras"),
    [
        (None, False, 9, "3.8.0", "is not installed", "cuda"),
        ("0.6.2", False, 9, "3.6.0", "flash-linear-attention 0.6.2", "cuda,tilelang"),
        ("0.6.0", True, 9, "3.7.0+git1", "tilelang avoids that", "cuda,tilelang"),
        ("0.6.0", True, 9, "3.7.1", None, "cuda"),
        ("0.6.0", True, 10, "3.6.0", None, "cuda"),
    ],
)
def test_the_advice_on_the_delta_rules_kernels(release, imports, gpu, triton, fault, extras, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (gpu, 0))
    monkeypatch.setattr(delta_kernels, "version_of", lambda package: triton)
    monkeypatch.setattr(delta_kernels, "_installed_release", lambda: release)
    found = delta_kernels.why_no_delta_kernels(imports)
    assert found is None if fault is None else fault in found
    assert f"'flash-linear-attention[{extras}]=={bundle.FLA_RELEASE}'" in delta_kernels.how_to_install()


@pytest.mark.parametrize(("files", "memory", "is_wrong"), [(1024, 2**26, True), (524288, 2**36, False)])
def test_low_limits(files, memory, is_wrong, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (1024, files))
    monkeypatch.setattr(machine.shutil, "disk_usage", lambda path: SimpleNamespace(total=memory))
    assert bool(finding("open files").remedy) == bool(finding("/dev/shm").remedy) == is_wrong


def test_gloos_interface_must_exist():
    assert finding("GLOO_SOCKET_IFNAME") == machine.Finding("GLOO_SOCKET_IFNAME", "lo")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo,absent0"
    assert "pick from" in finding("GLOO_SOCKET_IFNAME").remedy


@pytest.mark.parametrize(
    ("version", "has_script", "is_wrong"),
    [("2.19.1+abc", False, True), ("2.19.1", True, False), ("2.21.0", False, False), (None, False, False)],
)
def test_old_transformer_engine_needs_an_old_torch(version, has_script, is_wrong, monkeypatch):
    monkeypatch.setattr(machine, "version_of", lambda package: version)
    monkeypatch.setitem(vars(torch.jit), "script", None)
    if not has_script:
        monkeypatch.delitem(vars(torch.jit), "script")
    assert bool(finding("Transformer Engine").remedy) == is_wrong


@pytest.mark.parametrize(("major", "reason"), [(9, None), (10, "DIRGEO_KERNELS is torch")])
def test_what_is_said_on_a_gpu(major, reason, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major, 0))
    monkeypatch.setattr(torch, "empty", mock.Mock())
    monkeypatch.setattr(machine.dispatch, "why_not_triton", lambda tensor: reason)
    os.environ[CONNECTIONS] = "8"
    assert finding("Triton kernels").found == (f"not in use: {reason}" if reason else "in use")
    assert bool(finding(CONNECTIONS).remedy) == (major == 9)


def test_doctor_shows_a_remedy_and_still_passes():
    def doctor():
        import contextlib
        import io

        from megatron_ext.cli.main import main
        from megatron_ext.training.checks import doctor

        doctor._problems = list  # the backends have tests of their own
        resource.setrlimit(resource.RLIMIT_NOFILE, (1000, 1000))
        with contextlib.redirect_stdout(io.StringIO()) as table:
            assert main(["doctor"]) == 0
        with contextlib.redirect_stdout(io.StringIO()) as text:
            assert main(["doctor", "--json"]) == 0
        return table.getvalue(), json.loads(text.getvalue())

    table, report = Job(doctor).wait().checked().values[0]
    assert {"versions", "gpus", "checks", "machine"} <= set(report)
    (row,) = (row for row in report["machine"] if row["name"] == "open files")
    assert row["found"] == "up to 1,000" and "--ulimit nofile" in row["remedy"] and row["remedy"] in table
    assert "not in use: there is no GPU" in table
