"""Patch another library, and report the missing name if the target of a patch has moved."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from ..errors import DirgeoError
from ..versions import version_of


def patch(target: object, **replacements: Any) -> None:
    """Replace attributes that `target` already has. Setting a renamed one would silently patch nothing."""
    for name in replacements:
        _original(target, name)
    for name, replacement in replacements.items():
        setattr(target, name, replacement)


@contextmanager
def patched(target: object, **replacements: Any) -> Iterator[None]:
    """The same as `patch`, until the block ends."""
    own = {name: vars(target)[name] for name in replacements if name in vars(target)}
    patch(target, **replacements)
    try:
        yield
    finally:
        for name in replacements:
            if name in own:
                setattr(target, name, own[name])
            else:  # it came from a class
                delattr(target, name)


def wrap(target: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a function by the decorated one, which is given the original as its first argument."""
    original = _original(target, name)

    def install(wrapper: Callable[..., Any]) -> None:
        setattr(target, name, wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

    return install


def require_version(package: str, *supported: str) -> None:
    """Refuse to patch a release that the patch was not written for. "1.2" stands for every 1.2.x."""
    installed = (version_of(package) or "none").partition("+")[0]
    if not any(installed == prefix or installed.startswith(f"{prefix}.") for prefix in supported):
        raise DirgeoError(
            f"dirgeo supports {package} {' and '.join(supported)}, and {installed} is installed. "
            f"Run `pip install '{package}=={supported[-1]}.*'`, and take any other copy off PYTHONPATH."
        )


def _original(target: object, name: str) -> Any:
    if not hasattr(target, name):
        owner = getattr(target, "__name__", type(target).__name__)
        raise DirgeoError(
            f"dirgeo patches {owner}.{name}, but the installed release of that library does not have it. "
            "Install the versions in dirgeo's constraints.txt."
        )
    return getattr(target, name)
