"""The version that counts is that of the code which Python imports, whatever pip's metadata says."""

import json
import os
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

import megatron_ext
from megatron_ext.versions import version_of

ROOT = Path(megatron_ext.__file__).parents[1]
NEVER_IMPORTED = "raise SystemExit('imported')"


def checkouts(folder, megatron):
    """Source trees as git leaves them: nothing built, and no metadata."""
    files = {
        "megatron/core/__init__.py": NEVER_IMPORTED,
        "megatron/core/package_info.py": f"__shortversion__, PRE_RELEASE = {megatron!r}, ''",
        "deepspeed/__init__.py": NEVER_IMPORTED,
        "version.txt": "0.20.9\n",
        "transformers/__init__.py": "__version__ = '9.1.dev0'",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def python(folder, *arguments):
    environment = os.environ | {"PYTHONPATH": str(folder)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_checkouts_need_no_metadata(tmp_path):
    (checkouts(tmp_path, "0.21.0") / "megatron_ext").symlink_to(ROOT / "megatron_ext")
    code = (
        "import json; from megatron_ext import compat, versions;"
        "compat.require_version('megatron-core', '0.21.0'); compat.require_version('deepspeed', '0.20');"
        "print(json.dumps(versions.installed_versions()))"
    )
    result = python(tmp_path, "-S", "-c", code)  # -S leaves out site-packages
    assert result.returncode == 0, result.stderr
    assert {name: found for name, found in json.loads(result.stdout).items() if found} == {
        "dirgeo": megatron_ext.__version__,
        "megatron-core": "0.21.0",
        "deepspeed": "0.20.9",
        "transformers": "9.1.dev0",
    }


def test_a_checkout_is_refused_although_pip_has_the_supported_release(tmp_path):
    code = "from megatron_ext import compat; compat.require_version('megatron-core', compat.MEGATRON_VERSION)"
    message = python(checkouts(tmp_path, "0.22.0"), "-c", code).stderr
    assert "0.22.0 is installed" in message and "PYTHONPATH" in message


@pytest.mark.parametrize("package", ["megatron-core", "deepspeed", "lm_eval"])
def test_an_ordinary_installation_has_the_version_that_pip_gives(package):
    assert version_of(package) == metadata.version(package)


def test_the_package_states_the_version_of_its_wheel():
    assert (
        megatron_ext.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    )
