"""The bundle's two scripts, on made-up wheels. `make test-bundle` proves the real bundle."""

import os
import struct
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from megatron_ext import DirgeoError
from scripts import bundle, small_te

PACKAGES = {"absent-here": "absent.here", "psutil": "psutil"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    def download(draft, packages):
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
    with pytest.raises(DirgeoError, match="txt was not written by dirgeo"):
        bundle.build(folder)


def test_every_bundled_package_is_pinned():
    assert (bundle.PACKAGES | bundle.WITH_TE).keys() <= bundle.pins().keys()


def test_transformer_engine_is_unpacked_only_for_its_own_torch(folder, tmp_path, monkeypatch):
    with zipfile.ZipFile(built := tmp_path / "transformer_engine-1.zip", "w") as archive:
        archive.writestr("transformer_engine/__init__.py", "print('found')")
    monkeypatch.setattr(small_te, "TORCH", "1.0.0")
    bundle.build(folder, built)
    assert "is compiled for torch 1.0.0" in run(folder, "pass").stderr
    monkeypatch.setattr(small_te, "TORCH", metadata.version("torch").partition("+")[0])
    bundle.build(folder, built)
    assert run(folder, "import transformer_engine").stdout == "found\n"


def test_only_the_code_for_one_gpu_is_kept_and_nothing_moves(tmp_path, monkeypatch):
    def entry(architecture, code):
        return struct.pack("<HHIQ12xI32x", 2, 257, 64, len(code), architecture) + code

    def container(*entries, room=0):
        body = b"".join(entries)
        return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body.ljust(room, b"\0")

    a80, a90, b90, b100 = (
        entry(80, b"a" * 8),
        entry(90, b"A" * 16),
        entry(90, b"B" * 8),
        entry(100, b"b" * 24),
    )
    library, code = tmp_path / "library.so", container(a80, a90) + container(b90, b100, b90)
    monkeypatch.setattr(small_te, "_section", lambda *unused: (4, 4 + len(code)))
    library.write_bytes(b"head" + code + b"tail")
    with pytest.raises(DirgeoError, match="no code for sm_75, only for sm_80, sm_90"):
        small_te.keep_architecture(library, 75)
    small_te.keep_architecture(library, 90)
    kept = container(a90, room=len(a80 + a90)) + container(b90, b90, room=len(b90 + b100 + b90))
    assert library.read_bytes() == b"head" + kept + b"tail"


def test_every_gpu_test_is_where_make_looks_for_it():
    tests = bundle.ROOT / "tests"
    marked = {path.parent for path in tests.rglob("*.py") if "pytest.mark." + "gpu" in path.read_text()}
    assert marked == {tests / "gpu"}
