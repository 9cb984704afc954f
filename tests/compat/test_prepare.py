"""What happens before any patch of Megatron."""

import os
import subprocess
import sys

import pytest

from megatron_ext import DirgeoError, compat


@pytest.mark.parametrize(
    ("installed", "accepted"), [("0.20.3+cpu", True), ("0.2.0", False), ("0.201", False)]
)
def test_a_patch_takes_only_its_own_releases(monkeypatch, installed, accepted):
    monkeypatch.setattr(compat, "version_of", lambda package: installed)
    if accepted:
        compat.require_version("deepspeed", "0.20")
    else:
        with pytest.raises(DirgeoError, match=f"{installed} is installed"):
            compat.require_version("deepspeed", "0.20")


@pytest.mark.slow
def test_with_no_gpu_megatron_never_imports_the_gpu_libraries(tmp_path):
    """In a new process, since the ranks' server has hidden them already."""
    for name in ("apex", "transformer_engine"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")

    def prepare(before):
        code = (
            f"from megatron_ext.compat import gpu_libraries, prepare_megatron; {before}; prepare_megatron()"
        )
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, "-c", code]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert prepare("pass").returncode == 0
    assert "was imported" in prepare("gpu_libraries.hide_gpu_libraries = lambda: None").stderr
