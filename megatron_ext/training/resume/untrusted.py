"""Load a checkpoint without running any code that its pickles refer to.

torch's distributed checkpoints unpickle every entry that is not a tensor, and Transformer Engine unpickles
its FP8 state. Either would call any function that the file asks for.
"""

import io
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from megatron.core.rerun_state_machine import Call, Caller
from megatron.core.safe_globals import SafeUnpickler
from torch.distributed.checkpoint import CheckpointException

from ...compat.fixes.checkpoint_hooks import unpickling_with
from ...errors import DirgeoError

_READS_FP8_STATE = "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"
TRUST = "--dirgeo-trust-checkpoint"
RECIPES = "transformer_engine.common.recipe"
SAVED_ON_A_NAN = (Call, Caller)
"""Named tuples of plain data, which Megatron saves and has left off its own allow-list."""


class _Refused(BaseException):
    """Stops an unsafe load. It is not an `Exception`, because Megatron would print that and exit with 0."""


class _RecipeUnpickler(SafeUnpickler):
    """Adds the FP8 recipes that are newer than Megatron's list."""

    def find_class(self, module: str, name: str) -> Any:
        if module == RECIPES:
            kind = getattr(import_module(module), name, None)
            if isinstance(kind, type) and kind.__module__ == module:
                return kind
        try:
            return super().find_class(module, name)
        except pickle.UnpicklingError:
            raise _Refused(f"{module}.{name}") from None


def _load_weights(load: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs["weights_only"] = True
    try:
        return load(source, *args, **kwargs)
    except pickle.UnpicklingError:
        names = []
        with suppress(Exception):  # the name only adds to the refusal, and the file may be malformed
            if hasattr(source, "seek"):
                source.seek(0)
            names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(source))
        raise _Refused(", ".join(names) or "an object") from None


def _load_fp8_state(data: bytes) -> Any:
    return _RecipeUnpickler(io.BytesIO(data)).load()


@contextmanager
def reading_fp8_state() -> Iterator[None]:
    """Let Transformer Engine read its pickled scaling history, without which it cannot resume delayed FP8.

    Use it under `data_only`, which makes that safe, or for a checkpoint that the user trusts.
    """
    is_set = _READS_FP8_STATE in os.environ
    os.environ.setdefault(_READS_FP8_STATE, "1")
    try:
        yield
    finally:
        if not is_set:
            del os.environ[_READS_FP8_STATE]


@contextmanager
def data_only(folder: Path) -> Iterator[None]:
    """Inside this context, a pickle may hold only tensors, plain data and Megatron's own settings."""
    torch.serialization.add_safe_globals(list(SAVED_ON_A_NAN))
    try:
        with unpickling_with(_load_weights, _load_fp8_state):
            yield
    except (_Refused, CheckpointException) as error:
        causes = [cause for cause, _ in error.failures.values()] if hasattr(error, "failures") else [error]
        if not (refused := [cause for cause in causes if isinstance(cause, _Refused)]):
            raise
        raise DirgeoError(
            f"{folder} was not loaded, because it holds {refused[0]}, which could run code. If you made "
            f"this checkpoint and nobody else could change it, pass {TRUST}."
        ) from None
