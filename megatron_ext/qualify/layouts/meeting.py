"""Bring the job's processes together, and decide which GPU and which network each rank uses.

Under `--ranks`, one process starts all the ranks of every launch. Under srun or torchrun, each task starts
one. These processes hold no NCCL communicator, so they outlive a launch that hangs.
"""

import json
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ...errors import DirgeoError, explaining
from ...training.cluster.scheduler import LOOPBACK, meeting_point
from ..stages import Context, Job

POLL_SECONDS = 0.05
LAUNCHER_VARIABLES = ("TORCHELASTIC_USE_AGENT_STORE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE")
"""These describe the launcher's own ranks, and would mislead the ranks that we start."""


class RankSeat(NamedTuple):
    """Where a rank runs."""

    rank: int
    host: str
    gpu_index: int
    gpu_id: str | None


class Mailbox:
    """Collects one message from each of the first `ranks` ranks."""

    def __init__(self, store: dist.Store, name: str, ranks: int) -> None:
        self.store: Any = dist.PrefixStore(name, store)  # torch's annotations lack `append`
        self.ranks = ranks

    def post(self, rank: int, message: object) -> None:
        self.store.append("messages", json.dumps([rank, message]) + "\n")
        self.store.add("count", 1)

    def is_full(self) -> bool:
        return self.store.add("count", 0) >= self.ranks

    def read(self) -> dict[int, Any]:
        lines = self.store.get("messages").splitlines() if self.store.check(["messages"]) else []
        return dict(sorted(map(json.loads, lines), key=lambda message: message[0]))

    def silent_ranks(self) -> str:
        return name_ranks(sorted(set(range(self.ranks)) - self.read().keys()))


@dataclass(frozen=True)
class Meeting:
    store: dist.Store
    address: str
    seats: list[RankSeat]
    own_ranks: range
    folder: Path
    """Every node can read and write it."""

    @property
    def leads(self) -> bool:
        return 0 in self.own_ranks

    @property
    def nodes(self) -> int:
        return len({seat.host for seat in self.seats})

    @property
    def gpus(self) -> int:
        return len({seat.gpu_id for seat in self.seats} - {None})

    @property
    def shares_gpus(self) -> bool:
        return 0 < self.gpus < len(self.seats)

    def __str__(self) -> str:
        job = f"{len(self.seats)} ranks on {_counted(self.nodes, 'node')}"
        if self.shares_gpus:
            return (
                f"{job} share {_counted(self.gpus, 'GPU')}, and NCCL runs over sockets. "
                "This checks results, and not the links between GPUs"
            )
        return f"{job}, each with its own GPU, over NCCL" if self.gpus else f"{job}, on CPUs over gloo"

    def environment(self, rank: int, ranks: int, port: int) -> dict[str, str]:
        """Return the environment for one rank of a launch on the first `ranks` ranks."""
        variables = {"RANK": rank, "WORLD_SIZE": ranks, "LOCAL_RANK": self.seats[rank].gpu_index}
        chosen = {name: str(value) for name, value in variables.items()}
        chosen |= {"MASTER_ADDR": self.address, "MASTER_PORT": str(port)}
        if self.shares_gpus:
            # NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
            chosen["NCCL_HOSTID"] = f"dirgeo-rank-{rank}"
            chosen |= {f"NCCL_{link}_DISABLE": "1" for link in ("IB", "P2P", "SHM")} | {
                "NCCL_NVLS_ENABLE": "0"
            }
        if self.nodes == 1:
            chosen |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
        return {name: value for name, value in os.environ.items() if name not in LAUNCHER_VARIABLES} | chosen


def meet(context: Context, job: Job) -> Meeting:
    """Wait for all ranks. Raise `DirgeoError` if a rank does not arrive, or cannot use rank 0's folder."""
    store: dist.Store
    if job.rank is None:
        address, store, own_ranks = LOOPBACK[0], dist.HashStore(), range(job.ranks)
        local_ranks = own_ranks
    else:
        address, store = _connect(job)
        own_ranks, local_ranks = range(job.rank, job.rank + 1), range(job.local_rank, job.local_rank + 1)
    if 0 in own_ranks:
        store.set("folder", str(context.scratch.resolve()))
    with explaining("Rank 0 did not respond", "See its output.", (dist.DistError,)):
        folder = Path(store.get("folder").decode())

    arrivals = Mailbox(store, "arrivals", job.ranks)
    for rank, local_rank in zip(own_ranks, local_ranks, strict=True):
        arrivals.post(rank, [_seat(rank, local_rank, context.on_gpu), os.access(folder, os.W_OK)])
    if not wait_until(arrivals.is_full, job.hang_seconds):
        raise DirgeoError(
            f"After {job.hang_seconds:.0f} s, {arrivals.silent_ranks()} had not reached rank 0 at {address}. "
            "Check that every node can reach that address, or set MASTER_ADDR to another."
        )
    arrived = arrivals.read()
    if strangers := [rank for rank, (_, can_write) in arrived.items() if not can_write]:
        raise DirgeoError(
            f"The checkpoints go into {folder.parent}, but {name_ranks(strangers)} cannot write there. Pass "
            "--output with a folder that all nodes share."
        )
    seats = [RankSeat(*seat) for seat, _ in arrived.values()]
    if 0 < len(without_gpu := [seat.rank for seat in seats if seat.gpu_id is None]) < len(seats):
        raise DirgeoError(f"No GPU is visible to {name_ranks(without_gpu)}. Run `dirgeo doctor` there.")
    return Meeting(store, address, seats, own_ranks, folder)


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return met


def name_ranks(ranks: list[int], most: int = 8) -> str:
    more = f" and {len(ranks) - most} more" if len(ranks) > most else ""
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {', '.join(map(str, ranks[:most]))}{more}"


def _counted(count: int, noun: str) -> str:
    return f"one {noun}" if count == 1 else f"{count} {noun}s"


def _connect(job: Job) -> tuple[str, dist.Store]:
    address, port = meeting_point()
    is_host = job.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"  # or torchrun is
    remedy = (
        "Set MASTER_ADDR to an address of rank 0 that every node can reach, and MASTER_PORT to a free port."
    )
    with explaining(f"The ranks cannot meet at {address}:{port}", remedy, (OSError, dist.DistError)):
        # torch would listen on every interface, even for a job that never leaves the machine.
        on_loopback = is_host and address in LOOPBACK
        store = dist.TCPStore(
            address,
            port,
            is_master=is_host,
            timeout=timedelta(seconds=job.hang_seconds),
            wait_for_workers=False,
            master_listen_fd=socket.create_server((LOOPBACK[0], port)).detach() if on_loopback else None,
        )
    # torchrun keeps its store when it restarts the ranks.
    return address, dist.PrefixStore(f"dirgeo-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _seat(rank: int, local_rank: int, on_gpu: bool) -> RankSeat:
    if not on_gpu:
        return RankSeat(rank, socket.gethostname(), local_rank, None)
    index = local_rank % torch.cuda.device_count()
    return RankSeat(rank, socket.gethostname(), index, str(torch.cuda.get_device_properties(index).uuid))
