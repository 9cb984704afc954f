"""Make subclasses of Megatron's classes that have dirgeo's behaviour mixed in."""

from functools import cache


def is_subclass(candidate: object, bases: type | tuple[type, ...]) -> bool:
    """Like `issubclass`, but False for what is not a class, such as a function in a spec's slot."""
    return isinstance(candidate, type) and issubclass(candidate, bases)


@cache
def mixed(mixin: type, base: type) -> type:
    """A subclass of `base` with `mixin` in front. A wrapper would rename the checkpoint keys."""
    if issubclass(mixin, base):
        return mixin
    return type(
        f"Edited{base.__name__.removeprefix('Edited')}", (mixin, base), {"__module__": mixin.__module__}
    )
