"""Mistakes about the data that Megatron would meet late: after loading the model, or in mid-run."""

from collections.abc import Sized
from pathlib import Path

from megatron.training.config import PretrainConfigContainer
from megatron.training.config.dataset_config import DataConfig

from ..geometry.errors import DirgeoError


def check_data(run: PretrainConfigContainer) -> None:
    if run.validation.full_validation and not run.validation.multiple_validation_sets:
        raise DirgeoError(
            "With --full-validation alone, Megatron crashes at its first validation. "
            "Add --multiple-validation-sets, which works with one set too."
        )
    _check_paths(run.data)


def check_enough_samples(run: PretrainConfigContainer, training: Sized | None, wanted: int | None) -> None:
    """A blend without weights holds one epoch, and Megatron crashes where it ends."""
    if training is None or not wanted or run.validation.skip_train:
        return
    if run.data.dataloader.dataloader_type in (None, "single") and len(training) < wanted:
        raise DirgeoError(
            f"The data has {len(training):,} samples and the run needs {wanted:,}. "
            "Put a weight before each --data-path, which lets Megatron repeat them, or train for less."
        )


def _check_paths(data: DataConfig) -> None:
    if (
        data.is_sft()
        or data.yields_unpacked_samples()
        or getattr(data.dataset, "varlen_sbhd_validation", False)
    ):
        return  # these read JSON, not an indexed dataset
    blends = [data.dataset.blend, *(data.dataset.blend_per_split or ())]
    prefixes = [prefix for blend in blends if blend for prefix in blend[0] if "://" not in prefix]
    # The first and last catch a mistyped folder, without thousands of ranks each looking up a whole blend.
    for prefix in prefixes[:1] + prefixes[-1:]:
        for path in (Path(f"{prefix}.idx"), Path(f"{prefix}.bin")):
            if not path.exists():
                raise DirgeoError(
                    f"{path} does not exist. A data path is a prefix without .bin or .idx, such as "
                    "corpus_text_document; `dirgeo preprocess` prints it."
                )
