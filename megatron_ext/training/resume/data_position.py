"""Make a resumed run continue the data where it stopped, even if the run has been made longer."""

import hashlib
import math
from argparse import Namespace
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from itertools import count
from pathlib import Path, PurePath
from typing import Any

import numpy
import torch
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.blended_megatron_dataset_config import parse_and_normalize_split
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.utils import normalize
from megatron.training import get_args, get_run_config, training
from megatron.training.global_vars import get_train_state
from megatron.training.state import TrainState

from .data_order import ORDER_KEY, Break, Cursor, DataOrder, Shard, go_on
from .start import Start

_DIGEST_PLACES, _DIGEST_BYTES = 8, 512
_DATASET_SETTINGS = ("blend", "blend_per_split", "split", "random_seed", "sequence_length")


def read_shard(prefix: str, index: Any, split: str | None) -> Shard:
    """Describe a shard by a few places in its files, so that the time does not grow with its size."""
    lengths, pointers = index.sequence_lengths, index.sequence_pointers

    def tokens_before(document: int) -> int:
        last = document - 1
        return int(pointers[last]) // index.dtype_size + int(lengths[last]) if document else 0

    digest = hashlib.sha256(f"{len(lengths)} {tokens_before(len(lengths))}".encode())
    with Path(f"{prefix}.bin").open("rb", buffering=0) as stream:
        for document in numpy.linspace(0, len(lengths) - 1, _DIGEST_PLACES, dtype=int):
            stream.seek(pointers[document])
            digest.update(pointers[document].tobytes() + stream.read(_DIGEST_BYTES))
    share = parse_and_normalize_split(split)[0] if split else 1
    return Shard(prefix, digest.hexdigest()[:16], tokens_before(round(share * len(lengths))))


def planned_state(start: Start | None, args: Namespace) -> TrainState:
    """Return the counts of steps and samples that Megatron will have once it has loaded `start`."""
    if start is None:
        return TrainState()
    samples = 0 if start.finetune else start.samples
    if args.override_ckpt_iteration is not None:
        samples = start.resumes_after * args.global_batch_size
    return TrainState(iteration=start.resumes_after, consumed_train_samples=samples)


def count_remaining_steps(state: TrainState) -> None:
    """End a run of --train-samples at its last sample. Megatron counts every step at the new batch size."""
    train, args = get_run_config().train, get_args()
    is_skipping = train.step_batch_size_schedule or train.decrease_batch_size_if_needed
    if args.train_samples and state.iteration and state.consumed_train_samples and not is_skipping:
        left = max(args.train_samples - state.consumed_train_samples, 0)
        train.train_iters = state.iteration + left // train.global_batch_size


def plan_order(
    shards: Mapping[str, Shard], start: Start | None, state: TrainState
) -> tuple[DataOrder | None, DataOrder | None, Break | None]:
    """Return the saved order of the samples, this launch's order, and any break between them."""
    run, args = get_run_config(), get_args()
    if run.validation.skip_train or run.data.is_sft() or args.use_varlen_dataset:
        return None, None, None
    position, end = position_and_end(state)
    size = _samples_of_phase(state)
    settings = vars(run.data.dataset) | vars(run.data.dataloader) | {"args": args}
    is_cyclic = run.data.dataloader.dataloader_type == "cyclic"
    order = _order(
        settings, shards, size if is_cyclic else max(size, end), state.consumed_train_samples - position
    )
    if order and not order.repeats_shards and not is_cyclic:
        order = replace(order, size=max(order.size, position + 1))  # a finished run needs a sample left
    if order is None or start is None or start.finetune:
        return None, order, None
    stored = getattr(start.arguments, ORDER_KEY, None)
    if (saved := DataOrder.from_dict(stored) if stored else _order_from_settings(start, order)) is None:
        return None, order, None
    cursors = Cursor(saved, start.samples - saved.phase_start), Cursor(order, position)
    return saved, *go_on(*cursors, max(end - position, 0))


def position_and_end(state: TrainState | None = None) -> tuple[int, int]:
    """Where the loader starts and where it will stop, in samples from the start of this phase."""
    train, state = get_run_config().train, state or get_train_state()
    size = _samples_of_phase(state)
    if transitions := get_args().phase_transition_iterations:
        first = max(step for step in (0, *transitions) if step <= state.iteration)
        return (state.iteration - first) * train.global_batch_size, size
    position = state.consumed_train_samples
    if train.step_batch_size_schedule:
        return position, size
    # Count from the current position, since the earlier steps may have had another batch size.
    end = position + max(train.train_iters - state.iteration, 0) * train.global_batch_size
    return position, min(end, train.train_samples + train.global_batch_size) if train.train_samples else end


def _samples_of_phase(state: TrainState) -> int:
    run, transitions = get_run_config(), get_args().phase_transition_iterations
    counts = training.calculate_train_valid_test_num_samples(
        run.train, run.validation, phase_transition_iterations=transitions, iteration=state.iteration
    )
    return int(counts[0])


