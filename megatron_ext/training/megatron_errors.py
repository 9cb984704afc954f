"""Turn Megatron's own rejection of a run into a short message."""

import dis
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..errors import DirgeoError

_REJECTIONS = (AssertionError, ValueError, NotImplementedError, RuntimeError, ImportError)


@contextmanager
def as_users_mistake(has_trained: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Shorten what a `raise` or an `assert` in Megatron says before the first step has ended.

    Any other error is a bug or a fault of the machine, and keeps its traceback.
    """
    try:
        yield
    except _REJECTIONS as error:
        place = error.__traceback__
        while place and place.tb_next:
            place = place.tb_next
        module = place.tb_frame.f_globals.get("__name__", "") if place else ""
        if has_trained() or place is None or not module.startswith("megatron."):
            raise
        is_deliberate = dis.opname[place.tb_frame.f_code.co_code[place.tb_lasti]] == "RAISE_VARARGS"
        if not (is_deliberate or isinstance(error, ValueError)):
            raise
        # Many of its assertions have no message, and then their code says what is wrong.
        reason = str(error) or f"it needs {traceback.extract_tb(place)[-1].line}"
        raise DirgeoError(
            f"Megatron refuses these flags: {reason.replace('needs assert', 'needs')}"
        ) from None
