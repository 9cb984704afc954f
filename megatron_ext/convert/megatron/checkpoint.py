"""Find a saved iteration, check that its files are there, and read its settings and its edit."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.metadata import Metadata

from ...checkpoints import metadata
from ...checkpoints.locate import iteration_folder, saved_iterations, tracked_folder
from ...checkpoints.record import read_run_config, recorded_edit
from ...errors import DirgeoError
from ...geometry.edit import NONE, Edit

# Older releases' name -> today's.
_RENAMED = {"norm_epsilon": "layernorm_epsilon", "apply_layernorm_1p": "layernorm_zero_centered_gamma"}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    index: Metadata
    arguments: dict[str, Any]
    model_config: dict[str, Any]
    """The `model` section of run_config.yaml, which shows what a script changed after reading its flags."""
    iteration: int | None
    edit: Edit

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint":
        if not (folder / metadata.INDEX).exists() and any(folder.glob("mp_rank_*")):
            raise _other_format(folder)
        index = metadata.read_index(folder)
        metadata.check_indexed_files(folder, index)
        if not (folder / metadata.FORMAT_FILE).exists():
            raise _other_format(folder)
        common = metadata.read_common_state(folder, index)
        if (saved := metadata.arguments_in(common)) is None:
            raise DirgeoError(
                f"{folder} has no saved arguments, so its architecture is unknown. "
                "Load it in Megatron's training script and save it again."
            )
        arguments = {_RENAMED.get(name, name): value for name, value in vars(saved).items()}
        run_config = read_run_config(folder)
        model_config = (run_config or {}).get("model") or {}
        edit = recorded_edit(folder, run_config, lambda: saved) or Edit(NONE)
        return cls(folder, index, arguments, model_config, common.get("iteration") or None, edit)


def find_iteration(path: Path, iteration: int | None) -> Path:
    """`path` is what --save was given, or one iteration's folder."""
    if not path.is_dir():
        raise DirgeoError(f"{path} is not a folder. Give the one that the run's --save named.")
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
    raise DirgeoError(f"{path} holds no Megatron checkpoint. Give the folder that contains iter_*.")


def _other_format(folder: Path) -> DirgeoError:
    return DirgeoError(
        f"{folder} is not in the torch_dist format. Convert it by launching the run again with "
        "--ckpt-convert-format torch_dist --ckpt-convert-save FOLDER."
    )
