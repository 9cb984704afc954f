"""Pass a value from one hook to a later one, in any thread and inside a compiled graph."""

import threading
from typing import Any

import torch


class _PerThread(threading.local):
    value: Any = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


class Handover:
    """Servers and DataParallel run one model in several threads, so each thread has its own value.

    torch.compile loses writes to a thread's storage, but follows plain attributes. After a graph break, one
    hook can be compiled while the other is not, so each side can also read what the other left.
    """

    def __init__(self) -> None:
        self._own = _PerThread()
        self._from_eager: Any = None
        self._from_compiled: Any = None

    def put(self, value: Any) -> None:
        if torch.compiler.is_compiling():
            self._from_compiled = value
        else:
            self._own.value = self._from_eager = value

    def take(self) -> Any:
        """Return the value and forget it, or return None if there is none."""
        value, self._from_compiled = self._from_compiled, None
        if not torch.compiler.is_compiling():
            value, self._own.value = self._own.value if value is None else value, None
        elif value is None:
            value = self._from_eager
        else:
            return value
        self._from_eager = None
        return value
