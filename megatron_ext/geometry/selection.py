"""Choose layers or heads with 0-based indices and Python slices: "1:", "-4:", "0,2,8:12"."""

from collections.abc import Iterable

from ..errors import DirgeoError

ALL = "all"


def normalise(selection: str | int | Iterable[int] | None, what: str) -> str:
    """The text form of `selection`, checked for syntax."""
    if selection is None:
        return ALL
    if not isinstance(selection, str):
        selection = ",".join(map(str, selection)) if isinstance(selection, Iterable) else str(selection)
    text = ",".join(part.strip() for part in selection.split(","))
    if text in (ALL, ":"):
        return ALL
    for part in text.split(","):
        _parse(part, text, what)
    return text


def resolve(selection: str, count: int, what: str) -> tuple[int, ...]:
    """The sorted indices that `selection` picks out of `count`."""
    everything = range(count)
    if selection == ALL:
        return tuple(everything)
    chosen: set[int] = set()
    for part in selection.split(","):
        index = _parse(part, selection, what)
        if isinstance(index, int):
            index = slice(index, index + 1 or None) if index >= -count else slice(0)
        if not everything[index]:
            raise DirgeoError(
                f"{what} {selection!r}: {part!r} selects none of the model's {count} {what}. "
                f"Indices run from 0 to {count - 1}."
            )
        chosen.update(everything[index])
    return tuple(sorted(chosen))


def _parse(part: str, selection: str, what: str) -> int | slice:
    try:
        if ":" not in part:
            return int(part)
        index = slice(*(int(bound) if bound else None for bound in part.split(":")))
        index.indices(0)  # raises on a step of zero
    except (TypeError, ValueError):
        raise DirgeoError(
            f"{what} {selection!r}: cannot read {part!r}. "
            'Use 0-based indices and Python slices, such as "1:", "-4:" or "0,2,8:12".'
        ) from None
    return index
