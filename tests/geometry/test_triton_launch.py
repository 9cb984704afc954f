"""Launches through Triton's real compiler and C launcher, over a stand-in for NVIDIA's driver library."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cuda_driver import why_unavailable
from tests.support.ranks import ROOT

OLDEST_TRITON = "3.6.0"
pytestmark = pytest.mark.skipif(bool(why_unavailable()), reason=str(why_unavailable()))


def python(*arguments, **variables):
    run = subprocess.run(
        [sys.executable, *arguments], env=os.environ | variables, cwd=ROOT, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def check_launches(marks, **variables):
    suite = Path(__file__).with_name("triton_launched.py")
    python("-m", "pytest", suite, "-m", marks, "-q", "--tb=short", "-p", "no:cacheprovider", **variables)


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_a_repeated_launch_is_the_same_as_tritons_own(marks):
    check_launches(marks)


@pytest.mark.slow
def test_the_same_holds_on_the_oldest_triton(tmp_path):
    """It generates a C launcher for each kernel, where later releases have one for all."""
    python("-m", "pip", "install", "--no-deps", "--target", tmp_path, f"triton=={OLDEST_TRITON}")
    first = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    assert python("-c", "import triton; print(triton.__version__)", **first).strip() == OLDEST_TRITON
    check_launches("", **first)


@pytest.mark.slow
def test_a_repeated_launch_takes_under_half_the_time(tmp_path):
    options = "--device", "cpu", "--rounds", "5", "--json", "--output", tmp_path
    result = json.loads(python("-m", "benchmarks.launch_time", *options, OMP_NUM_THREADS="1"))
    assert "stand-in" in result["settings"]["driver"]
    for timings in result["cases"].values():
        assert timings["repeated"]["ratio"]["median"] < 0.5
