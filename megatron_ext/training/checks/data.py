"""Refuse data on which Megatron would fail late: after loading the model, or in mid-run."""

from collections.abc import Iterator, Sequence, Sized
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.training.config import PretrainConfigContainer
from megatron.training.config.dataset_config import DataConfig
from megatron.training.global_vars import get_train_state

from ...errors import DirgeoError, Refusal, refuse_all
from ..cluster.process_limits import MORE_OPEN_FILES, allow_open_files
from ..resume.data_position import position_and_end, recorded_order

SPLITS = ("training", "validation", "test")
OTHER_OPEN_FILES = 128
"""The fewest open files that a rank needs besides its data: sockets, devices, logs and the loader's pipes."""


def check_data(run: PretrainConfigContainer) -> None:
    refuse_all(_validation_rules(run))
    _check_paths(run.data)
    _make_room_for_shards(run.data)


def _validation_rules(run: PretrainConfigContainer) -> Iterator[Refusal]:
    validation, data = run.validation, run.data.dataset
    yield Refusal(
        validation.full_validation and not validation.multiple_validation_sets,
        "With --full-validation alone, Megatron crashes at its first validation",
        "Add --multiple-validation-sets, which works with one set too",
    )
    yield Refusal(
        validation.multiple_validation_sets and not (validation.full_validation or validation.skip_train),
        "Megatron supports --multiple-validation-sets only with --full-validation",
        "Add --full-validation, or drop --multiple-validation-sets to blend the sets",
    )
    training, valid, _ = data.blend_per_split or data.split_matrix or [True] * len(SPLITS)
    flags = "--train-data-path", "--valid-data-path"
    remedies = [f"Pass {flag}" if data.blend_per_split else "Set a share for it in --split" for flag in flags]
    yield Refusal(not (training or validation.skip_train), "The run has no training data", remedies[0])
    yield Refusal(
        not valid and (validation.eval_iters or validation.full_validation),
        "The run has no validation data, and would crash at its first validation",
        f"{remedies[1]}, or --eval-iters 0",
    )


def samples_to_build(
    run: PretrainConfigContainer, counts: Sequence[int], repeats_validation: bool
) -> list[int]:
    """Return how many samples to build for each split. The training count comes from the recorded order.

    Megatron counts validation samples too low after a change of flags, or a late first validation.
    """
    if order := recorded_order():
        counts = [order.size, *counts[1:]]
    validation, state = run.validation, get_train_state()
    if validation.skip_train or validation.full_validation or repeats_validation:
        return list(counts)
    steps = range(max(state.iteration + 1, validation.start_eval_at_iter or 0), run.train.train_iters + 1)
    interval = validation.eval_interval
    rounds = 1 + (steps.stop - 1) // interval - (steps.start - 1) // interval if interval and steps else 1
    needed = state.consumed_valid_samples + rounds * validation.eval_iters * validation.eval_global_batch_size
    # Even a loader that is never read must have a sample left.
    return [counts[0], max(counts[1], needed + (needed == state.consumed_valid_samples > 0)), counts[2]]


def check_enough_samples(
    run: PretrainConfigContainer, datasets: Sequence[Any], counts: Sequence[int]
) -> None:
    """Refuse a dataset that has fewer samples than the run needs.

    A blend without weights holds one epoch, and Megatron crashes where it ends. Only some ranks have the
    datasets, and all ranks must stop together.
    """
    faults: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(faults, _shortage(run, datasets, counts))
    if fault := next(filter(None, faults), None):
        raise DirgeoError(fault)


def _shortage(run: PretrainConfigContainer, datasets: Sequence[Any], counts: Sequence[int]) -> str | None:
    wanted = [0 if run.validation.skip_train else position_and_end()[1], *counts[1:]]
    if run.data.dataloader.dataloader_type not in (None, "single"):  # it repeats, but needs a batch
        wanted = [min(count or 0, run.train.global_batch_size) for count in wanted]
    for name, dataset, count in zip(SPLITS, datasets, wanted, strict=True):
        if count and isinstance(dataset, Sized) and not isinstance(dataset, list) and len(dataset) < count:
            remedy = "Put a weight before each --data-path, which lets Megatron repeat them, or " + (
                "shorten the run" if name == SPLITS[0] else "lower --eval-iters"
            )
            if name == SPLITS[0] and len(dataset) >= counts[0]:
                remedy = "The batch size has changed. Restore it, or use --step-batch-size-schedule"
            elif name == SPLITS[0] and len(dataset) >= count - position_and_end()[0]:
                step = get_train_state().iteration
                remedy = (
                    f"If the data is new, add {step} to --phase-transition-iterations, so that it is read "
                    "from its start"
                )
            return f"The {name} data has {len(dataset):,} samples and the run needs {count:,}. {remedy}."
    return None


def local_prefixes(data: DataConfig) -> list[str]:
    """Return each indexed dataset that is not in object storage, once."""
    if _reads_json(data):
        return []
    blends = [data.dataset.blend, *(data.dataset.blend_per_split or ())]
    return list(dict.fromkeys(p for blend in blends if blend for p in blend[0] if "://" not in p))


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
            f"The data's shards need {files:,} open files, but this process has a limit of {limit:,} open "
            f"files. {MORE_OPEN_FILES} Or preprocess the text into fewer shards."
        )


def _reads_json(data: DataConfig) -> bool:
    """Whether the data is JSON, and not an indexed dataset."""
    is_varlen = data.yields_unpacked_samples() or getattr(data.dataset, "varlen_sbhd_validation", False)
    return data.is_sft() or is_varlen


def _check_paths(data: DataConfig) -> None:
    prefixes = local_prefixes(data)
    # The first and last paths are enough to catch a mistyped folder. Otherwise thousands of ranks would each
    # look up every path of the blend.
    for prefix in prefixes[:1] + prefixes[-1:]:
        check_prefix(prefix)


def check_prefix(prefix: str) -> None:
    for path in (Path(f"{prefix}.idx"), Path(f"{prefix}.bin")):
        if not path.exists():
            raise DirgeoError(
                f"{path} does not exist. A data path is a prefix without .bin or .idx, such as "
                "corpus_text_document; `dirgeo preprocess` prints it."
            )
