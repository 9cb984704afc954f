"""Fix how Megatron writes and reads checkpoints."""

import io
import os
import pickle
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import torch
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_inplace
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.serialization import load_sharded_metadata
from megatron.core.msc_utils import MultiStorageClientFeature
from megatron.core.rerun_state_machine import RerunState, RerunStateMachine
from megatron.training import checkpointing

from ...checkpoints.locate import (
    STATE_TRACKER,
    TEXT_TRACKER,
    iteration_folder,
    iteration_of,
    saved_iterations,
    tracked_folder,
)
from ...errors import Diverged
from ...files import staged
from ..patching import patch, wrap

FUSED_NAMES = {
    ".pre_mlp_layernorm.": ".mlp.linear_fc1.layer_norm_",
    ".q_layernorm.": ".linear_q_up_proj.layer_norm_",
    ".kv_layernorm.": ".linear_kv_up_proj.layer_norm_",
}


def translate_backend_keys() -> None:
    """Let each backend load the other's checkpoints.

    Upstream: Megatron does so only for a plain dense layer. Transformer Engine's norms ask for an
    `_extra_state` entry, which holds nothing but FP8 scaling history and which torch's do not save. That
    includes the final norm, which is Transformer Engine's wherever it is installed. Some norms also have two
    names: their own, and the one they have when fused into a linear layer.
    """

    @wrap(checkpointing, "remap_sharded_state_dict_for_load")
    def remap_both_ways(
        remap: Any, models: Any, request: Any, folder: str, sharded_strategy: Any = None
    ) -> None:
        remap(models, request, folder, sharded_strategy=sharded_strategy)
        stored = {entry.key for entry in load_sharded_metadata(folder, sharded_strategy).values()}
        dict_list_map_inplace(lambda entry: _as_stored(entry, stored), request)


def _as_stored(entry: Any, stored: set[str]) -> Any:
    if not isinstance(entry, ShardedObject | ShardedTensor) or entry.key in stored:
        return entry
    if isinstance(entry, ShardedObject) and entry.key.endswith("_extra_state"):
        return LocalNonpersistentObject(entry.data)  # the module keeps the state that it was built with
    for own, fused in FUSED_NAMES.items():
        for key in (entry.key.replace(own, fused), entry.key.replace(fused, own)):
            if key in stored:
                return replace(entry, key=key)
    return entry


def pickle_tensors_as_zip() -> None:
    """Keep pickled tensors readable, by pickling storages in the zip format.

    Restoring torch's own reader would let a checkpoint's index run code, because Megatron's allow-list
    accepts that reader by name.

    Upstream: torch pickles a storage in its legacy format. Megatron replaces the reader with one that takes
    weights only, and under that limit recent releases of torch refuse the legacy format. So whatever sends a
    tensor through pickle crashes, often at the first save or resume: fp16's loss scale, FP8's scaling
    history, --data-parallel-random-init and --ckpt-fully-parallel-load.
    """
    try:
        pickle.loads(pickle.dumps(torch.zeros(1)))
    except pickle.UnpicklingError:
        for kind in (torch.storage.TypedStorage, torch.storage._StorageBase):
            patch(kind, __reduce__=_as_zip)


def _as_zip(storage: Any) -> tuple[Any, ...]:
    torch.save(storage, archive := io.BytesIO())
    return torch.storage._load_from_bytes, (archive.getvalue(),)


def replace_trackers_by_rename() -> None:
    """Replace Megatron's two tracker files by rename at the end of a save.

    Upstream: Megatron rewrites them in place. A kill or a full disk at that moment leaves them empty, and
    then no checkpoint in the folder resumes.
    """
    storage = checkpointing.maybe_msc

    def open_file(path: str, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if mode == "w" and _is_local_tracker(path):
            return _replacing(Path(path), mode)
        return storage.open(path, mode, *args, **kwargs)

    def copy(source: str, target: str) -> Any:
        if not _is_local_tracker(target):
            return shutil.copy(source, target)
        with _replacing(Path(target), "wb") as file:
            file.write(Path(source).read_bytes())
        return target

    patch(
        checkpointing, maybe_msc=_Overriding(storage, open=open_file), shutil=_Overriding(shutil, copy=copy)
    )


def keep_the_tracked_checkpoint() -> None:
    """Never delete the checkpoint that a tracker file points to.

    A non-persistent checkpoint is deleted only if it is older than the last complete checkpoint.

    Upstream: before a non-persistent save, Megatron keeps the folder with the highest step, even if its save
    was killed or is still under way, and deletes the only whole one. After such a save,
    --save-retain-interval deletes the persistent checkpoint of the previous step, even if that is the latest.
    """

    def delete_older(save_dir: str, leave_ckpt_num: int = 1, do_async: bool = False) -> None:
        root = Path(save_dir)
        if (torch.distributed.is_initialized() and torch.distributed.get_rank()) or not (
            whole := tracked_folder(root)
        ):
            return
        older = [
            iteration_folder(root, step) for step in saved_iterations(root) if step < iteration_of(whole)
        ]
        deleting = threading.Thread(target=lambda: [shutil.rmtree(x, ignore_errors=True) for x in older])
        deleting.start()
        if not do_async:
            deleting.join()

    patch(checkpointing, cleanup_old_non_persistent_checkpoint=delete_older)

    @wrap(checkpointing, "_async_delete_checkpoint_impl")
    def unless_tracked(delete: Any, root: str, step: int, *others: Any) -> None:
        if (folder := iteration_folder(Path(root), step)).is_dir() and folder != tracked_folder(Path(root)):
            delete(root, step, *others)


def check_the_first_step() -> None:
    """Stop at a NaN in a launch's first step, and save nothing.

    Upstream: Megatron leaves that step unchecked, since it could not save yet. The NaN then reaches the
    weights, which it saves at the next step as the latest checkpoint. That can delete the last sound one.
    """

    @wrap(RerunStateMachine, "validate_result")
    def validate(
        original: Any, machine: Any, result: Any, rejection_func: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(machine, result, rejection_func, *args, **kwargs)
        is_unchecked = machine.state is RerunState.INITIAL_RUN and not machine.first_iteration_complete
        if is_unchecked and kwargs.get("fatal", True) and rejection_func(result):
            raise Diverged(
                f"The first step of this launch has {kwargs.get('message', 'found a NaN')}, so nothing was "
                "saved. If this happens again, resume from an earlier checkpoint or with a lower --lr."
            )


def _is_local_tracker(path: str) -> bool:
    return Path(path).name in (TEXT_TRACKER, STATE_TRACKER) and not MultiStorageClientFeature.is_enabled()


@contextmanager
def _replacing(path: Path, mode: str) -> Iterator[IO[Any]]:
    with staged(path, overwrite=True) as draft, draft.open(mode) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


class _Overriding:
    """A module as one importer sees it, with some names replaced."""

    def __init__(self, module: object, **replacements: Any) -> None:
        vars(self).update(replacements, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


PATCHES = [
    translate_backend_keys,
    pickle_tensors_as_zip,
    replace_trackers_by_rename,
    keep_the_tracked_checkpoint,
    check_the_first_step,
]
