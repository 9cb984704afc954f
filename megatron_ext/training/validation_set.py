"""Validate on the same tokens every time, whatever the step, the seed, the batch and the context.

Megatron reads new samples for each validation, in an order that the seed picks. Two validations of the same
weights can then differ by more than the gain from an edit.
"""

import hashlib
import math
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.datasets.gpt_dataset import GPTDataset, MockGPTDataset
from megatron.core.datasets.utils import Split
from megatron.training import get_args, get_run_config
from megatron.training.config import PretrainConfigContainer
from megatron.training.global_vars import get_train_state

from ..errors import DirgeoError
from .resume.start import Start

_ENDLESS = 2**60
_DIGESTED_DOCUMENTS = 64


def settle_validation(args: Namespace, config: PretrainConfigContainer, start: Start | None) -> None:
    """Decide how many tokens a validation reads, and run as many iterations as they need.

    The number goes into the arguments as `dirgeo_validated_tokens`, so that a resume with another batch or
    context keeps it. It is 0 where Megatron picks the samples, and None under --full-validation.
    """
    validation, asked = config.validation, args.dirgeo_validation_tokens
    args.dirgeo_validated_digest = None
    if asked == 0 or args.dataloader_type == "external" or not (args.eval_iters or args.full_validation):
        args.dirgeo_validated_tokens = 0
        return
    if args.full_validation:
        args.dirgeo_validated_tokens = None
        return
    saved = vars(start.arguments) if start and start.arguments and not start.finetune else {}
    kept = saved.get("dirgeo_validated_tokens") if saved.get("eval_iters") == args.eval_iters else None
    per_iteration = validation.eval_global_batch_size * args.seq_length
    args.dirgeo_validated_tokens = tokens = asked or kept or args.eval_iters * per_iteration
    validation.eval_iters = math.ceil(tokens / per_iteration)


def is_fixed() -> bool:
    """Tell whether this launch validates on the fixed set."""
    return bool(get_args().dirgeo_validated_tokens != 0)


def fixed_validation(built: Any) -> Any:
    """Replace the validation data that Megatron built by the fixed set. Every rank must call it.

    A digest of the set goes into the arguments, so that a comparison can tell whether two runs shared it.
    """
    if not is_fixed():
        return built
    # Each validation then starts at the set's first sample, also under the cyclic loader.
    get_train_state().consumed_valid_samples = 0
    sets = [None if x is None else _fixed(x) for x in (built if isinstance(built, list) else [built])]
    texts = [x.dataset for x in sets if x is not None and isinstance(x.dataset, _Windows)]
    own = (" ".join(x.digest() for x in texts), all(x.tokens for x in texts))
    found: list[Any] = [own]
    torch.distributed.broadcast_object_list(found)
    digest, has_text = found[0]
    if not has_text:
        raise DirgeoError("The validation data has no tokens. Give it a larger share in --split.")
    # The first rank has no data for a later virtual stage.
    get_args().dirgeo_validated_digest = digest or get_args().dirgeo_validated_digest
    return sets if isinstance(built, list) else sets[0]


def _fixed(dataset: Any) -> "_Repeated":
    run, args = get_run_config(), get_args()
    parts = dataset.datasets if isinstance(dataset, BlendedDataset) else [dataset]
    # The samples for fine-tuning and fill-in-the-middle are not windows of one text, and stay Megatron's.
    if all(type(part) in (GPTDataset, MockGPTDataset) for part in parts):
        dataset = _Windows(parts, _weights(parts), args.dirgeo_validated_tokens)
    if run.validation.full_validation:
        # Pad to the same count on each rank. A rank with one sample less would restart early, and its next
        # validation would continue from there.
        samples = math.ceil(len(dataset) / args.data_parallel_size) * args.data_parallel_size
        return _Repeated(dataset, samples, samples)
    samples = run.validation.eval_iters * run.validation.eval_global_batch_size
    return _Repeated(dataset, samples, samples if args.dataloader_type == "cyclic" else _ENDLESS)


def _weights(parts: Sequence[GPTDataset]) -> Sequence[float] | None:
    config = parts[0].config
    return (config.blend or config.blend_per_split[Split.valid.value])[1] if len(parts) > 1 else None


class _Repeated(torch.utils.data.Dataset):
    """Gives the same `period` samples again and again."""

    index_split = Split.valid

    def __init__(self, dataset: Any, period: int, size: int) -> None:
        self.dataset, self.period, self.size = dataset, period, size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Any:
        index %= self.period
        if isinstance(self.dataset, _Windows):
            return self.dataset[index if index < len(self.dataset) else None]  # None has no loss
        return self.dataset[index % len(self.dataset)]


