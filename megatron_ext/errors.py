"""Report a user's mistake as a short message, and show its traceback under DIRGEO_DEBUG=1."""

import os
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

_LONGEST_SUMMARY = 400


class DirgeoError(ValueError):
    """A mistake that the user can correct. The message gives the cause and the remedy, in a line or two."""


class Diverged(DirgeoError):
    """Training met a NaN or an infinity. An A/B counts that as a result, and continues its other runs."""


class Refusal(NamedTuple):
    """A reason to stop before training starts."""

    applies: object
    fault: str
    remedy: str


def listed(refusals: Iterable[Refusal]) -> str:
    """Return a line for each refusal that applies."""
    return "\n".join(dict.fromkeys(f"{each.fault}. {each.remedy}." for each in refusals if each.applies))


def refuse_all(refusals: Iterable[Refusal]) -> None:
    """Raise one error that lists every refusal that applies, so that one launch finds them all."""
    if lines := listed(refusals):
        raise DirgeoError(lines)


@contextmanager
def explaining(
    fault: str, remedy: str = "", kinds: tuple[type[Exception], ...] = (Exception,)
) -> Iterator[None]:
    """Turn another library's error into a `DirgeoError` that quotes it between `fault` and `remedy`."""
    try:
        yield
    except DirgeoError:
        raise
    except kinds as error:
        raise DirgeoError(f"{fault}: {summarize(error)}\n{remedy}".rstrip()) from error


def summarize(error: BaseException) -> str:
    """Return another library's message on one line, or its whole traceback under DIRGEO_DEBUG=1."""
    message = " ".join(str(error).split()) or type(error).__name__
    shortened = message if len(message) <= _LONGEST_SUMMARY else f"{message[:_LONGEST_SUMMARY]}..."
    return debug_traceback(error) or shortened


def debug_traceback(error: BaseException) -> str:
    """Return the traceback with all its causes under DIRGEO_DEBUG=1, and otherwise an empty string."""
    if os.environ.get("DIRGEO_DEBUG") != "1":
        return ""
    link: BaseException | None = error
    while link:
        link.__suppress_context__ = False
        link = link.__cause__ or link.__context__
    return "".join(traceback.format_exception(error))
