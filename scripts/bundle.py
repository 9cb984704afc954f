"""Download the wheels that `make qualify` and the GPU tests need on an offline machine.

That machine must have Python 3.12 on x86-64 Linux, torch, Triton and transformers.
See docs/how-to/qualify.md.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

from packaging.utils import parse_wheel_filename

from megatron_ext import DirgeoError
from megatron_ext.files import FolderKind, check_output_folder, staged

ROOT = Path(__file__).parents[1]
FORMAT_VERSION = 1
MAX_MEBIBYTES = 55
PYTHON, MACHINE = "3.12", "x86_64"
GLIBC_VERSIONS = range(17, 29)
"""2.17 to 2.28. torch's own wheels need 2.28, so every machine that has torch can load these."""
PACKAGES = {
    "megatron-core": "megatron.core",
    "hjson": "hjson",
    "psutil": "psutil",
    # TensorBoard's writer and reader. Its server, which needs grpcio and more, is never started.
    "tensorboard": "tensorboard",
    "absl-py": "absl",
    "protobuf": "google.protobuf",
    # The tests.
    "pytest": "pytest",
    "iniconfig": "iniconfig",
    "pluggy": "pluggy",
    "hypothesis": "hypothesis",
    "sortedcontainers": "sortedcontainers",
    "multiprocess": "multiprocess",
    "dill": "dill",
}
"""Each package, and the module by which `run.py` finds out whether a machine has it already."""
BUNDLE = FolderKind.holding_only("a bundle", "*.whl", "manifest.json", "run.py")


def build(folder: Path) -> float:
    """Replace `folder` with a new bundle, and return its size in MiB."""
    check_output_folder(folder, overwrite=True, kind=BUNDLE)
    with staged(folder, overwrite=True) as draft:
        _download(draft)
        wheels = {PACKAGES[parse_wheel_filename(path.name)[0]]: path.name for path in sorted(draft.iterdir())}
        manifest = {"version": FORMAT_VERSION, "python": PYTHON, "machine": MACHINE, "wheels": wheels}
        (draft / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")
        shutil.copy(ROOT / "scripts/run_with_bundle.py", draft / "run.py")
        size = sum(path.stat().st_size for path in draft.iterdir()) / 2**20
        if size > MAX_MEBIBYTES:
            raise DirgeoError(
                f"The bundle would take {size:.1f} MiB, and the limit is {MAX_MEBIBYTES}. "
                "Keep the largest package out of the imports of `make qualify` and tests/gpu."
            )
    return size


def _download(folder: Path) -> None:
    pins = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().split())
    if unpinned := sorted(PACKAGES.keys() - pins.keys()):
        raise DirgeoError(f"constraints.txt does not pin {', '.join(unpinned)}. Run `make constraints`.")
    platforms = [f"manylinux2014_{MACHINE}", *(f"manylinux_2_{n}_{MACHINE}" for n in GLIBC_VERSIONS)]
    command = [
        *(sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"),
        *(f"--dest={folder}", f"--python-version={PYTHON}"),
        *(f"--platform={platform}" for platform in platforms),
        *(f"{name}=={pins[name]}" for name in PACKAGES),
    ]
    if subprocess.run(command).returncode:
        raise DirgeoError("pip could not download the wheels. Build the bundle on a machine with a network.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "bundle", help="default: bundle")
    folder = parser.parse_args().output
    try:
        size = build(folder)
    except DirgeoError as error:
        sys.exit(f"dirgeo: {error}")
    print(f"Wrote {folder}: {len(PACKAGES)} wheels, {size:.1f} MiB.")


if __name__ == "__main__":
    main()
