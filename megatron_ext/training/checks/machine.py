"""Check what a long run needs of a machine: its limits, its network, its folders and its libraries."""

import os
import resource
import shutil
import socket
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from packaging.version import Version

from ...errors import DirgeoError
from ...geometry import dispatch
from ...precision import TF32_VARIABLE, uses_tf32
from ...versions import version_of
from ..cluster import cuda_connections
from ..cluster.process_limits import MORE_OPEN_FILES
from ..cluster.triton_cache import use_local_triton_cache

ADAPTERS, DEVICES = Path("/sys/class/infiniband"), Path("/dev/infiniband")
PROCESS, SHARED_MEMORY = Path("/proc/self"), Path("/dev/shm")
CAP_IPC_LOCK = 14
FEW_OPEN_FILES = 4096
"""The FineWeb recipe's shards take about 1,300, and NCCL takes more with every peer."""
NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "wekafs", "panfs")


@dataclass(frozen=True)
class Finding:
    name: str
    found: str
    remedy: str | None = None
    """None where nothing is wrong."""


def examine_machine() -> list[Finding]:
    return [
        _triton_kernels(),
        _transformer_engine(),
        _tf32(),
        _open_files(),
        *infiniband(),
        _gloo_interface(),
        _cuda_connections(),
        _shared_memory(),
        _triton_cache(),
        _hugging_face_cache(),
    ]


def infiniband() -> list[Finding]:
    """Check the InfiniBand devices and the limit on locked memory.

    Without the devices, NCCL silently falls back to TCP. Without locked memory, it fails.
    """
    adapters = sorted(path.name for path in ADAPTERS.glob("*"))
    if not adapters:
        return [Finding("InfiniBand", "no adapter")]
    devices = Finding("InfiniBand", ", ".join(adapters))
    if not any(os.access(path, os.R_OK | os.W_OK) for path in DEVICES.glob("uverbs*")):
        devices = Finding(
            "InfiniBand",
            f"{devices.found}, but no usable device in {DEVICES}",
            "NCCL will use TCP between nodes. With docker run, pass `--device /dev/infiniband`. In "
            "Kubernetes, request the cluster's RDMA resource. With enroot, set MELLANOX_VISIBLE_DEVICES=all.",
        )
    return [devices, _locked_memory()]


def require_importable_transformer_engine() -> None:
    """Refuse a Transformer Engine that cannot be imported.

    Megatron imports it whenever there is a GPU, and would end in a traceback from inside that library.
    """
    if torch.cuda.is_available() and (finding := _transformer_engine()).remedy:
        raise DirgeoError(f"Transformer Engine {finding.found}. {finding.remedy}")


def _transformer_engine() -> Finding:
    name, version = "Transformer Engine", version_of("transformer-engine")
    if version and Version(version).release < (2, 20) and not hasattr(torch.jit, "script"):
        return Finding(
            name,
            f"{version} does not import on torch {torch.__version__}, which has no torch.jit.script",
            "Install Transformer Engine 2.21, or keep the torch that came in NVIDIA's image.",
        )
    return Finding(name, version or "not installed")


def _triton_kernels() -> Finding:
    name = "Triton kernels"
    if not torch.cuda.is_available():
        return Finding(name, "not in use: there is no GPU")
    if reason := dispatch.why_not_triton(torch.empty(1, 128, dtype=torch.bfloat16, device="cuda")):
        remedy = (
            "The edit runs in plain torch, which is correct but slower. Fix the problem above to use the "
            "Triton kernels."
        )
        return Finding(name, f"not in use: {reason}", remedy)
    return Finding(name, "in use")


def _tf32() -> Finding:
    if not uses_tf32():
        return Finding("TF32", "off")
    return Finding(
        "TF32",
        f"on, as under {TF32_VARIABLE}=1. dirgeo turns TF32 off for scoring, analysis and fp32 training. If "
        "your own script loads an export in fp32, set that variable to 0",
    )


def _open_files() -> Finding:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    return Finding("open files", f"up to {hard:,}", MORE_OPEN_FILES if hard <= FEW_OPEN_FILES else None)


