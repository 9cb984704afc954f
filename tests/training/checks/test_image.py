"""What NVIDIA's image brings, and a plain machine does not: TF32, ModelOpt and asynchronous saves."""

import argparse
import os
import subprocess
import sys

import pytest
import torch

from megatron_ext.cli.shared.model_flags import device_and_dtype
from megatron_ext.precision import TF32_VARIABLE, true_fp32, turn_tf32_off, uses_tf32
from megatron_ext.training.checks import machine
from tests.support.ranks import on_ranks


def as_in_the_image():
    """torch reads the variable once, when it starts."""
    os.environ[TF32_VARIABLE] = "1"
    torch.backends.cuda.matmul.allow_tf32 = True


@pytest.fixture
def tf32(monkeypatch):
    monkeypatch.setenv(TF32_VARIABLE, "1")
    as_in_the_image()
    yield
    turn_tf32_off()


@pytest.mark.slow
def test_torch_takes_the_images_variable_as_these_tests_assume():
    code = "from megatron_ext.precision import *; on = uses_tf32(); turn_tf32_off(); print(on, uses_tf32())"
    environment = os.environ | {TF32_VARIABLE: "1"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment).split() == [
        b"True",
        b"False",
    ]


def test_a_command_that_runs_a_model_turns_tf32_off_and_doctor_reports_it(tf32):
    def reported():
        return next(found.found for found in machine.examine_machine() if found.name == "TF32")

    assert TF32_VARIABLE in reported()
    device_and_dtype(argparse.Namespace(device=None, dtype="float32"))
    assert reported() == "off"


def test_a_library_call_gives_the_users_setting_back(tf32, monkeypatch):
    from megatron_ext.analysis.evaluation import run

    monkeypatch.setattr(run, "_check_model", lambda *args: sys.exit(f"TF32: {uses_tf32()}"))
    with pytest.raises(SystemExit, match="TF32: False"):
        run.evaluate_models(["any"])
    assert torch.get_float32_matmul_precision() == "high"
    turn_tf32_off()
    with true_fp32():
        pass
    assert not uses_tf32()


def test_the_comparison_with_the_reference_runs_without_tf32():
    def seen():
        from megatron_ext import Edit
        from megatron_ext.mcore import selfcheck

        as_in_the_image()
        found, edit = set(), selfcheck.edit_residual
        selfcheck.edit_residual = lambda *args, **kwargs: found.add(uses_tf32()) or edit(*args, **kwargs)
        problem = selfcheck.Problem(selfcheck.TORCH, torch.device("cpu"), torch.float32)
        selfcheck.worst_error(problem, Edit("residual-mlp"), "residual-mlp")
        return found

    assert on_ranks(seen) == [{False}]


@pytest.mark.parametrize(
    ("flags", "stays_on"), [("", False), pytest.param("--bf16", True, marks=pytest.mark.slow)]
)
def test_only_a_run_in_fp32_turns_tf32_off(train, flags, stays_on):
    flags += " --dirgeo-site none --num-layers 1 --train-iters 1 --global-batch-size 2"
    result = train(flags, before=as_in_the_image, inspect=lambda context: uses_tf32())
    assert result.values == [stays_on] and ("fp32 in place of the TF32" in result.log) != stays_on


def test_an_asynchronous_save_needs_a_gpu(train, tmp_path):
    def with_its_package():
        from megatron_ext.training.checks import saving

        saving.has_nvrx_async_support = lambda: True

    flags = (
        "--dirgeo-site none --async-save --use-persistent-ckpt-worker --save-interval 1 --save",
        tmp_path / "saved",
    )
    assert "--async-save needs a GPU" in train.refusal(*flags, before=with_its_package)


@pytest.mark.slow
@pytest.mark.parametrize("patched", [True, False])
def test_megatron_does_not_import_modelopt(tmp_path, patched):
    """In a new process, since the ranks' server has imported Megatron already."""
    (tmp_path / "modelopt.py").write_text("import sys; sys.exit('ModelOpt was imported ' + sys.argv[0])")
    code = f"""
import contextlib, sys
from megatron_ext.compat import prepare_megatron
from megatron_ext.compat.fixes import imports
if not {patched}:
    imports.without_unused_modelopt = contextlib.nullcontext
sys.argv[0] = "by Megatron"
prepare_megatron()
import megatron_ext.training.launch
sys.argv[0] = "by the user"
import modelopt.torch.distill.plugins.megatron
"""
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert f"ModelOpt was imported by {'the user' if patched else 'Megatron'}" in run.stderr
