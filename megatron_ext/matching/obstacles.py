"""Define the error for a model that no family computes, and spell its settings as flags."""

from collections.abc import Iterable
from typing import Any

from ..errors import DirgeoError
from ..settings.setting import flag_of


class NotExportableError(DirgeoError):
    """`obstacle` says the same as the message, in terms of flags and on one line."""

    def __init__(self, message: str, obstacle: str = "") -> None:
        super().__init__(message)
        self.obstacle = obstacle


def as_flag(name: str, value: Any) -> str:
    """Spell a setting as a flag, or as the lack of one."""
    flag = flag_of(name)
    if value is None or isinstance(value, bool):
        return flag if value else f"no {flag}"
    return f"{flag} {' '.join(map(str, value)) if isinstance(value, list | tuple) else value}"


def listed(flags: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(flags))
