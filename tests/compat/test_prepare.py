"""What happens before any patch of Megatron."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from megatron_ext import DirgeoError
from megatron_ext.compat import patching
from tests.support.launchers import SCRIPT


@pytest.mark.parametrize(
    ("installed", "accepted"), [("0.20.3+cpu", True), ("0.2.0", False), ("0.201", False)]
)
def test_a_patch_takes_only_its_own_releases(monkeypatch, installed, accepted):
    monkeypatch.setattr(patching, "version_of", lambda package: installed)
    if accepted:
        patching.require_version("deepspeed", "0.20")
    else:
        with pytest.raises(DirgeoError, match=f"{installed} is installed"):
            patching.require_version("deepspeed", "0.20")


@pytest.mark.slow
def test_with_no_gpu_megatron_never_imports_the_gpu_libraries(tmp_path):
    """In a new process, since the ranks' server has hidden them already."""
    for name in ("apex", "transformer_engine"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")

    def prepare(before):
        imports = "from megatron_ext.compat import prepare_megatron"
        imports += "; from megatron_ext.compat.without_gpu import libraries"
        code = f"{imports}; {before}; prepare_megatron()"
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, "-c", code]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert prepare("pass").returncode == 0
    assert "was imported" in prepare("libraries.hide_gpu_libraries = lambda: None").stderr


def test_a_patch_fails_by_name_when_its_target_has_moved():
    library = SimpleNamespace(__name__="library", double=lambda x: 2 * x)
    patching.wrap(library, "double")(lambda double, x: double(x) + 1)
    assert library.double(3) == 7
    with pytest.raises(DirgeoError, match=r"library\.triple"):
        patching.patch(library, triple=None)
    with pytest.raises(DirgeoError, match=r"library\.triple"):
        patching.wrap(library, "triple")
    assert not hasattr(library, "triple")


def test_a_passing_patch_is_undone_however_its_block_ends():
    class Library:
        inherited = staticmethod(abs)

    library = Library()
    library.own = 1
    with pytest.raises(KeyError), patching.patched(library, own=2, inherited=None):
        assert (library.own, library.inherited) == (2, None)
        raise KeyError
    assert vars(library) == {"own": 1} and library.inherited is abs


@pytest.mark.slow
def test_a_refusal_is_all_that_a_launch_prints():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run([sys.executable, SCRIPT], env=environment, capture_output=True, text=True)
    assert (
        run.stderr.startswith("dirgeo: A new run needs a site") and "needs --micro-batch-size" in run.stderr
    )
    assert [line[:16] for line in run.stdout.splitlines()] == ["using world size"]  # Megatron's own line
