"""`add_edit` on the releases of Megatron-Core before the pinned one, with and without Transformer Engine."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.checks import ROOT, check_names

pytestmark = pytest.mark.slow

LOCAL, ON_TE = "tests.mcore.checks_spec", "tests.mcore.te.checks_hybrid"
# Refusals are checked against the pinned release's flags, and only the launch script has a meter.
PINNED_ONLY = ("refuse", "refusals", "meter")


@pytest.fixture(scope="module", params=["0.19.2", "0.20.1"])
def python(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder]
    subprocess.run([*install, f"megatron-core=={request.param}"], check=True, capture_output=True)
    environment = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}", "CUDA_VISIBLE_DEVICES": ""}

    def run(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)

    run.release = request.param
    return run


@pytest.mark.parametrize(("module", "prefix"), [(LOCAL, ()), (ON_TE, ("-m", "tests.support.on_te"))])
def test_the_checks_of_the_spec_pass(python, module, prefix, tmp_path):
    names = [name for name in check_names(module) if not any(word in name for word in PINNED_ONLY)]
    calls = "".join(f"checks.{name}()\n" for name in names)
    (script := tmp_path / "checks.py").write_text(
        f"import {module} as checks\n{calls}import megatron.core\nprint(megatron.core.__version__)"
    )
    run = python(*prefix, script)
    assert run.returncode == 0, run.stderr[-3000:]
    assert names and python.release in run.stdout


def test_the_example_runs_and_the_launch_script_names_its_release(python):
    assert "loss 4." in python("examples/own_script.py").stdout
    assert f"0.21.0, and {python.release} is installed" in python("pretrain_gpt_dirgeo.py").stderr


def test_a_resume_under_another_edit_is_refused(python, tmp_path):
    run = python("tests/mcore/resume_on_older_megatron.py", tmp_path)
    assert re.findall(r"status of .*: (\d)", run.stdout) == [*"00100"] * 2, run.stderr[-3000:]
    assert run.stderr.count("export DIRGEO_CHANGE_EDIT=") == 2
