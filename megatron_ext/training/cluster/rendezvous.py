"""Connect the ranks of a job, whichever launcher started them. A single-node job listens only on loopback."""

import os
import signal
import socket
from argparse import Namespace
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist
from megatron.training import inprocess_restart

from ... import log
from ...errors import DirgeoError, explaining
from .network import interface_toward, is_loopback, network_identity
from .orphans import stop_with_the_launcher
from .scheduler import LOOPBACK, SCHEDULER_VARIABLES, meeting_point

# The count of this node's ranks under torchrun, deepspeed, Open MPI and MPICH.
_RANKS_HERE = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_TORCHRUN_LISTENS = (
    "torchrun's own process listens on every interface, which a job on one node does not need. To close "
    "that port, start the job with `deepspeed`, or with `TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun "
    "--rdzv-backend c10d --rdzv-conf store_type=file` and no --standalone."
)


def adopt_scheduler_ranks() -> None:
    """Set RANK, WORLD_SIZE and LOCAL_RANK from the scheduler's variables.

    Megatron reads only these variables of torchrun. Without them, every task would train by itself.
    """
    if "RANK" in os.environ:
        return
    for names in SCHEDULER_VARIABLES:
        if all(name in os.environ for name in names):
            values = [os.environ[name] for name in names]
            os.environ.update(zip(("RANK", "WORLD_SIZE", "LOCAL_RANK"), values, strict=True))
            return
    if os.environ.setdefault("WORLD_SIZE", "1") != "1":
        raise DirgeoError("WORLD_SIZE is set but RANK is not. Start the job with deepspeed or torchrun.")
    os.environ["RANK"] = "0"


def connect(pretrain: Callable[..., None], args: Namespace) -> tuple[Callable[..., None], dist.Store | None]:
    """Return the training function and its store. If the store is None, torch uses the environment."""
    stop_with_the_launcher(args.exit_signal if args.exit_signal_handler else signal.SIGTERM)
    is_one_node = known_to_be_one_node(args.world_size)
    if args.inprocess_restart:
        choose_interfaces(bool(is_one_node))
        if not is_one_node:
            return inprocess_restart.maybe_wrap_for_inprocess_restart(pretrain)
        store = _loopback_store(meeting_point()[1] + 1, args)  # the port that Megatron would take
        return inprocess_restart.inprocess_restart(pretrain, args), store
    job_store, is_one_node = _open_store(args, is_one_node)
    choose_interfaces(is_one_node)
    return pretrain, job_store


def known_to_be_one_node(world_size: int) -> bool | None:
    """Tell whether all ranks run on this node, or return None if the launcher does not say."""
    if world_size == 1 or is_loopback(os.environ.get("MASTER_ADDR", "")):
        return True
    if ranks_here := next(filter(None, map(os.environ.get, _RANKS_HERE)), None):
        return ranks_here == str(world_size)
    if os.environ.get("SLURM_STEP_NUM_TASKS") == str(world_size) and "SLURM_STEP_NUM_NODES" in os.environ:
        return os.environ["SLURM_STEP_NUM_NODES"] == "1"
    return None


def choose_interfaces(is_one_node: bool) -> None:
    """Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME, unless the user has. Megatron uses Gloo beside NCCL.

    By default, NCCL avoids loopback. Gloo listens on the address of the host's name, which the other nodes
    often cannot reach.
    """
    if is_one_node:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    elif (address := os.environ.get("MASTER_ADDR")) and (interface := interface_toward(address)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _open_store(args: Namespace, is_one_node: bool | None) -> tuple[dist.Store | None, bool]:
    """Return the store, and whether the job turned out to be on one node."""
    has_torchruns_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if has_torchruns_store and is_one_node:
        log.info(_TORCHRUN_LISTENS)
    if args.world_size == 1:
        return dist.HashStore(), True
    if is_one_node:
        os.environ.setdefault("MASTER_ADDR", LOOPBACK[0])
    address, port = meeting_point()
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
    if has_torchruns_store or is_one_node is False:
        return None, bool(is_one_node)
    if is_one_node:
        return _loopback_store(port, args), True
    # Ranks that were started by hand must connect to learn whether they share a node. If they do, this
    # store, which listens on every interface, is closed again.
    with explaining(f"The ranks could not meet at {address}:{port}", kinds=(dist.DistError,)):
        store = dist.TCPStore(address, port, args.world_size, args.rank == 0, _timeout(args))
    if _count_nodes(store, args) > 1:
        return store, False
    return _moved_to_loopback(store, args), True


def _count_nodes(store: dist.Store, args: Namespace) -> int:
    if store.add(f"dirgeo/ranks on/{network_identity()}", 1) == 1:
        store.add("dirgeo/nodes", 1)
    if store.add("dirgeo/ranks", 1) == args.world_size:
        store.set("dirgeo/all have arrived", "")
    store.wait(["dirgeo/all have arrived"])
    return store.add("dirgeo/nodes", 0)


def _moved_to_loopback(store: dist.Store, args: Namespace) -> dist.Store:
    if args.rank > 0:
        return _connected(int(store.get("dirgeo/loopback port")), None, args)
    listener = socket.create_server((LOOPBACK[0], 0), backlog=args.world_size)
    store.set("dirgeo/loopback port", str(port := listener.getsockname()[1]))
    return _connected(port, listener, args)  # waits for all ranks, so no rank still needs the old store


def _loopback_store(port: int, args: Namespace) -> dist.Store:
    """Open a store on loopback only. torch's own store listens on every interface, whatever its address."""
    with explaining(f"Port {port}", "Pass another --master_port to the launcher.", (OSError,)):
        listener = socket.create_server((LOOPBACK[0], port)) if args.rank == 0 else None
    return _connected(port, listener, args)


def _connected(port: int, listener: socket.socket | None, args: Namespace) -> dist.Store:
    descriptor = listener.detach() if listener else None
    return dist.TCPStore(
        LOOPBACK[0], port, args.world_size, args.rank == 0, _timeout(args), master_listen_fd=descriptor
    )


def _timeout(args: Namespace) -> timedelta:
    return timedelta(minutes=args.distributed_timeout_minutes)
