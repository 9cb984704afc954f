"""Load a checkpoint without running what its pickles name.

torch's distributed checkpoints unpickle every entry that is not a tensor, and Transformer Engine unpickles
its FP8 state. Either would call any function that the file asks for.
"""

import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from megatron.core.safe_globals import SafeUnpickler
from torch.distributed.checkpoint import CheckpointException

from ...errors import DirgeoError

TRUST = "--dirgeo-trust-checkpoint"
RECIPES = "transformer_engine.common.recipe"


class _Refused(BaseException):
    """Not an `Exception`, which Megatron would print and follow with an exit status of 0."""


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


@contextmanager
def data_only(folder: Path) -> Iterator[None]:
    """While this lasts, a pickle may hold only tensors, plain data and Megatron's own settings."""
    load = torch.load

    def load_weights(source: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs["weights_only"] = True
        try:
            return load(source, *args, **kwargs)
        except pickle.UnpicklingError as error:
            named = str(error).partition("GLOBAL ")[2].split()
            raise _Refused(named[0] if named else "an object") from None

    def load_fp8_state(data: bytes) -> Any:
        return _RecipeUnpickler(io.BytesIO(data)).load()

    try:
        with mock.patch("torch.load", load_weights), mock.patch("pickle.loads", load_fp8_state):
            yield
    except (_Refused, CheckpointException) as error:
        causes = [cause for cause, _ in error.failures.values()] if hasattr(error, "failures") else [error]
        if not (refused := [cause for cause in causes if isinstance(cause, _Refused)]):
            raise
        raise DirgeoError(
            f"{folder} holds {refused[0]}, which could run code, and was not loaded. If you made this "
            f"checkpoint and nobody else could change it, pass {TRUST}."
        ) from None
