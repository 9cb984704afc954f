"""Write the command that trains a run, for this machine or as a Slurm job."""

import shlex
import sys
from collections.abc import Sequence

import torch

from .experiment import PlannedRun
from .processes import LOG

_MODULE = "megatron_ext.training"
# Each of srun's tasks is a rank, and finds the others through these.
_RENDEZVOUS = (
    'export MASTER_ADDR="${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}" '
    'MASTER_PORT="$((20000 + SLURM_JOB_ID % 10000))"'
)


def default_launcher() -> list[str]:
    """Use all of this machine's GPUs, or one process on its CPU."""
    if torch.cuda.device_count() < 2:
        return [sys.executable]
    return [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "gpu"]


def training_command(launcher: Sequence[str], flags: Sequence[str]) -> list[str]:
    is_deepspeed = any(word.rpartition("/")[2].startswith("deepspeed") for word in launcher)
    return [*launcher, "--module" if is_deepspeed else "-m", _MODULE, *flags]


def slurm_job(run: PlannedRun, options: Sequence[str], launcher: Sequence[str] = ()) -> str:
    """Return an `sbatch` line. A job that is submitted twice waits for its twin, and then resumes it."""
    script = shlex.join(
        training_command(launcher or ["srun", "--kill-on-bad-exit", sys.executable], run.flags)
    )
    own = [
        f"--job-name=dirgeo-{run.folder.parent.name}-{run.folder.name}",
        "--dependency=singleton",
        "--requeue",
    ]
    own += [f"--output={str(run.folder / LOG).replace('%', '%%')}", "--open-mode=append"]
    return shlex.join(["sbatch", *own, *options, "--wrap", f"{_RENDEZVOUS}; exec {script}"])
