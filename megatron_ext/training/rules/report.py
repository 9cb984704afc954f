"""Collect the refusals of all stages of a launch, and raise them as one error."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Self

from ...errors import DirgeoError, Refusal, listed


class Refusals:
    """A context manager that raises one `DirgeoError` at its end, if anything was refused.

    An error inside it ends the collection, and what was found until then is still reported.
    """

    def __init__(self) -> None:
        self.messages: list[str] = []
        self._cause: BaseException | None = None

    def add(self, refusals: Iterable[Refusal]) -> None:
        self.messages += listed(refusals).splitlines()

    @contextmanager
    def going_on(self) -> Iterator[None]:
        """Record the refusal that a check raises, and continue. Later stages must not depend on the check."""
        try:
            yield
        except DirgeoError as error:
            self.messages.append(str(error))
            self._cause = error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, DirgeoError):
            self.messages.append(str(error))
        # After a refusal, any other error most likely follows from the refused flags.
        if self.messages and isinstance(error, Exception | None):
            raise DirgeoError("\n".join(dict.fromkeys(self.messages))) from error or self._cause