class _Windows(GPTDataset):
    """Cuts one fixed text into samples. Megatron's class makes their masks, and pads the last one."""

    def __init__(self, parts: Sequence[GPTDataset], weights: Sequence[float] | None, tokens: int | None):
        """`tokens` is the number of tokens to predict. With None, every document is read once."""
        for name, value in vars(parts[0]).items():
            setattr(self, name, value)
        self.shards = [part.dataset for part in parts]
        self.shard_of, self.documents, lengths = _choose_documents(parts, weights, tokens)
        self.ends = numpy.cumsum(lengths)
        self.starts = self.ends - lengths
        self.tokens = min(max(int(lengths.sum()) - 1, 0), tokens or _ENDLESS)

    def __len__(self) -> int:
        return math.ceil(self.tokens / self.config.sequence_length)

    def _query_document_sample_shuffle_indices(self, index: int) -> tuple[Any, Any, list[int]]:
        length = self.config.sequence_length + 1  # the last token is only a label
        begin = index * self.config.sequence_length
        end = min(begin + length, self.tokens + 1)
        places = range(numpy.searchsorted(self.ends, begin, "right"), numpy.searchsorted(self.starts, end))
        pieces = [self._read(place, begin, end) for place in places]
        padding = numpy.full(length - (end - begin), self._pad_token_id)
        text = numpy.concatenate([*pieces, padding], dtype=numpy.int64)
        return text, self.documents[places], [len(piece) for piece in pieces]

    def _read(self, place: int, begin: int, end: int) -> numpy.ndarray:
        """Return the part of a document that lies between two positions of the text."""
        start = int(self.starts[place])
        begin, end = max(begin, start), min(end, int(self.ends[place]))
        return self.shards[self.shard_of[place]].get(int(self.documents[place]), begin - start, end - begin)

    def digest(self) -> str:
        """Hash the document lengths and only a few of the documents, so that the launch stays fast."""
        digest = hashlib.sha256(f"{self.tokens}".encode() + self.ends.tobytes())
        for place in range(0, len(self.ends), len(self.ends) // _DIGESTED_DOCUMENTS + 1):
            digest.update(self._read(place, 0, self.tokens + 1).astype(numpy.int64).tobytes())
        return digest.hexdigest()[:16]


def _choose_documents(
    parts: Sequence[GPTDataset], weights: Sequence[float] | None, tokens: int | None
) -> tuple[numpy.ndarray, numpy.ndarray, numpy.ndarray]:
    """Return the shard, the number and the length of each document of the text, in its order."""
    random = numpy.random.RandomState(0)  # numpy promises never to change this generator's numbers
    shuffled = [random.permutation(_validation_documents(part)) for part in parts]
    sizes = [
        part.dataset.sequence_lengths[x].astype(numpy.int64) for part, x in zip(parts, shuffled, strict=True)
    ]
    totals = numpy.array([x.sum() for x in sizes])
    shares = numpy.where(totals > 0, totals if weights is None else weights, 0)
    rows = [numpy.zeros((4, 0))]
    for shard in numpy.flatnonzero(shares):
        share, documents, lengths = shares[shard] / shares.sum(), shuffled[shard], sizes[shard]
        wanted = totals[shard] if tokens is None else (tokens + 1) * share
        epochs = math.ceil(wanted / totals[shard])
        documents, lengths = numpy.tile(documents, epochs), numpy.tile(lengths, epochs)
        before = numpy.cumsum(lengths) - lengths
        # Sorting by `due` mixes the shards, so that every prefix of the text follows the blend's weights.
        due = (before + random.random_sample() * lengths.mean()) / share
        table = numpy.stack([due, numpy.full(len(due), shard), documents, lengths])
        rows.append(table[:, (before < wanted) & (lengths > 0)])
    due, *columns = numpy.concatenate(rows, axis=1)
    order = numpy.argsort(due, kind="stable")
    shard_of, documents, lengths = (column[order].astype(numpy.int64) for column in columns)
    needed = numpy.cumsum(lengths) - lengths <= (tokens or _ENDLESS)
    return shard_of[needed], documents[needed], lengths[needed]


def _validation_documents(part: GPTDataset) -> numpy.ndarray:
    if part.indices is not None:
        return numpy.asarray(part.indices)
    # Under --dataloader-fast-cache-load Megatron does not list the documents. Round as Megatron does.
    bounds = part.config.split_matrix[Split.valid.value] if part.config.blend else (0, 1)
    return numpy.arange(*(round(bound * len(part.dataset.sequence_lengths)) for bound in bounds))
