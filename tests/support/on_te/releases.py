"""The releases of Transformer Engine that the tests run on, and where their Python is kept."""

import compileall
import os
import subprocess
import sys
import tempfile
import zipfile
from functools import cache
from pathlib import Path

from filelock import FileLock

OLDEST = "2.15.0"
CI_RELEASE = "2.19.0"  # that of the image in the Dockerfile
NEWEST = "2.22.0"
VARIABLE = "DIRGEO_TEST_TE"


class DownloadError(Exception):
    pass


def chosen_release():
    return os.environ.get(VARIABLE) or CI_RELEASE


def folder_of(release):
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dirgeo-tests")
    return root / f"transformer_engine-{release}"


def unpacked(release):
    """The folder with the wheel's files. It is not on the import path: there it would break Megatron."""
    if not (folder := folder_of(release)).exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not folder.exists():  # another rank may have been quicker
                _download(release, folder)
    return folder


def unpacked_or_skip(release):
    """The same for a test, which skips when offline. In CI it fails."""
    import pytest

    if failure := _failure_to_fetch(release):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(failure)
    return unpacked(release)


@cache
def _failure_to_fetch(release):
    """Remembered, since pip takes its time to give up."""
    try:
        unpacked(release)
    except DownloadError as error:
        return str(error)
    return None


def _download(release, folder):
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary", ":all:"]
        wanted = f"transformer-engine=={release}"
        run = subprocess.run([*pip, "--dest", scratch, wanted], capture_output=True, text=True)
        if run.returncode:
            raise DownloadError(f"Cannot download {wanted} to {folder}: {run.stderr.strip()[-300:]}")
        (wheel,) = Path(scratch).glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(Path(scratch, "files"))
        Path(scratch, "files").rename(folder)
    compileall.compile_dir(folder, quiet=2)
