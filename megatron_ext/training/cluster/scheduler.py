"""Read what a launcher or a scheduler says about the job. Importing this loads no heavy library."""

import os
import re
from typing import NamedTuple

from ...errors import DirgeoError

LOOPBACK = ("127.0.0.1", "localhost")
TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
# The same under Open MPI, MPICH and srun.
SCHEDULER_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)


class StartedTask(NamedTuple):
    """One of the processes that a launcher or a scheduler has started."""

    rank: int
    world_size: int
    local_rank: int


def own_task() -> StartedTask | None:
    """Return this process's place in the job, or None if the process was started by hand."""
    for names in (TORCHRUN_VARIABLES, *SCHEDULER_VARIABLES):
        if all(name in os.environ for name in names):
            return StartedTask(*(int(os.environ[name]) for name in names))
    return None


def meeting_point() -> tuple[str, int]:
    """Return the address and the port of rank 0. srun sets neither, so they are derived from the job step."""
    address, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if nodes := os.environ.get("SLURM_STEP_NODELIST"):
        is_one_node = os.environ.get("SLURM_STEP_NUM_NODES") == "1"
        address = address or (LOOPBACK[0] if is_one_node else first_node(nodes))
        job, step = int(os.environ["SLURM_JOB_ID"]), int(os.environ["SLURM_STEP_ID"])
        port = port or str(10000 + (101 * job + step) % 20000)  # below the ports that the kernel hands out
    if not (address and port and port.isdecimal()):
        raise DirgeoError(
            "The ranks of this job cannot find each other. Set MASTER_ADDR to the node of rank 0 and "
            "MASTER_PORT to a free port, or start the job with srun or torchrun."
        )
    return address, int(port)


def first_node(nodes: str) -> str:
    """The first name in a list such as `rack[1-2]n[03-07,09],login`. A container has no `scontrol`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]