def _locked_memory() -> Finding:
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if hard == resource.RLIM_INFINITY or _may_lock_any_amount():
        return Finding("locked memory", "unlimited")
    return Finding(
        "locked memory",
        f"up to {hard // 1024:,} KiB",
        "InfiniBand needs unlimited locked memory. With docker run, pass `--ulimit memlock=-1`. In "
        "Kubernetes, add IPC_LOCK. For ssh, set `memlock` in /etc/security/limits.conf. For Slurm, set "
        "LimitMEMLOCK=infinity in slurmd's service.",
    )


def _may_lock_any_amount() -> bool:
    """Return whether the process has a working CAP_IPC_LOCK.

    Root in a user namespace, as under enroot, shows the capability too, but the kernel ignores it there.
    """
    capabilities = int((PROCESS / "status").read_text().partition("CapEff:")[2].split()[0], 16)
    outside_a_namespace = (PROCESS / "uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]
    return outside_a_namespace and bool(capabilities >> CAP_IPC_LOCK & 1)


def _gloo_interface() -> Finding:
    name, interfaces = "GLOO_SOCKET_IFNAME", psutil.net_if_addrs()
    if not (chosen := os.environ.get(name)):
        return Finding(name, "not set: training picks the interface that leads to MASTER_ADDR")
    if set(chosen.split(",")) <= set(interfaces):
        return Finding(name, chosen)
    return Finding(
        name,
        f"{chosen}, which is not an interface of this machine",
        f"Unset it, or pick from {', '.join(interfaces)}.",
    )


def _cuda_connections() -> Finding:
    name = cuda_connections.VARIABLE
    if (chosen := os.environ.get(name)) is None:
        return Finding(name, "not set: training sets it where it is needed")
    needs_one = (
        torch.cuda.is_available() and torch.cuda.get_device_capability()[0] < cuda_connections.BLACKWELL
    )
    remedy = (
        "On this GPU, tensor and context parallelism need it to be 1. Unset it, and dirgeo will set it "
        "when needed."
    )
    return Finding(name, chosen, remedy if needs_one and chosen != "1" else None)


def _shared_memory() -> Finding:
    size = shutil.disk_usage(SHARED_MEMORY).total if SHARED_MEMORY.exists() else 0
    remedy = (
        "NCCL and the data loader need more shared memory. With docker run, pass `--ipc=host`. In "
        "Kubernetes, mount an in-memory volume at /dev/shm."
    )
    return Finding(str(SHARED_MEMORY), f"{size // 2**20:,} MiB", remedy if size < 2**30 else None)


def _triton_cache() -> Finding:
    use_local_triton_cache()  # as a launch would
    home = Path(os.environ.get("TRITON_HOME") or "~")
    folder = Path(os.environ.get("TRITON_CACHE_DIR") or home / ".triton/cache").expanduser()
    name = "Triton's cache"
    remedy = "Set TRITON_CACHE_DIR to a writable folder on the node's own disk."
    if not _is_writable(folder):
        return Finding(name, f"{folder}, which is not writable", remedy)
    is_for_this_node = socket.gethostname() in folder.name
    if not is_for_this_node and (kind := _file_system(folder)).startswith(NETWORK_FILE_SYSTEMS):
        return Finding(name, f"{folder}, on {kind}, where several nodes would write it at once", remedy)
    return Finding(name, str(folder))


def _hugging_face_cache() -> Finding:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folder = Path(os.environ.get("HF_HOME") or cache / "huggingface").expanduser()
    name = "Hugging Face's cache"
    if _is_writable(folder):
        return Finding(name, str(folder))
    return Finding(name, f"{folder}, which is not writable", "Set HF_HOME to a folder on the shared disk.")


def _is_writable(folder: Path) -> bool:
    """Whether the folder can be written to, or made."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.access(path, os.F_OK))
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def _file_system(folder: Path) -> str:
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    folder = folder.resolve()
    return next((mounts[path] for path in (folder, *folder.parents) if path in mounts), "")
