"""`python -m benchmarks.qualify` from start to end, on a CPU."""

import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.qualify.stages import STAGES
from benchmarks.qualify.supervisor import ROOT
from tests.support.launchers import wait_for

COMMAND = [sys.executable, "-m", "benchmarks.qualify", "--minutes", "60"]
OPTIONS = {"cwd": ROOT, "env": os.environ | {"CUDA_VISIBLE_DEVICES": ""}, "text": True}


def qualify(folder, *flags):
    """The exit status, the verdict, and the names of the checks by status."""
    run = subprocess.run([*COMMAND, "--output", folder, "--json", *flags], capture_output=True, **OPTIONS)
    report, checks = json.loads(run.stdout), {}
    assert report == json.loads((folder / "qualify.json").read_text())
    for stage, record in report["stages"].items():
        for name, result in record["checks"].items():
            checks.setdefault(result["status"], []).append(f"{stage}: {name}")
    return run.returncode, report["verdict"]["name"], checks


def sabotaged(fault):
    return "--python", shlex.join([sys.executable, str(Path(__file__).with_name("sabotage.py")), fault])


@pytest.mark.slow
def test_a_cpu_passes_and_gives_no_verdict_on_speed(tmp_path):
    code, verdict, checks = qualify(tmp_path)
    assert (code, verdict) == (0, "passed on a CPU"), checks
    stages = {status: {name.partition(":")[0] for name in names} for status, names in checks.items()}
    assert stages["measured"] == {"kernels", "step"}
    assert stages["passed"] == {s.name for s in STAGES if s.name.startswith(("doctor", "torch-", "train-"))}
    assert {"graphs-torch", "cudnn-bf16", "launches"} <= stages["unavailable"]


@pytest.mark.slow
def test_transformer_engines_stages_on_its_stand_in(tmp_path):
    stages = "cudnn-bf16", "te-without-cudnn", "train-value-full", "train-other-sites", "step"
    on_te = shlex.join([sys.executable, "-m", "tests.support.on_te"])
    code, _, checks = qualify(tmp_path, "--python", on_te, "--stages", *stages)
    assert code == 0, checks
    assert "cudnn-bf16: Transformer Engine: bfloat16, value-full, head, scales 0 and 1" in checks["passed"]
    assert "(transformer_engine)" in (tmp_path / "qualify.txt").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["no_edit", "no_own_gradient"])
def test_a_broken_edit_or_gradient_fails(tmp_path, fault):
    code, verdict, checks = qualify(tmp_path, *sabotaged(fault), "--stages", "torch-bf16")
    assert (code, verdict) == (1, "failed")
    assert "torch-bf16: torch: bfloat16, none" in checks["passed"]
    for site in ("value-full", "value-exclude-self"):
        assert f"torch-bf16: torch: bfloat16, {site}, head, scales 0 and 1" in checks["failed"]


@pytest.mark.slow
def test_an_edit_lost_in_the_layer_fails_although_the_loss_falls(tmp_path):
    stages = "train-value-full", "train-other-sites"
    code, _, checks = qualify(tmp_path, *sabotaged("edit_lost_in_the_layer"), "--stages", *stages)
    assert code == 1
    assert checks["passed"] == [f"{stage}: the loss falls" for stage in stages]
    assert len(checks["failed"]) == 4


@pytest.mark.slow
def test_a_required_gpu_that_is_absent_is_not_a_pass(tmp_path):
    assert qualify(tmp_path, "--require-gpu", "--stages", "doctor")[:2] == (3, "incomplete")


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_keeps_its_results(tmp_path, stop):
    table, flags = tmp_path / "qualify.txt", ["--jobs", "1", "--stages", "torch-fp32", "step"]
    with subprocess.Popen([*COMMAND, "--output", tmp_path, *flags], **OPTIONS) as process:
        wait_for(lambda: table.exists() and " passed " in table.read_text())
        process.send_signal(stop)
    assert process.returncode == (3 if stop == signal.SIGTERM else -stop)
    assert " passed " in table.read_text() and "Verdict: incomplete" in table.read_text()


@pytest.mark.parametrize("flags", ["--minutes nan", "--python no-such-program", "--output /dev/null/x"])
def test_a_mistake_gets_a_message(flags):
    run = subprocess.run([*COMMAND, *flags.split()], capture_output=True, **OPTIONS)
    assert run.returncode == 2 and "Traceback" not in run.stderr
