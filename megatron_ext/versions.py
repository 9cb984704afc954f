"""The versions that a bug report needs, read without importing the packages."""

from importlib.metadata import PackageNotFoundError, version

PACKAGES = (
    "dirgeo",
    "torch",
    "triton",
    "megatron-core",
    "deepspeed",
    "transformer-engine",
    "apex",
    "transformers",
)


def installed_versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {}
    for package in PACKAGES:
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            versions[package] = None
    return versions


def describe_versions() -> str:
    return ", ".join(f"{package} {found}" for package, found in installed_versions().items() if found)
