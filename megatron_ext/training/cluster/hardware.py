"""Find out what a job runs on, and warn of GPUs that it holds and does not use."""

import socket
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import psutil
import torch

from ... import log


class Seat(NamedTuple):
    """Where one rank runs."""

    host: str
    device: str
    visible_gpus: int


def survey_hardware(args: Namespace) -> dict[str, Any]:
    """Describe the whole job. Every rank must call it."""
    gpus = torch.cuda.device_count()
    device = (
        torch.cuda.get_device_name() if torch.cuda.is_available() else f"CPU of {psutil.cpu_count()} cores"
    )
    found: list[Any] = [(socket.gethostname(), device, gpus)] * args.world_size
    if args.world_size > 1 and not args.fake_process_group:
        torch.distributed.all_gather_object(found, found[0])
    seats = [Seat(*each) for each in found]
    if warning := idle_gpus(seats):
        log.warn(warning)
    devices = " and ".join(sorted({seat.device for seat in seats}))
    return {"device": devices, "ranks": len(seats), "nodes": len({seat.host for seat in seats})}


def idle_gpus(seats: Sequence[Seat]) -> str | None:
    """Say which nodes show more GPUs than they have ranks."""
    ranks = Counter(seat.host for seat in seats)
    idle = {seat.host: seat.visible_gpus for seat in seats if seat.visible_gpus > ranks[seat.host]}
    if not idle:
        return None
    host, gpus = next(iter(idle.items()))
    others = f". In all, {len(idle)} nodes have idle GPUs" if len(idle) > 1 else ""
    return (
        f"{host} shows {gpus} GPUs and runs {ranks[host]} of this job's ranks{others}. A rank uses one GPU. "
        f"Start one rank per GPU, with --ntasks-per-node {gpus} under Slurm or --nproc-per-node {gpus} "
        "under torchrun. Or hide the idle GPUs with CUDA_VISIBLE_DEVICES."
    )
