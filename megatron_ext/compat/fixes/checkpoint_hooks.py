"""Add hooks for dirgeo's checks and records to Megatron's loading and saving of a checkpoint."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing
from megatron.training import checkpointing, training

from ..patching import patched, wrap

type State = dict[str, Any]


def around_loading(wrapper: Callable[..., Any]) -> None:
    """Have the training loop call `wrapper` with `load_checkpoint` and its arguments.

    Upstream: Megatron has no callback for a load.
    """
    wrap(training, "load_checkpoint")(wrapper)


def around_saving(wrapper: Callable[..., Any]) -> None:
    """Have the training loop call `wrapper` with `save_checkpoint` and its arguments.

    Upstream: Megatron has no callback before a save, and none that can change where it writes.
    """
    wrap(training, "save_checkpoint")(wrapper)


def before_saving(callback: Callable[[list[torch.nn.Module]], None]) -> None:
    """Call `callback` with the model's chunks, before Megatron copies its arguments into a checkpoint.

    Upstream: Megatron has no callback before a save.
    """

    @wrap(checkpointing, "generate_state_dict")
    def generate(original: Any, args: Any, model: Any, *others: Any, **options: Any) -> State:
        callback(model)
        return original(args, model, *others, **options)


def around_writing_the_config(context: Callable[[Path], AbstractContextManager[None]]) -> None:
    """Write a checkpoint's run_config.yaml inside `context`, which is given that file's path.

    Upstream: Megatron writes the run's config as it stands, with no way to add what only this save has.
    """

    from megatron.training.config import PretrainConfigContainer  # older releases of Megatron lack it

    @wrap(PretrainConfigContainer, "to_yaml")
    def write(original: Any, config: Any, path: str, **options: Any) -> None:
        with context(Path(path)):
            original(config, path, **options)


@contextmanager
def watching_reads(
    on_request: Callable[[State], None], on_state: Callable[[State, Path | None, bool], None]
) -> Iterator[None]:
    """Call `on_request` before the tensors of a torch_dist checkpoint are read, and `on_state` after a read.

    Megatron reads twice: first the common state alone, and then everything. `on_state` is given the state,
    the iteration folder (None for a node-local checkpoint), and whether this is the second read.

    Upstream: Megatron has no callback between building its request and reading it, or between reading the
    state and handing it to the optimizer. Nor does it return which checkpoint it has read.
    """
    load_tensors, load_state = dist_checkpointing.load, checkpointing._load_base_checkpoint

    def watched_tensors(request: State, *args: Any, **kwargs: Any) -> Any:
        on_request(request)
        return load_tensors(request, *args, **kwargs)

    def watched_state(*args: Any, **kwargs: Any) -> Any:
        state, name, _, kind = result = load_state(*args, **kwargs)
        if state is not None:
            kinds = checkpointing.CheckpointType
            folder = None if kind == kinds.LOCAL else Path(name)
            if folder and kind == kinds.LEGACY:  # the path is one rank's file
                folder = folder.parents[1]
            on_state(state, folder, not kwargs.get("rank0"))
        return result

    with (
        patched(dist_checkpointing, load=watched_tensors),
        patched(checkpointing, _load_base_checkpoint=watched_state),
    ):
        yield


@contextmanager
def unpickling_with(load_archive: Callable[..., Any], load_bytes: Callable[[bytes], Any]) -> Iterator[None]:
    """Replace `torch.load` by `load_archive`, and `pickle.loads` by `load_bytes`.

    `load_archive` gets the original `torch.load` as its first argument.

    Upstream: torch's distributed checkpoints and Transformer Engine unpickle whatever a checkpoint names,
    and neither takes an unpickler as an argument.
    """
    with patched(torch, load=partial(load_archive, torch.load)), patched(pickle, loads=load_bytes):
        yield
