"""Install dirgeo's dependencies beside the GPU libraries of NVIDIA's image, and fail if pip touched those.

Run it from the folder that holds pyproject.toml and constraints.txt.
"""

import importlib
import os
import subprocess
import sys
import tempfile
import tomllib
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

REQUIRED = ("torch", "transformer-engine", "apex")
# These are built against each other. Some images ship Triton as pytorch-triton.
KEPT = (*REQUIRED, "triton", "pytorch-triton", "numpy", "torchvision", "flash-attn")
# The last is the part of Apex that Megatron's output layer needs. Transformer Engine's import needs a driver.
IMPORT_CHECK = "import torch, apex, fused_weight_gradient_mlp_cuda"


def installed() -> dict[str, Distribution]:
    """Where the import path has two of a name, the one that Python would import."""
    importlib.invalidate_caches()
    return {canonicalize_name(found.name): found for found in reversed(list(distributions())) if found.name}


def fingerprints() -> dict[str, tuple[str, list[tuple[int, int]]]]:
    """The files count too, since a package of another name can overwrite them."""

    def files(found: Distribution) -> list[tuple[int, int]]:
        paths = (Path(file.locate()) for file in found.files or () if file.suffix != ".pyc")
        return [(stat.st_size, stat.st_mtime_ns) for stat in (path.stat() for path in paths if path.exists())]

    return {name: (found.version, files(found)) for name, found in installed().items() if name in KEPT}


def requirements(image: dict[str, str]) -> list[Requirement]:
    """With the dev extra, so that `make test-gpu` runs in the container."""
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    wanted = map(Requirement, project["dependencies"] + project["optional-dependencies"]["dev"])
    return [need for need in wanted if not (need.name == "triton" and "pytorch-triton" in image)]


def constraints(image: dict[str, str], wanted: list[Requirement]) -> list[str]:
    """The image's versions for the GPU libraries, and the tested ones for what it lacks or has too old."""
    usable = set(image)
    for need in wanted:
        name = canonicalize_name(need.name)
        if name in image and name not in KEPT and not need.specifier.contains(image[name], prereleases=True):
            usable.discard(name)
    lines = (line.partition("#")[0].strip() for line in Path("constraints.txt").read_text().splitlines())
    tested = [line for line in lines if line and canonicalize_name(Requirement(line).name) not in usable]
    return [*(f"{name}=={image[name]}" for name in KEPT if name in image), *tested]


def run(*arguments: str, failure: str) -> None:
    if subprocess.run([sys.executable, *arguments]).returncode:
        sys.exit(f"dirgeo: {failure}")


def main() -> None:
    image = {name: found.version for name, found in installed().items()}
    if missing := [name for name in REQUIRED if name not in image]:
        sys.exit(f"dirgeo: The base image lacks {', '.join(missing)}. Build on NVIDIA's PyTorch image.")
    before, wanted = fingerprints(), requirements(image)
    # NVIDIA's image pins all its packages through this variable, even those that are too old for us.
    os.environ.pop("PIP_CONSTRAINT", None)

    with tempfile.NamedTemporaryFile("w", suffix=".txt") as pins:
        print(*constraints(image, wanted), sep="\n", file=pins, flush=True)
        run(
            *("-m", "pip", "install", "--no-cache-dir", "--constraint", pins.name, *map(str, wanted)),
            failure="pip cannot install the dependencies beside the image's libraries. Try another NGC_TAG.",
        )

    after = fingerprints()
    if changed := [name for name in before if after.get(name) != before[name]]:
        sys.exit(f"dirgeo: pip replaced the image's {', '.join(changed)}. Its log above shows with what.")
    run("-c", IMPORT_CHECK, failure="torch or Apex's CUDA extensions do not import. Try another NGC_TAG.")
    print("Kept:", ", ".join(f"{name} {version}" for name, (version, _) in sorted(before.items())))


if __name__ == "__main__":
    main()
