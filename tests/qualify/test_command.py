"""`dirgeo qualify` from start to end, on a CPU."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_ext.cli.main import main
from megatron_ext.qualify.stages import STAGES
from tests.support.launchers import wait_for
from tests.support.ranks import ROOT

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
    in_graphs = {stage.name for stage in STAGES if "graphs" in stage.name}
    on_torch = {stage.name for stage in STAGES if stage.name.startswith(("doctor", "torch-", "train-"))}
    assert stages["passed"] == on_torch - in_graphs
    assert {*in_graphs, "cudnn-bf16", "launches"} <= stages["unavailable"]


@pytest.mark.slow
def test_transformer_engines_stages_on_its_stand_in(tmp_path):
    stages = "cudnn-bf16", "qkv-path", "te-without-cudnn", "train-value-full", "train-other-sites", "step"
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


@pytest.mark.parametrize(
    "flags", ["--minutes nan", "--jobs 0", "--python no-such-program", "--python '", "--output /dev/null/x"]
)
def test_a_mistake_gets_a_message_and_not_the_status_of_a_failed_check(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["qualify", *flags.split()])
    assert f"argument {flags.split()[0]}:" in capsys.readouterr().err


@pytest.mark.slow
def test_it_runs_from_a_wheel_outside_the_checkout(tmp_path):
    source, installed, elsewhere = (tmp_path / name for name in ("source", "installed", "elsewhere"))
    shutil.copytree(ROOT / "megatron_ext", source / "megatron_ext")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", installed, source], check=True)
    elsewhere.mkdir()
    # Python then names each file that it loads, in the stages' log.
    flags = "--python", f"{shlex.quote(sys.executable)} -v", "--stages", "step"
    options = OPTIONS | {"cwd": elsewhere, "env": OPTIONS["env"] | {"PYTHONPATH": str(installed)}}
    subprocess.run([installed / "bin/dirgeo", "qualify", "--minutes", "60", *flags], check=True, **options)
    report = json.loads((elsewhere / "dirgeo-qualify/qualify.json").read_text())
    assert report["verdict"]["name"] == "passed on a CPU" and "value-full" in report["overhead"]
    log = (elsewhere / "dirgeo-qualify/qualify.log").read_text()
    assert f"{installed}/megatron_ext/training" in log
    assert not any(f"{ROOT}/{folder}" in log for folder in ("megatron_ext", "benchmarks", "tests"))
