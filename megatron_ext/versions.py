"""Find the version of the code that Python will import, for version checks and bug reports.

pip's metadata can be wrong: a source checkout on PYTHONPATH has none, and hides the copy that pip describes.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path
from typing import Any

PACKAGES = (
    *("dirgeo", "torch", "triton", "megatron-core"),
    *("deepspeed", "transformer-engine", "apex", "transformers"),
)
UNKNOWN = "unknown"


def version_of(package: str) -> str | None:
    """The version of a package, named as pip names it, or None where it is not installed."""
    try:
        return _READERS.get(package, _stated_version)(package)
    except ImportError:
        return None
    except (OSError, KeyError, AttributeError):  # a release that keeps its version elsewhere
        return UNKNOWN


def installed_versions() -> dict[str, str | None]:
    return {package: version_of(package) for package in PACKAGES}


def describe_versions() -> str:
    return ", ".join(f"{package} {found}" for package, found in installed_versions().items() if found)


def _stated_version(module: str) -> str:
    return str(import_module(module).__version__)


def _folder_of(module: str) -> Path:
    if (spec := find_spec(module)) is None or spec.origin is None:
        raise ModuleNotFoundError(module)
    return Path(spec.origin).parent


@cache
def _run_once(path: Path) -> dict[str, Any]:
    """Run a Python file and cache its globals. Megatron's version file starts git each time it runs."""
    return run_path(str(path))


def _megatron_version(package: str) -> str:
    # Its `__version__` ends in the commit of whichever git repository surrounds the folder.
    info = _run_once(_folder_of("megatron.core") / "package_info.py")
    return info["__shortversion__"] + info["PRE_RELEASE"]


def _deepspeed_version(package: str) -> str:
    folder = _folder_of("deepspeed")
    if (built := folder / "git_version_info_installed.py").exists():
        return run_path(str(built))["version"]
    return (folder.parent / "version.txt").read_text().strip()


_READERS: dict[str, Callable[[str], str]] = {
    "dirgeo": lambda package: _stated_version(__package__),
    # These two are read from their files. An import would load the GPU libraries before they can be hidden.
    "megatron-core": _megatron_version,
    "deepspeed": _deepspeed_version,
    # These have no version in their code. The first two read pip's metadata, and fail to import without it.
    "transformer-engine": metadata.version,
    "lm_eval": metadata.version,
    "apex": metadata.version,
}
