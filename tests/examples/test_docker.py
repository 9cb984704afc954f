"""The image's install step, with the real pip, in an environment that stands in for NVIDIA's."""

import os
import subprocess
import sys
import zipfile
from importlib.metadata import distributions
from pathlib import Path

import packaging
import pip
import pytest

from tests.support.ranks import ROOT

TORCH = "2.14.0a0+abc123.nv26.9"
IMAGE = {
    "torch": (TORCH, ["torch.py"]),
    "transformer_engine": ("2.19.0+def456", ["transformer_engine.py"]),
    "apex": ("0.1", ["apex.py", "fused_weight_gradient_mlp_cuda.py"]),
    "pytorch_triton": ("3.7.0+git", ["triton.py"]),
    "rich": ("13.0", ["rich.py"]),
    "transformers": ("4.0", ["transformers.py"]),
}
PYPROJECT = """
[project]
dependencies = ["torch>=2.11", "deepspeed>=0.20", "transformers>=5", "rich", "triton; os_name == 'posix'"]
optional-dependencies.dev = []
"""
CONSTRAINTS = "torch==2.16.0\ntriton==3.9.0\ndeepspeed==0.20.3\ntransformers==5.1  # tested\nrich==15.0\n"


def package_files(name, version, modules, requires=()):
    info = f"{name}-{version}.dist-info"
    metadata = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {need}" for need in requires)]
    files = dict.fromkeys(modules, f"origin = '{name} {version}'")
    files[f"{info}/METADATA"] = "\n".join(["Metadata-Version: 2.1", *metadata, ""])
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    return files | {f"{info}/RECORD": "".join(f"{file},,\n" for file in [*files, f"{info}/RECORD"])}


class Image:
    def __init__(self, folder, packages=IMAGE):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
        self.site = next(folder.glob("env/lib/*/site-packages"))
        for tool in (pip, packaging):
            (self.site / tool.__name__).symlink_to(Path(tool.__file__).parent)
        for name, (version, modules) in packages.items():
            for file, text in package_files(name, version, modules).items():
                (self.site / file).parent.mkdir(exist_ok=True)
                (self.site / file).write_text(text)
        (folder / "pyproject.toml").write_text(PYPROJECT)
        (folder / "constraints.txt").write_text(CONSTRAINTS)
        offered = (
            "torch 2.16.0, triton 3.9.0, rich 15.0, transformers 5.1, transformers 5.2, deepspeed 0.21.0"
        )
        for name, version in map(str.split, offered.split(", ")):
            self.offer(name, version, [f"{name}.py"])
        self.offer("deepspeed", "0.20.3", ["deepspeed.py"], ["torch>=2"])

    def offer(self, name, version, modules, requires=()):
        with zipfile.ZipFile(self.folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            for file, text in package_files(name, version, modules, requires).items():
                wheel.writestr(file, text)

    def build(self):
        offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(self.folder), "PIP_CONFIG_FILE": os.devnull}
        # As in NVIDIA's image, which pins each of its packages.
        (self.folder / "pins.txt").write_text("".join(f"{name}=={v}\n" for name, v in self.versions.items()))
        offline["PIP_CONSTRAINT"] = str(self.folder / "pins.txt")
        command = [self.folder / "env/bin/python", ROOT / "docker/install_dependencies.py"]
        return subprocess.run(command, cwd=self.folder, env=offline, capture_output=True, text=True)

    @property
    def versions(self):
        return {found.name: found.version for found in distributions(path=[str(self.site)])}


def test_keeps_the_images_libraries_and_adds_the_tested_versions(tmp_path):
    image = Image(tmp_path)
    result = image.build()
    assert result.returncode == 0, result.stderr
    original = {name: version for name, (version, _) in IMAGE.items()}
    assert image.versions == original | {"deepspeed": "0.20.3", "transformers": "5.1"}


@pytest.mark.slow
def test_fails_rather_than_upgrade_torch(tmp_path):
    image = Image(tmp_path)
    image.offer("deepspeed", "0.20.3", ["deepspeed.py"], ["torch>=2.16"])
    result = image.build()
    assert result.returncode and "pip cannot install" in result.stderr
    assert image.versions["torch"] == TORCH


def test_fails_if_another_package_overwrites_a_library(tmp_path):
    image = Image(tmp_path)
    image.offer("deepspeed", "0.20.3", ["deepspeed.py"], ["triton"])
    result = image.build()
    assert result.returncode and "pip replaced the image's pytorch-triton" in result.stderr


@pytest.mark.parametrize("name", ["torch", "transformer_engine", "apex"])
def test_fails_without_a_library(tmp_path, name):
    result = Image(tmp_path, {key: value for key, value in IMAGE.items() if key != name}).build()
    assert result.returncode and f"lacks {name.replace('_', '-')}" in result.stderr


@pytest.mark.slow
def test_fails_without_apexs_extensions(tmp_path):
    result = Image(tmp_path, IMAGE | {"apex": ("0.1", ["apex.py"])}).build()
    assert result.returncode and "Apex's CUDA extensions" in result.stderr
