"""Download the wheels that `make qualify` and the GPU tests need on an offline machine.

That machine must have Python 3.12 on x86-64 Linux, torch, Triton and transformers.
With --te the bundle also holds Transformer Engine, DeepSpeed and the delta rule's kernels.
See docs/how-to/qualify.md.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Set
from pathlib import Path

from packaging.utils import parse_wheel_filename

from megatron_ext import DirgeoError
from megatron_ext.files import FolderKind, check_output_folder, staged

from . import small_te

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
    "xxhash": "xxhash",
    # `dirgeo preprocess`, for examples/gpu_ladder.
    "xopen": "xopen",
    "backports-zstd": "backports.zstd",
    "fastokens": "fastokens",
    "charset-normalizer": "charset_normalizer",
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
    "pytest-xdist": "xdist",
    "execnet": "execnet",
}
"""Each package, and the module by which `run.py` finds out whether a machine has it already."""
WITH_TE = {
    "deepspeed": "deepspeed",
    "fla-core": "fla",
    # What those two and Transformer Engine import.
    "einops": "einops",
    "msgpack": "msgpack",
    "py-cpuinfo": "cpuinfo",
    "pydantic": "pydantic",
    "pydantic-core": "pydantic_core",
    "annotated-types": "annotated_types",
    "typing-inspection": "typing_inspection",
    "onnx": "onnx",
    "onnx-ir": "onnx_ir",
    "onnxscript": "onnxscript",
    "ml-dtypes": "ml_dtypes",
}
FLA_RELEASE = "0.6.0"
"""The one that a launch advises. It is not in constraints.txt, since `.venv` does without it."""
SOURCE_ONLY = {"deepspeed"}
"""Its wheel is built here. That wheel is plain Python, which compiles an operator when one is first used."""
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dirgeo-bundle")
BUNDLE = FolderKind.marked_by("a bundle", "manifest.json", is_replaced=True)


def build(folder: Path, transformer_engine: Path | None = None) -> float:
    """Replace `folder` with a new bundle, and return its size in MiB."""
    check_output_folder(folder, overwrite=True, kind=BUNDLE)
    packages = PACKAGES | (WITH_TE if transformer_engine else {})
    with staged(folder, overwrite=True) as draft:
        _download(draft, packages.keys())
        wheels = {packages[parse_wheel_filename(path.name)[0]]: path.name for path in sorted(draft.iterdir())}
        manifest = {"version": FORMAT_VERSION, "python": PYTHON, "machine": MACHINE, "wheels": wheels}
        if transformer_engine:
            wheels["transformer_engine"] = Path(shutil.copy(transformer_engine, draft)).name
            manifest["torch"] = small_te.TORCH
        (draft / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")
        shutil.copy(ROOT / "scripts/run_with_bundle.py", draft / "run.py")
        size = sum(path.stat().st_size for path in draft.iterdir()) / 2**20
        if size > MAX_MEBIBYTES:
            raise DirgeoError(
                f"The bundle would take {size:.1f} MiB, and the limit is {MAX_MEBIBYTES}. "
                "Keep the largest package out of the imports of `make qualify` and tests/gpu."
            )
    return size


def pins() -> dict[str, str]:
    constraints = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().split())
    return constraints | {"fla-core": FLA_RELEASE}


def _download(folder: Path, packages: Set[str]) -> None:
    versions = pins()
    if unpinned := sorted(packages - versions.keys()):
        raise DirgeoError(f"constraints.txt does not pin {', '.join(unpinned)}. Run `make constraints`.")

    def pip(command: str, names: Set[str], *options: str) -> None:
        wanted = [f"{name}=={versions[name]}" for name in sorted(names)]
        words = [sys.executable, "-m", "pip", command, "--quiet", "--no-deps", *options, *wanted]
        if wanted and subprocess.run(words).returncode:
            raise DirgeoError("pip could not get the wheels. Build the bundle on a machine with a network.")

    platforms = [f"manylinux2014_{MACHINE}", *(f"manylinux_2_{n}_{MACHINE}" for n in GLIBC_VERSIONS)]
    target = f"--python-version={PYTHON}", *(f"--platform={platform}" for platform in platforms)
    pip("download", packages - SOURCE_ONLY, "--only-binary=:all:", f"--dest={folder}", *target)
    pip("wheel", packages & SOURCE_ONLY, f"--wheel-dir={folder}")


def _architecture(text: str) -> int:
    if not re.fullmatch(r"sm_\d+", text):
        raise argparse.ArgumentTypeError(f"expected a GPU architecture such as sm_90, not {text!r}")
    return int(text.removeprefix("sm_"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "bundle", help="default: bundle")
    parser.add_argument(
        "--te",
        type=_architecture,
        metavar="sm_90",
        help=f"add Transformer Engine {small_te.RELEASE} for this GPU and torch {small_te.TORCH}; it is "
        "compiled once, and kept in ~/.cache/dirgeo-bundle",
    )
    options = parser.parse_args()
    try:
        check_output_folder(options.output, overwrite=True, kind=BUNDLE)  # before the long build
        archive = options.te and small_te.archive(options.te, CACHE, len(os.sched_getaffinity(0)))
        size = build(options.output, archive)
    except DirgeoError as error:
        sys.exit(f"dirgeo: {error}")
    print(f"Wrote {options.output}: {size:.1f} MiB, {'with' if archive else 'without'} Transformer Engine.")


if __name__ == "__main__":
    main()
