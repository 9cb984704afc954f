"""Turn Megatron's own rejection of a run into a short message."""

import linecache
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..errors import DirgeoError
from ..settings.setting import flag_of

_REJECTIONS = (AssertionError, ValueError, NotImplementedError, RuntimeError, ImportError)


@contextmanager
def as_users_mistake(
    has_trained: Callable[[], bool] = lambda: False, fault: str = "Megatron refuses these flags"
) -> Iterator[None]:
    """Shorten what a `raise` or an `assert` in Megatron says before the first step has ended.

    Any other error is a bug or a fault of the machine, and keeps its traceback.
    """
    try:
        yield
    except _REJECTIONS as error:
        *_, (frame, number) = traceback.walk_tb(error.__traceback__)
        module = frame.f_globals.get("__name__", "")
        line = linecache.getline(frame.f_code.co_filename, number).strip()
        # torch's C++ raises RuntimeError too, from Megatron's frames, and that is a fault of the machine.
        is_deliberate = isinstance(error, AssertionError | ValueError) or line.startswith("raise")
        if has_trained() or not (module.startswith("megatron.") and is_deliberate):
            raise
        # Many of its assertions have no message, and then their code says what is wrong.
        missing = re.fullmatch(r"assert args\.(\w+) is not None", line)
        reason = str(error) or f"it needs {flag_of(missing[1]) if missing else line.removeprefix('assert ')}"
        raise DirgeoError(f"{fault}: {reason}") from error
