"""Record what determines the order of the training samples, and estimate what a new order would repeat.

Megatron keeps only a count of the samples that a run has read. It shuffles each shard by the seed, the
sequence length and the number of epochs that the whole run will need. A resume that changes one of them
continues at the same count, but in another order.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any, NamedTuple

from ...formats import DATA_ORDER
from ...settings.setting import flag_of

ORDER_KEY = "dirgeo_data_order"
_OWN_LAST_EPOCH = 0.8
"""Megatron shuffles the last epoch apart from the others if the run reads less than this share of it."""
_PATHS_SHOWN = 3


class Shard(NamedTuple):
    """The training split of one indexed dataset. For a dataset in object storage, only the path is known."""

    path: str
    digest: str | None = None
    tokens: int | None = None

    @property
    def identity(self) -> str:
        """What stays the same when the shard moves to another folder."""
        return self.digest or PurePath(self.path).name


class _Stream(NamedTuple):
    """The samples that one shard gives."""

    shard: Shard
    share: float
    shuffle: tuple[Any, ...]
    """Two streams of one shard have the same samples in the same order if this is equal."""
    joint_epochs: int
    """How many epochs are shuffled together at its start."""


@dataclass(frozen=True)
class DataOrder:
    shards: tuple[Shard, ...]
    weights: tuple[float, ...] | None
    split: str | None
    seed: int
    sequence_length: int
    size: int
    """The number of samples for which Megatron builds its indexes."""
    surplus: float
    cyclic: tuple[int, int, bool] | None = None
    """The micro-batch, data-parallel size and sharding by which --dataloader-type cyclic shuffles again."""
    phase_start: int = 0
    """How many samples the run had read when this phase began. Each phase counts from 0."""
    since: int = 0
    """The position at which the run switched to this order."""
    read_before: Mapping[str, float] = field(default_factory=dict)
    """The identity of a shard -> the share of it that the run had read by then."""
    outgrows_blend: bool = False
    """Whether a resume has made the run longer than its blend without weights, which then repeats."""

    def to_dict(self) -> dict[str, Any]:
        return DATA_ORDER.stamp(vars(self) | {"shards": [tuple(shard) for shard in self.shards]})

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "DataOrder":
        fields = DATA_ORDER.upgrade(stored, "The record of the data's order")
        order = cls(**fields)
        return replace(order, shards=tuple(Shard(*shard) for shard in order.shards))

    @property
    def repeats_shards(self) -> bool:
        """A blend without weights holds each shard once, however many samples are asked for."""
        return self.weights is not None or len(self.shards) == 1

    @property
    def samples_by_shard(self) -> list[int]:
        """How many samples an epoch of each shard has. A blend without weights uses these as weights."""
        return [max(((shard.tokens or 0) - 1) // self.sequence_length, 1) for shard in self.shards]

    def is_same(self, other: "DataOrder") -> bool:
        """Tell whether both give the same sample at every position."""
        ours, theirs = ([(key, *x[1:]) for key, x in order._streams().items()] for order in (self, other))
        return ours == theirs

    def _streams(self) -> dict[tuple[str, int], _Stream]:
        """Return each shard's stream. A blend may list a shard twice, so the key includes its occurrence."""
        length = self.sequence_length
        weights = self.weights or self.samples_by_shard
        total, places, streams = sum(weights), Counter[str](), {}
        # That sampler shuffles the whole blend, so the blend's size and weights count too.
        is_blend = self.weights is not None or len(self.shards) > 1
        blend = (self.size if self.weights else min(self.size, total), *(x / total for x in weights))
        sampler = self.cyclic and (self.cyclic, hash(blend) if is_blend else None)
        for shard, weight in zip(self.shards, weights, strict=True):
            epochs, apart = self._epochs(shard, weight / total)
            shuffle = (self.seed, length, shard.tokens or self.split, epochs, apart, sampler)
            places[shard.identity] += 1
            joint = epochs - apart if shard.tokens else 1
            key = shard.identity, places[shard.identity]
            streams[key] = _Stream(shard, round(weight / total, 12), shuffle, joint)
        return streams

    def _epochs(self, shard: Shard, share: float) -> tuple[int, bool]:
        """Count a shard's epochs as `GPTDataset` does, and tell whether it shuffles the last one apart."""
        if not self.repeats_shards:
            return 1, False
        samples = math.ceil(math.ceil(self.size * share) * (1 + self.surplus)) if self.weights else self.size
        if not shard.tokens:
            return samples, False  # any other number of samples may be another number of epochs
        epochs = math.ceil((samples * self.sequence_length + 1) / shard.tokens)
        in_last = samples - ((epochs - 1) * shard.tokens - 1) // self.sequence_length
        return epochs, epochs > 1 and in_last < int(
            _OWN_LAST_EPOCH * ((shard.tokens - 1) // self.sequence_length)
        )

    def _read_by(self, position: int) -> dict[str, float]:
        """Estimate the share of each shard that the run has read at least once."""
        read = dict(self.read_before)
        for stream in self._streams().values():
            if tokens := stream.shard.tokens:
                done = max(position - self.since, 0) * stream.share * self.sequence_length
                unread = (1 - min(done / (tokens * stream.joint_epochs), 1)) ** stream.joint_epochs
                read[stream.shard.identity] = 1 - (1 - read.get(stream.shard.identity, 0)) * unread
        return read


class Cursor(NamedTuple):
    order: DataOrder
    position: int
    """How many of the order's samples the run has already read."""


class Break(NamedTuple):
    """Says that a resume would not continue the data where its run stopped."""

    cost: str
    causes: Mapping[str, str]
    """Each setting that breaks the order -> what restores it."""

    def __str__(self) -> str:
        remedies = " and ".join(dict.fromkeys(self.causes.values()))
        return (
            f"The data does not continue where it stopped. {self.cost} To keep the saved order, {remedies}."
        )


def go_on(saved: Cursor, asked: Cursor, samples_left: int) -> tuple[DataOrder, Break | None]:
    """Return the order in which a resumed run reads, and what that would repeat or skip.

    Where only the run's length would reorder the samples, the saved order is kept.
    """
    old, new = saved.order, asked.order
    can_keep = new.cyclic is None or (new.weights is None and len(new.shards) == 1)
    sizes = (new.size, old.size) if can_keep else (new.size,)
    same = next((order for size in sizes if old.is_same(order := replace(new, size=size))), None)
    if same and saved.position == asked.position:
        is_counted = all(shard.tokens for shard in same.shards) and not (same.repeats_shards or same.cyclic)
        outgrows = is_counted and asked.position + max(samples_left, 1) > sum(same.samples_by_shard)
        return replace(same, since=old.since, read_before=old.read_before, outgrows_blend=outgrows), None
    new, read = same or new, old._read_by(saved.position)
    order = replace(new, since=asked.position, read_before=read)
    if not (samples_left and (saved.position or old.read_before)):
        return order, None
    cost = _cost(saved, asked := Cursor(new, asked.position), samples_left)
    return order, Break(cost, dict(_causes(saved, asked)) or {"data_path": _as_saved(old)}) if cost else None


def repeated_tokens(saved: Cursor, asked: Cursor, samples_left: int) -> float:
    """Estimate how many of the remaining tokens the run has already trained on."""
    old, new = saved.order, asked.order
    before, read = old._streams(), old._read_by(saved.position)
    # A file that was written again under its name most likely has the same text, and more.
    known = {shard.path: shard for shard in old.shards} | {shard.identity: shard for shard in old.shards}
    repeated = 0.0
    for key, stream in new._streams().items():
        shard, left = stream.shard, samples_left * stream.share * new.sequence_length
        was = known.get(shard.identity) or known.get(shard.path) or shard
        if key in before and before[key].shuffle == stream.shuffle and not new.cyclic:
            behind = (
                saved.position * before[key].share - asked.position * stream.share
            ) * new.sequence_length
            again = min(max(behind, 0), left)
            repeated += again + (left - again) * old.read_before.get(shard.identity, 0)
        elif shard.tokens and was.tokens:
            repeated += left * read.get(was.identity, 0) * min(was.tokens / shard.tokens, 1)
    return repeated


def _cost(saved: Cursor, asked: Cursor, samples_left: int) -> str | None:
    old, new = saved.order, asked.order
    known = {*old.read_before, *(name for shard in old.shards for name in (shard.identity, shard.path))}
    fresh = [shard for shard in new.shards if not {shard.identity, shard.path} & known]
    ahead = samples_left * new.sequence_length
    if len(fresh) == len(new.shards):
        if asked.position == 0:
            return None  # a new phase with data of its own
        return (
            f"The run has not read any of these files, yet their first {asked.position:,} samples would be "
            "skipped. To read them from their start, add the checkpoint's step to "
            "--phase-transition-iterations."
        )
    repeated = min(float(f"{repeated_tokens(saved, asked, samples_left):.2g}"), ahead)
    cost = f"About {repeated:,.0f} of the {ahead:,} remaining tokens would be repeats"
    if fresh:
        cost += ", or more if the new files share text with the old files"
    elif not all(shard.tokens for shard in new.shards):
        cost = f"Up to {saved.position * old.sequence_length:,} tokens would be repeats"
    trained = {shard.identity: shard.tokens or 0 for shard in old.shards}
    if new.split and any(
        shard.tokens and shard.tokens < trained.get(shard.identity, 0) for shard in new.shards
    ):
        return (
            f"{cost}, other text would be skipped, and the validation set would include text that the model "
            "has trained on."
        )
    return f"{cost}, and other text would be skipped."


def _causes(saved: Cursor, asked: Cursor) -> Iterator[tuple[str, str]]:
    old, new = saved.order, asked.order
    for name, before, now in (
        ("seed", old.seed, new.seed),
        ("seq_length", old.sequence_length, new.sequence_length),
        ("split", old.split, new.split),
        ("mid_level_dataset_surplus", old.surplus, new.surplus),
        ("dataloader_type", *("cyclic" if order.cyclic else "single" for order in (old, new))),
    ):
        if before != now and None not in (before, now):
            yield name, f"pass {flag_of(name)} {before} in place of {now}"
    alike = replace(old, shards=new.shards, weights=new.weights)
    blends = [[(key, stream.share) for key, stream in order._streams().items()] for order in (old, alike)]
    is_resplit = old.split != new.split and old.weights is None and new.weights is None
    if is_resplit:  # the shares of such a blend follow from the split
        blends = [[key for key, _ in blend] for blend in blends]  # type: ignore[misc]
    is_reblended = blends[0] != blends[1] or (old.weights is None) != (new.weights is None)
    if is_reblended or (old.split is None) != (new.split is None):
        yield "data_path", _as_saved(old)
    if old.cyclic and new.cyclic and old.cyclic != new.cyclic:
        batch, ranks, is_sharded = old.cyclic
        sharding = "without" if is_sharded else "with"
        remedy = (
            f"keep --micro-batch-size {batch} on {ranks} data-parallel ranks, {sharding} --no-data-sharding"
        )
        yield "dataloader_type", remedy
    elif old.cyclic and new.cyclic and old.size != new.size:
        yield (
            "dataloader_type",
            f"keep the run's length of {old.size:,} samples, on which that loader's shuffle depends",
        )
    if old.phase_start != new.phase_start:
        remedy = "remove the latest step from --phase-transition-iterations"
        yield "phase_transition_iterations", remedy
    elif saved.position != asked.position:
        yield "override_ckpt_iteration", "drop --override-ckpt-iteration"


def _as_saved(order: DataOrder) -> str:
    return f"pass the training data as it was saved ({_blend(order)})"


def _blend(order: DataOrder) -> str:
    weights = order.weights or [None] * len(order.shards)
    words = [
        f"{weight:g} {x.path}" if weight else x.path for weight, x in zip(weights, order.shards, strict=True)
    ]
    more = f" and {len(words) - _PATHS_SHOWN} more" if len(words) > _PATHS_SHOWN else ""
    return f"{' '.join(words[:_PATHS_SHOWN])}{more}, with the contents that it had then"
