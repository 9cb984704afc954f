"""Run the example scripts as a user would."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.ranks import ROOT

RECIPES, JOBS = ROOT / "examples/recipes", ROOT / "examples/jobs"
STAND_INS = Path(__file__).parent / "stand_ins"
RECIPE = STAND_INS / "recipe"
AWKWARD = "a b $HOME 'c' \"d\" `e` %n é"

SHORT = shlex.split("""
--seq-length 16 --micro-batch-size 2 --global-batch-size 4 --train-iters 4 --lr-warmup-iters 1 --split 90,10,0
--eval-iters 1 --log-interval 1 --dirgeo-log-interval 2 --num-workers 0
""")
SHRUNK = [*SHORT, *shlex.split("--num-layers 2 --hidden-size 32 --num-attention-heads 2")]


def environment(**variables):
    """With this Python's commands first, and none of the settings that the scripts read."""
    kept = ("HOME", "LANG", "LC_", "HF_", "WANDB_", "GLOO_", "SSL_", "REQUESTS_", "OPENBLAS_", "LD_")
    inherited = {name: value for name, value in os.environ.items() if name.startswith(kept)}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    fixed = {"PATH": path, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    return inherited | fixed | {name: str(value) for name, value in variables.items()}


def with_stand_ins(**variables):
    """The stand-ins for `dirgeo` and the other commands come first."""
    return {"PATH": f"{STAND_INS}{os.pathsep}{environment()['PATH']}", **variables}


def start(*command, cwd=None, **variables):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=cwd, env=environment(**variables), text=True, **pipes)


def finish(process, timeout=900):
    try:
        output, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def run(*command, **options):
    return finish(start(*command, **options))


def printed_command(script, *flags, **options):
    """The words that bash reads in what DRY_RUN prints."""
    result = run(script, *flags, DRY_RUN=1, **options)
    assert result.returncode == 0, result.stderr
    return run("bash", "-c", f"printf '%s\\0' {result.stdout}").stdout.split("\0")[:-1]


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}: see docs/reference/testing.md")


def lines(path):
    return path.read_text().splitlines() if path.exists() else []
