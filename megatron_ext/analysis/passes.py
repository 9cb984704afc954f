"""Run a model over a text in batches, and keep running statistics."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .report.findings import finite
from .text import UNSCORED, Batch, Text

type Progress = Callable[[str, float], None]
"""Takes the name of a stage, and the fraction of it that is done."""


@dataclass(frozen=True)
class Perplexity:
    """A loss and its perplexities. A value that is not finite is None, because JSON cannot hold it."""

    loss: float | None
    perplexity: float | None
    word_perplexity: float | None
    """What lm-evaluation-harness reports for WikiText."""

    @classmethod
    def of(cls, loss: float | None, text: Text) -> "Perplexity":
        if loss is None or not math.isfinite(loss):
            return cls(None, None, None)
        return cls(loss, _exp(loss), _exp(loss * text.tokens / text.words))


@dataclass(frozen=True)
class TextPasses:
    text: Text
    batch_size: int
    progress: Progress = lambda stage, fraction: None

    def batches(self, model: PreTrainedModel, stage: str) -> Iterator[Batch]:
        total = math.ceil(len(self.text.windows) / self.batch_size)
        self.progress(stage, 0.0)
        for done, batch in enumerate(self.text.batches(self.batch_size, model.device), 1):
            yield batch
            self.progress(stage, done / total)

    @torch.no_grad()
    def perplexity(self, model: PreTrainedModel, stage: str = "perplexity") -> Perplexity:
        total = sum(_summed_loss(model, batch) for batch in self.batches(model, stage))
        return Perplexity.of(total / self.text.tokens, self.text)


class Running:
    """The mean and the standard deviation of values that arrive a batch at a time."""

    def __init__(self) -> None:
        self._sums = torch.zeros((), dtype=torch.float64)

    def add(self, values: Tensor, weights: Tensor) -> None:
        """`values` is `[windows, tokens]` or `[windows, tokens, heads]`, and `weights` broadcasts to it."""
        values, weights = torch.broadcast_tensors(values, weights.to(values.dtype))
        kept = torch.where(weights > 0, values, 0.0)
        sums = torch.stack([x.sum((0, 1)) for x in (weights, weights * kept, weights * kept.square())])
        self._sums = self._sums + sums.cpu().double()

    @property
    def mean(self) -> Any:
        """A float, or a list of them by head; None where nothing was counted."""
        count, total, _ = self._sums
        return finite((total / count).tolist())

    @property
    def deviation(self) -> Any:
        count, total, squares = self._sums
        return finite((squares / count - (total / count).square()).clamp_min(0).sqrt().tolist())


def _summed_loss(model: PreTrainedModel, batch: Batch) -> float:
    logits = model(input_ids=batch.inputs, use_cache=False).logits
    # A window at a time, because a whole batch's logits in fp32 can be larger than the model.
    return math.fsum(
        torch.nn.functional.cross_entropy(row.float(), targets, ignore_index=UNSCORED, reduction="sum").item()
        for row, targets in zip(logits, batch.targets, strict=True)
    )


def _exp(power: float) -> float | None:
    try:
        return math.exp(power)
    except OverflowError:
        return None
