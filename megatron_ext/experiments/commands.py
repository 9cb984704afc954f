"""Write the command that trains a run, for this machine or as a Slurm job."""

import argparse
import re
import shlex
import sys
from collections.abc import Sequence

import torch

from ..errors import explaining
from .flags import Flags
from .folder import LOG
from .planning import PlannedRun

_MODULE = "megatron_ext.training"
# Each of srun's tasks is a rank, and finds the others through these.
# Slurm 22.05 hides --cpus-per-task from srun.
_ENVIRONMENT = (
    'export MASTER_ADDR="${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}" '
    'MASTER_PORT="$((20000 + SLURM_JOB_ID % 10000))" '
    '${SLURM_CPUS_PER_TASK:+SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"}'
)
_DATA_WORKERS = 2  # Megatron's default
_CPUS_OF_A_RANK = 2  # for Python's loop and for NCCL's threads


def default_launcher() -> list[str]:
    """Use all of this machine's GPUs, or one process on its CPU."""
    if default_ranks() == 1:
        return [sys.executable]
    # With its store in a file, torchrun opens no port. Its usual store listens on every interface.
    torchrun = "-m torch.distributed.run --rdzv-backend c10d --rdzv-conf store_type=file --nproc-per-node gpu"
    return ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", sys.executable, *torchrun.split()]


def default_ranks() -> int:
    return max(torch.cuda.device_count(), 1)


def training_command(launcher: Sequence[str], flags: Sequence[str]) -> list[str]:
    is_deepspeed = any(word.rpartition("/")[2].startswith("deepspeed") for word in launcher)
    return [*launcher, "--module" if is_deepspeed else "-m", _MODULE, *flags]


class Slurm:
    """Completes the user's options for `sbatch`. By default a node gets one task, with one CPU."""

    def __init__(self, options: Sequence[str], launcher: Sequence[str] = ()) -> None:
        self.options, self.launcher = options, launcher
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        for names in (
            *("-N --nodes", "-n --ntasks", "--ntasks-per-node", "--ntasks-per-gpu", "-G --gpus", "--gres"),
            *("--gpus-per-node", "--gpus-per-task", "-c --cpus-per-task", "--cpus-per-gpu"),
        ):
            parser.add_argument(*names.split())
        with explaining("--slurm takes the options of sbatch", kinds=(argparse.ArgumentError,)):
            self.asked = asked = parser.parse_known_args(options)[0]
        gres = ",".join(x for x in (asked.gres or "").split(",") if x.removeprefix("gres/").startswith("gpu"))
        self.gpus_per_node = _count(asked.gpus_per_node or gres)
        self.nodes = int(asked.nodes) if (asked.nodes or "").isdecimal() else None
        self.gpus = _count(asked.gpus) or self.gpus_per_node * (self.nodes or 0)

    @property
    def ranks(self) -> int | None:
        """The number of a job's ranks, if the options determine it."""
        asked = self.asked
        if self.launcher or asked.ntasks_per_gpu:
            return None
        if asked.ntasks:
            return _count(asked.ntasks)
        if asked.ntasks_per_node:
            return _count(asked.ntasks_per_node) * (self.nodes or 0) or None
        return self.gpus or None

    def job(self, run: PlannedRun) -> str:
        """Return an `sbatch` line. If it is submitted twice, the second job waits, then resumes the run."""
        command = training_command(self.launcher or ["srun", "--kill-on-bad-exit", sys.executable], run.flags)
        own = [
            f"--job-name=dirgeo-{run.folder.parent.name}-{run.folder.name}",
            "--dependency=singleton",
            "--requeue",
            f"--output={str(run.folder / LOG).replace('%', '%%')}",
            "--open-mode=append",
            *self._tasks(),
            *self._cpus(Flags(run.flags)),
        ]
        return shlex.join(
            ["sbatch", *own, *self.options, "--wrap", f"{_ENVIRONMENT}; exec {shlex.join(command)}"]
        )

    def _tasks(self) -> list[str]:
        asked = self.asked
        if asked.ntasks or asked.ntasks_per_node or asked.ntasks_per_gpu:
            return []
        if self._launcher_starts_ranks:
            return ["--ntasks-per-node=1"]
        if self.gpus_per_node:
            return [f"--ntasks-per-node={self.gpus_per_node}"]
        return [f"--ntasks={self.gpus}"] if self.gpus else []

    @property
    def _launcher_starts_ranks(self) -> bool:
        return any(re.search(r"torchrun|torch\.distributed|deepspeed|mpirun", word) for word in self.launcher)

    def _cpus(self, flags: Flags) -> list[str]:
        if self.asked.cpus_per_task or self.asked.cpus_per_gpu or not (self.gpus or self.gpus_per_node):
            return []
        cpus = _CPUS_OF_A_RANK + (
            flags.number("--num-workers") if "--num-workers" in flags else _DATA_WORKERS
        )
        return [f"--cpus-per-gpu={cpus}" if self._launcher_starts_ranks else f"--cpus-per-task={cpus}"]

    def warnings(self) -> list[str]:
        """Say where the jobs would hold GPUs that no rank uses."""
        asked = self.asked
        if (
            self.launcher
            and (self.nodes or 1) > 1
            and not any(re.search("srun|mpirun|hostfile", x) for x in self.launcher)
        ):
            return [
                "Under Slurm, --launcher would run on the first node only. Drop it, so that srun starts a "
                "rank for each GPU."
            ]
        if self._launcher_starts_ranks:
            return []
        if asked.gpus_per_task or asked.ntasks_per_gpu:
            return [
                "--gpus-per-task and --ntasks-per-gpu hide a node's other GPUs from each rank, so NCCL may "
                "not use NVLink. Use --gpus-per-node to avoid that."
            ]
        for flag, tasks, gpus in (
            ("--ntasks-per-node", asked.ntasks_per_node, self.gpus_per_node),
            ("--ntasks", asked.ntasks, self.gpus or self.gpus_per_node),
        ):
            if (tasks or "").isdecimal() and int(tasks) < gpus:
                return [f"{flag} {tasks} uses {tasks} of {gpus} GPUs, since each task is one rank. Drop it."]
        if not (self._tasks() or asked.ntasks or asked.ntasks_per_node or asked.ntasks_per_gpu):
            return [
                "Your --slurm options request neither GPUs nor a number of tasks, so each node would run "
                "only one rank. Add --gpus-per-node N, or --ntasks-per-node N."
            ]
        return []


def _count(request: str | None) -> int:
    """Count the GPUs in `8`, `h100:8`, `gpu` or `gpu:a100:2,gpu:h100:2`."""
    numbers = (part.rpartition(":")[2] for part in (request or "").split(",") if part)
    return sum(int(number) if number.isdecimal() else 1 for number in numbers)