def _training_blend(settings: Mapping[str, Any]) -> tuple[Sequence[str], Sequence[float] | None]:
    if settings["blend"]:
        return settings["blend"]
    paths, weights = (settings["blend_per_split"] or [None])[0] or ((), None)
    return paths, weights if len(paths) > 1 else None


def _order(
    settings: Mapping[str, Any], shards: Mapping[str, Shard], size: int, phase_start: int
) -> DataOrder | None:
    """Return the order of the samples, or None for mock data.

    `settings` has the settings of the dataset and of the loader, and the `args`.
    """
    (paths, weights), args = _training_blend(settings), settings["args"]
    if not paths:
        return None
    sampler = args.micro_batch_size, args.data_parallel_size, settings["data_sharding"]
    return DataOrder(
        tuple(shards.get(path, Shard(path)) for path in paths),
        tuple(map(float, weights)) if weights else None,
        settings["split"] if settings["blend"] else None,
        settings["random_seed"],
        settings["sequence_length"],
        size,
        settings["mid_level_dataset_surplus"],
        sampler if settings["dataloader_type"] == "cyclic" else None,
        phase_start,
    )


def _order_from_settings(start: Start, now: DataOrder) -> DataOrder | None:
    """Work out the order of a checkpoint from plain Megatron or from release 0.1, which do not record it."""
    data, args = (start.run_config or {}).get("data") or {}, start.arguments
    if args is None or not set(_DATASET_SETTINGS) <= (data.get("dataset") or {}).keys():
        return None
    settings, train = data["dataset"] | data["dataloader"] | {"args": args}, (start.run_config or {})["train"]
    batch, transitions = train["global_batch_size"], args.phase_transition_iterations or ()
    first = max((step for step in transitions if step < start.step), default=0) * batch
    ends = [step * batch for step in transitions if step >= start.step]
    last = min(ends, default=train["train_samples"] or train["train_iters"] * batch)
    current, shards = {shard.path: shard for shard in now.shards}, {}
    split = settings["split"] if settings["blend"] else None
    for place, path in enumerate(_training_blend(settings)[0]):
        if path in current and split == now.split:
            shards[path] = current[path]
        elif Path(f"{path}.idx").exists() and Path(f"{path}.bin").exists():
            shards[path] = read_shard(path, IndexedDataset(path, mmap=False).index, split)
        elif place < len(now.shards) and PurePath(now.shards[place].path).name == PurePath(path).name:
            shards[path] = now.shards[place]  # it has moved
    return _order(settings, shards, last - first, first)


def recorded_order() -> DataOrder | None:
    stored = getattr(get_args(), ORDER_KEY, None)
    return DataOrder.from_dict(stored) if stored else None


def lengthened(dataset: Any) -> Any:
    """Extend the training data, which was built for the saved order, to the end of this run."""
    order = recorded_order()
    if order is None or order.cyclic or not (order.repeats_shards or order.outgrows_blend):
        return dataset
    position, end = position_and_end()
    size = max(end, position + 1)  # even a loader that is never read must have a sample left
    return with_more_epochs(dataset, order, size) if size > order.size or order.outgrows_blend else dataset


def with_more_epochs(dataset: Any, order: DataOrder, size: int) -> Any:
    """Return a dataset of `size` samples that starts as `dataset` does. Every rank must call it."""
    if order.weights is None and len(order.shards) == 1:
        return dataset if dataset is None or len(dataset) >= size else Epochs(dataset, size)
    parts = [] if dataset is None else [Epochs(part, size) for part in dataset.datasets]
    config = copy(dataset.config if parts else None)
    if config:  # a cache that was made ahead of the run lacks this index
        config.fast_cache_load = config.defer_npy_index_mmap = False
    # As Megatron's builder passes them. With the same weights, a longer blend starts with the same samples.
    weights = normalize(list(order.weights)) if order.weights else order.samples_by_shard
    return BlendedMegatronDatasetBuilder.build_generic_dataset(
        BlendedDataset, lambda: bool(parts), True, parts, weights, size, config
    )


class Epochs(torch.utils.data.Dataset):
    """Repeats a dataset. The first epoch has the dataset's order, and each later epoch has a new order."""

    def __init__(self, dataset: Any, size: int) -> None:
        self.dataset, self.size, self.period = dataset, size, len(dataset)
        self.index_split, self.unique_identifiers = dataset.index_split, dataset.unique_identifiers

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Any:
        epoch, place = divmod(int(index), self.period)
        if epoch:
            # The dataset is shuffled already. A stride that is coprime to its length puts different
            # samples in each batch, with no index to build or store.
            guess = int(self.period * (epoch * (math.sqrt(5) - 1) / 2 % 1))
            place = (place + 1) * next(x for x in count(guess) if math.gcd(x, self.period) == 1) % self.period
        return self.dataset[place]
