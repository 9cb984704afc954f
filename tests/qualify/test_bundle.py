"""The bundle's two scripts, on made-up wheels. `make test-bundle` proves the real bundle."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from megatron_ext import DirgeoError
from scripts import bundle

PACKAGES = {"absent-here": "absent.here", "psutil": "psutil"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    def download(draft):
        draft.mkdir()
        for name, module in PACKAGES.items():
            with zipfile.ZipFile(draft / f"{name.replace('-', '_')}-1-py3-none-any.whl", "w") as wheel:
                wheel.writestr(f"{module.replace('.', '/')}/__init__.py", "bundled = True")

    monkeypatch.setattr(bundle, "PACKAGES", PACKAGES)
    monkeypatch.setattr(bundle, "MACHINE", os.uname().machine)
    monkeypatch.setattr(bundle, "PYTHON", "{}.{}".format(*sys.version_info))
    monkeypatch.setattr(bundle, "_download", download)
    bundle.build(tmp_path / "bundle")
    return tmp_path / "bundle"


def run(folder, code):
    return subprocess.run([sys.executable, folder / "run.py", "-c", code], capture_output=True, text=True)


def test_it_adds_what_is_missing_hides_nothing_and_leaves_nothing(folder):
    before = set(folder.iterdir())
    result = run(
        folder, "import absent.here as a, psutil; print(a.__file__, hasattr(psutil, 'bundled')); exit(4)"
    )
    unpacked, is_hidden = result.stdout.split()
    assert (result.returncode, is_hidden) == (4, "False")
    assert not Path(unpacked).exists() and set(folder.iterdir()) == before


def test_a_damaged_wheel_gets_a_message(folder):
    next(folder.glob("absent*")).write_text("cut short")
    assert run(folder, "pass").stderr.startswith("dirgeo: Cannot unpack")


def test_another_python_gets_a_message(folder, monkeypatch):
    monkeypatch.setattr(bundle, "PYTHON", "3.4")
    bundle.build(folder)
    assert run(folder, "pass").stderr.startswith("dirgeo: The bundle is for Python 3.4")


def test_too_large_a_bundle_fails_and_keeps_the_last_one(folder, monkeypatch):
    monkeypatch.setattr(bundle, "MAX_MEBIBYTES", 0.001)
    with pytest.raises(DirgeoError, match="the limit is"):
        bundle.build(folder)
    assert run(folder, "import absent.here").returncode == 0


def test_a_folder_of_other_files_is_never_replaced(folder):
    (folder / "notes.txt").touch()
    with pytest.raises(DirgeoError, match="never replaced"):
        bundle.build(folder)


def test_every_bundled_package_is_pinned():
    pinned = {line.partition("==")[0] for line in (bundle.ROOT / "constraints.txt").read_text().split()}
    assert bundle.PACKAGES.keys() <= pinned


def test_every_gpu_test_is_where_make_looks_for_it():
    tests = bundle.ROOT / "tests"
    marked = {path.parent for path in tests.rglob("*.py") if "pytest.mark." + "gpu" in path.read_text()}
    assert marked == {tests / "gpu"}
