"""Connect the ranks of a job, whichever launcher started them."""

import os
import signal
import socket
from argparse import Namespace
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist
from megatron.training import inprocess_restart

from ...errors import DirgeoError, explaining
from .network import interface_toward
from .orphans import stop_with_the_launcher

LOOPBACK = ("127.0.0.1", "localhost")

# The names for RANK, WORLD_SIZE and LOCAL_RANK under srun, Open MPI and MPICH.
SCHEDULER_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)


def adopt_scheduler_ranks() -> None:
    """Megatron reads torchrun's variables alone. Without them every task would train by itself."""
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
    """The function to train with, and its store. With None, torch makes one from the environment."""
    stop_with_the_launcher(args.exit_signal if args.exit_signal_handler else signal.SIGTERM)
    choose_gloo_interface(args.world_size)
    if args.inprocess_restart:
        return inprocess_restart.maybe_wrap_for_inprocess_restart(pretrain)
    address, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if args.world_size == 1:
        return pretrain, dist.HashStore()
    if not (address and port):
        raise DirgeoError(
            f"This is rank {args.rank} of {args.world_size}, but MASTER_ADDR or MASTER_PORT is not set. "
            "Set both, or start the job with deepspeed or torchrun."
        )
    if address not in LOOPBACK or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return pretrain, None
    return pretrain, _loopback_store(int(port), args)


def choose_gloo_interface(world_size: int) -> None:
    """Set GLOO_SOCKET_IFNAME, unless the user has. Megatron uses Gloo beside NCCL.

    Left alone, Gloo listens on the address of the host's name, which the other nodes often cannot reach.
    """
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return
    address = os.environ.get("MASTER_ADDR")
    ranks_here = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE")  # torchrun, deepspeed
    if world_size == 1 or address in LOOPBACK or ranks_here == str(world_size):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    elif address and (interface := interface_toward(address)):
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def _loopback_store(port: int, args: Namespace) -> dist.Store:
    """torch's own store would listen on every interface, for a job that never leaves the machine."""
    with explaining(f"Port {port}", "Give the launcher another --master_port.", (OSError,)):
        listener = socket.create_server((LOOPBACK[0], port)).detach() if args.rank == 0 else None
    timeout = timedelta(minutes=args.distributed_timeout_minutes)
    return dist.TCPStore(
        LOOPBACK[0], port, args.world_size, args.rank == 0, timeout, master_listen_fd=listener
    )
