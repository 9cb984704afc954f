"""Find a saved iteration, check that its files are there, and read its settings and its edit."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex

from ...checkpoints import metadata
from ...checkpoints.locate import iteration_folder, save_folder, saved_iterations, tracked_folder
from ...checkpoints.origin import Origin, recorded_origin
from ...checkpoints.record import recorded_edit, recorded_ramp
from ...checkpoints.run_config import read_run_config
from ...errors import DirgeoError
from ...geometry.edit import NONE, Edit
from ...geometry.ramp import Ramp
from ...matching.obstacles import fsdp_obstacle
from ...settings.retired import in_todays_terms
from .bridge import in_megatrons_terms, is_from_bridge

CONVERTED = "torch_dist"  # the folder that --ckpt-convert-format makes inside --ckpt-convert-save


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    index: Metadata
    arguments: dict[str, Any]
    model_config: dict[str, Any]
    """The `model` section of run_config.yaml, which shows what a script changed after reading its flags."""
    iteration: int | None
    edit: Edit
    origin: Origin | None
    ramp: Ramp | None
    fsdp_prefix: str | None = None
    """What Megatron-FSDP has put before each weight's key. `index` has the keys without it."""

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint":
        if not (folder / metadata.INDEX).exists() and any(folder.glob("mp_rank_*")):
            raise _other_format(folder)
        index = metadata.read_index(folder)
        metadata.check_indexed_files(folder, index)
        common, prefix = metadata.read_common_state(folder, index), None
        if not (folder / metadata.FORMAT_FILE).exists():
            if not getattr(common.get("args"), "use_megatron_fsdp", False):
                raise _other_format(folder)
            if obstacle := fsdp_obstacle(vars(common["args"])):
                raise DirgeoError(f"{folder} cannot be exported: {obstacle}.")
            index, prefix = _without_fsdp_prefix(index)
        saved, run_config = metadata.arguments_in(common), read_run_config(folder)
        if run_config and is_from_bridge(run_config):
            arguments, model_config = in_megatrons_terms(run_config)
        elif saved is not None:
            arguments, model_config = in_todays_terms(vars(saved)), (run_config or {}).get("model") or {}
        else:
            raise DirgeoError(
                f"{folder} has no saved arguments, so its architecture is unknown. "
                "Load it in Megatron's training script and save it again."
            )
        if arguments.get("multi_latent_attention"):
            # Older releases never gave a norm to a query that has no rank.
            names = {key.partition(".linear_q_proj.")[2] for key in index.state_dict_metadata}
            arguments["dirgeo_no_query_norm"] = "weight" in names and "layer_norm_weight" not in names
        edit = recorded_edit(folder, run_config, lambda: saved) or Edit(NONE)
        origin = recorded_origin(run_config, lambda: saved)
        ramp = recorded_ramp(run_config, lambda: saved)
        return cls(
            folder,
            index,
            arguments,
            model_config,
            common.get("iteration") or None,
            edit,
            origin,
            ramp,
            prefix,
        )


def _without_fsdp_prefix(index: Metadata) -> tuple[Metadata, str]:
    """Return an index of only the weights, without Megatron-FSDP's wrapper prefix, and that prefix."""
    prefix = next(
        found[0] for key in index.state_dict_metadata if (found := re.match(r"model(\.module)*\.", key))
    )
    entries = {
        k.removeprefix(prefix): x for k, x in index.state_dict_metadata.items() if k.startswith(prefix)
    }
    places = {MetadataIndex(k.fqn.removeprefix(prefix), k.offset): x for k, x in index.storage_data.items()}
    return Metadata(entries, storage_data=places), prefix


def find_iteration(path: Path, iteration: int | None) -> Path:
    """Find the iteration's folder. `path` is that folder, a run's folder, --save or --ckpt-convert-save."""
    if not path.is_dir():
        raise DirgeoError(f"{path} is not a folder. Pass the run's --save folder.")
    path = save_folder(path)
    if (path / CONVERTED).is_dir() and not _holds_torch_dist(path, iteration):
        path /= CONVERTED
    found = ", ".join(map(str, saved_iterations(path)[-10:]))
    if iteration is not None:
        if not (folder := iteration_folder(path, iteration)).is_dir():
            raise DirgeoError(f"{path} has no iteration {iteration}. Found: {found or 'none'}.")
        return folder
    if (tracked := tracked_folder(path)) is not None:
        return tracked
    if found:
        raise DirgeoError(
            f"{path} has no tracker file to say which save finished last. "
            f"Choose one with --iteration (found: {found})."
        )
    if any(any(path.glob(pattern)) for pattern in (metadata.INDEX, "*.distcp", "mp_rank_*")):
        return path
    if (path / "config.json").exists():
        raise DirgeoError(f"{path} is a Hugging Face model. `dirgeo import` converts it for Megatron.")
    raise DirgeoError(f"{path} holds no Megatron checkpoint. Pass the folder that contains iter_*.")


def _holds_torch_dist(path: Path, iteration: int | None) -> bool:
    """Return whether `path` itself has the iteration as torch_dist. A converted copy may be in there too."""
    folder = tracked_folder(path) if iteration is None else iteration_folder(path, iteration)
    return folder is not None and (folder / metadata.FORMAT_FILE).exists()


def _other_format(folder: Path) -> DirgeoError:
    return DirgeoError(
        f"{folder} is not in the torch_dist format. Launch the run again with its own flags and --load "
        f"{shlex.quote(str(folder.parent))}{_step_flag(folder)} --ckpt-convert-format torch_dist "
        "--ckpt-convert-save FOLDER. That launch converts the checkpoint and stops. Then export FOLDER."
    )


def _step_flag(folder: Path) -> str:
    number = folder.name.removeprefix("iter_")
    return f" --ckpt-step {int(number)}" if number.isdecimal() else ""
