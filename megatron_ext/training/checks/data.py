"""Refuse data on which Megatron would fail late: after loading the model, or in mid-run."""

from collections.abc import Sized
from pathlib import Path

from megatron.training.config import PretrainConfigContainer
from megatron.training.config.dataset_config import DataConfig

from ...errors import DirgeoError
from ..cluster.process_limits import MORE_OPEN_FILES, allow_open_files

OTHER_OPEN_FILES = 128
"""The least that a rank needs beside its data: sockets, devices, logs and the data loader's pipes."""


def check_data(run: PretrainConfigContainer) -> None:
    if run.validation.full_validation and not run.validation.multiple_validation_sets:
        raise DirgeoError(
            "With --full-validation alone, Megatron crashes at its first validation. "
            "Add --multiple-validation-sets, which works with one set too."
        )
    _check_paths(run.data)
    _make_room_for_shards(run.data)


def check_enough_samples(run: PretrainConfigContainer, training: Sized | None, wanted: int | None) -> None:
    """A blend without weights holds one epoch, and Megatron crashes where it ends."""
    if training is None or not wanted or run.validation.skip_train:
        return
    if run.data.dataloader.dataloader_type in (None, "single") and len(training) < wanted:
        raise DirgeoError(
            f"The data has {len(training):,} samples and the run needs {wanted:,}. "
            "Put a weight before each --data-path, which lets Megatron repeat them, or train for less."
        )


def files_held_open(data: DataConfig) -> int:
    """How many files the shards keep open in a rank that finds their indexes in the cache.

    The rank that builds the indexes holds fewer, so a run could start, and then fail to resume.
    """
    if _reads_json(data):
        return 0
    dataset = data.dataset
    if dataset.blend:
        shards, splits = len(dataset.blend[0]), sum(split is not None for split in dataset.split_matrix)
    else:
        shards, splits = sum(len(blend[0]) for blend in dataset.blend_per_split or () if blend), 1
    if dataset.defer_npy_index_mmap:
        splits = 1  # a worker of the data loader maps only the split that it reads
    # One for the .idx, two for a mapped .bin, and three for each split's indexes.
    return shards * (1 + 2 * dataset.mmap_bin_files + 3 * splits)


def _make_room_for_shards(data: DataConfig) -> None:
    files = files_held_open(data)
    if files + OTHER_OPEN_FILES > (limit := allow_open_files(files)):
        raise DirgeoError(
            f"The data's shards keep {files:,} files open, and this process may open {limit:,} in all. "
            f"{MORE_OPEN_FILES} Or preprocess the text into fewer shards."
        )


def _reads_json(data: DataConfig) -> bool:
    """Whether the data is JSON, and not an indexed dataset."""
    is_varlen = data.yields_unpacked_samples() or getattr(data.dataset, "varlen_sbhd_validation", False)
    return data.is_sft() or is_varlen


def _check_paths(data: DataConfig) -> None:
    if _reads_json(data):
        return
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
