"""Run Python with the bundled packages that this machine lacks. The arguments are Python's own:

    python3 bundle/run.py -m benchmarks.qualify
    python3 bundle/run.py -m pytest -m gpu tests/gpu

The wheels are unpacked into a temporary folder. A package that the machine has is never replaced or hidden.
`make bundle` copies this file to bundle/run.py. It uses the standard library alone.
"""

import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

FORMAT_VERSION = 1
BUNDLE = Path(__file__).parent
COPY_AGAIN = "Run `make bundle`, and copy the whole bundle folder here."


def main() -> None:
    if not sys.argv[1:]:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory(prefix="dirgeo-bundle-") as packages:
        try:
            _unpack(packages)
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            sys.exit(f"dirgeo: Cannot unpack {BUNDLE}: {error}. {COPY_AGAIN}")
        # The checkout comes last, for the scripts and the child processes that start in another folder.
        checkout = str(BUNDLE.resolve().parent)
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), packages, checkout]))
        python = subprocess.Popen([sys.executable, *sys.argv[1:]], env={**os.environ, "PYTHONPATH": path})
        signal.signal(signal.SIGTERM, lambda number, frame: python.send_signal(number))
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends Ctrl-C to both processes
        code = python.wait()
    sys.exit(code if code >= 0 else 128 - code)


def _unpack(folder: str) -> None:
    manifest = json.loads((BUNDLE / "manifest.json").read_text())
    if manifest.get("version") != FORMAT_VERSION:
        sys.exit(f"dirgeo: This script cannot read the manifest beside it. {COPY_AGAIN}")
    wanted = f"Python {manifest['python']} on Linux {manifest['machine']}"
    found = f"Python {sys.version_info[0]}.{sys.version_info[1]} on {platform.system()} {platform.machine()}"
    if found != wanted:
        sys.exit(f"dirgeo: The bundle is for {wanted}, and {sys.executable} is {found}.")
    if "torch" in manifest and not _is_installed("transformer_engine"):
        _require_torch(manifest["torch"])
    for module, name in manifest["wheels"].items():
        if not _is_installed(module):
            with zipfile.ZipFile(BUNDLE / name) as wheel:
                wheel.extractall(folder)


def _require_torch(wanted: str) -> None:
    """With another release, the extension would fail on a missing symbol, or misread torch's tensors."""
    found = metadata.version("torch").partition("+")[0] if _is_installed("torch") else "none"
    if found != wanted:
        sys.exit(
            f"dirgeo: The bundle's Transformer Engine is compiled for torch {wanted}, and {sys.executable} "
            f"has {found}. Install that torch, or run `make bundle` without --te."
        )


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # the package that would contain it
        return False


if __name__ == "__main__":
    main()
