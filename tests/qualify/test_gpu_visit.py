"""The script for a short stay on a GPU, on made-up steps and in a rehearsal."""

import subprocess
import sys
import tarfile

import psutil
import pytest

from benchmarks import step_goals
from megatron_ext.qualify.speed.timing import Spread, Timing
from scripts import gpu_visit
from scripts.gpu_visit import PARTS, Step, run_part
from tests.support.ranks import ROOT

SCRIPTS = {
    "fails": "print('first words'); raise SystemExit(3)",
    "hangs": "import os, signal, time; signal.signal(2, signal.SIG_IGN); os.fork() or print(os.getpid()); "
    "time.sleep(600)",
    "reports": "import sys, pathlib; pathlib.Path(sys.argv[1]).write_text('figures')",
}


def test_a_part_goes_on_after_a_failure_and_a_hang_and_keeps_every_log(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_visit, "STOP_SECONDS", 0.2)
    for name, code in SCRIPTS.items():
        (tmp_path / f"{name}.py").write_text(code)
    weights = {"fails": 100, "hangs": 1, "reports": 19}
    steps = [Step(name, f"-S {tmp_path}/{name}.py {{output}}", weight) for name, weight in weights.items()]
    lines = [line.partition(", after")[0] for line in run_part("part", steps, tmp_path, 40, rehearse=False)]
    assert lines == [
        "part: fails: FAILED with status 3",
        "part: hangs: CUT at its limit",
        "part: reports: passed",
    ]
    log = (tmp_path / "part.log").read_text()
    (child,) = (int(line) for line in log.splitlines() if line.isdecimal())
    assert "first words" in log
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
    with tarfile.open(tmp_path / "part.tar.gz") as archive:
        assert archive.extractfile("part/reports").read() == b"figures"

    list(run_part("part", steps[:1], tmp_path, 40, rehearse=False))
    assert (tmp_path / "part.log").read_text() == log and (tmp_path / "part-2.log").exists()


def test_every_goal_for_a_step_is_in_a_part():
    assert {step.name for steps in PARTS.values() for step in steps} >= step_goals.GOALS.keys()


def test_a_step_is_judged_against_stock_and_shown_against_the_other_baselines():
    variants = *step_goals.BASELINES.values(), *step_goals.EDITED
    spread = Spread(0, 0, 0)
    figures = zip(variants, (100, 99, 98, 100.2, 100.7), (1000, 900, 900, 1011, 1009), strict=True)
    timings = {variant: Timing(spread, spread, peak, 2, (time, time)) for variant, time, peak in figures}
    full, exclude_self = step_goals.goal_rows(timings, "8B-layers", is_judged=True)
    assert [cell.split()[0] for cell in full[2:5]] == ["+0.20%", "+1.21%", "+2.24%"]
    assert full[5:] == ["+0.3%: met", "+1.10%", "+1.0%: MISSED"]
    assert exclude_self[5:] == ["+0.6%: MISSED", "+0.90%", "+1.0%: met"]


@pytest.mark.slow
@pytest.mark.parametrize("part", ["step", "more-steps", "kernels-and-inference"])
def test_a_rehearsal_of_the_timings(tmp_path, part):
    """The other parts run what test_command.py and test_layouts.py test."""
    command = [sys.executable, "-m", "scripts.gpu_visit", "--rehearse", "--output", tmp_path, part]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
    with tarfile.open(tmp_path / f"{part}.tar.gz") as archive:
        assert len([name for name in archive.getnames() if name.endswith(".json")]) == len(PARTS[part])
    assert "MISSED" not in run.stdout and ": met" not in run.stdout
