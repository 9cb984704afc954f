"""dirgeo's one logger. It prints each warning once, and keeps it for the run's record.

A warning only informs. If a problem would give a wrong result or lose work, dirgeo corrects it or stops with
an error: see `errors`.
"""

import logging
import os
import sys

from .redaction import redacted

_logger = logging.getLogger("dirgeo")
_warnings: list[str] = []


class _Terminal(logging.Handler):
    """Looks up the stream for each line, since launchers and progress bars replace `sys.stderr`."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            print(f"dirgeo: {record.getMessage()}", flush=True)
        else:
            print(f"dirgeo: {record.levelname}: {record.getMessage()}", file=sys.stderr, flush=True)


_logger.addHandler(_Terminal())
_logger.setLevel(logging.INFO)
_logger.propagate = False  # Megatron gives the root logger a handler, which would print each line again


def info(message: str) -> None:
    """Print a line, on the job's first rank."""
    if _is_first_rank():
        _logger.info(redacted(message))


def warn(message: str, *, every_rank: bool = False) -> None:
    """Print a warning once. Pass `every_rank` for what only this rank can know, such as its node's faults."""
    if (message := redacted(message)) in _warnings:
        return
    _warnings.append(message)
    if every_rank or _is_first_rank():
        _logger.warning(message)


def warnings_so_far() -> list[str]:
    return list(_warnings)


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"
