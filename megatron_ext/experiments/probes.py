"""Measure an exported run on a text: its loss by position in the context, and with rounded weights."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ..errors import explaining
from ..files import staged
from ..formats import PROBE

if TYPE_CHECKING:
    from transformers import PreTrainedModel

PROBE_FILE = "probe.json"
MOST_TOKENS = 65_536
BITS, GROUP = (8, 4), 32


@dataclass(frozen=True)
class ProbeResult:
    text: str
    """A digest of the tokens. Two probes are compared only if their digests are equal."""
    loss: float
    by_position: dict[str, float]
    """The last position of each span, from 1 -> its mean loss. Each span doubles the length so far."""
    by_bits: dict[str, float]
    checkpoint: str | None = None
    """A digest of the checkpoint that was probed."""

    def save(self, folder: Path) -> None:
        with staged(folder / PROBE_FILE, overwrite=True) as draft:
            draft.write_text(json.dumps(PROBE.stamp(asdict(self))) + "\n")

    @classmethod
    def load(cls, folder: Path) -> "ProbeResult | None":
        if not (path := folder / PROBE_FILE).exists():
            return None
        with explaining(f"{path} is damaged", "Delete it.", (ValueError, KeyError, TypeError)):
            return cls(**PROBE.upgrade(json.loads(path.read_bytes()), path))


def digest_of(windows: torch.Tensor) -> str:
    return hashlib.sha256(repr(windows.tolist()).encode()).hexdigest()[:16]


def probe_model(model: "PreTrainedModel", windows: torch.Tensor) -> ProbeResult:
    """Measure the model on `windows`, which is `[count, context]` tokens. This leaves its weights rounded."""
    losses = _losses_by_position(model, windows)
    ends = sorted({min(2**power, len(losses)) for power in range(1, len(losses).bit_length() + 1)})
    by_position = {str(end): float(losses[start:end].mean()) for start, end in pairwise([0, *ends])}
    weights = _rounded_weights(model)
    exact, by_bits = [weight.detach().to("cpu", copy=True) for weight in weights], {}
    for bits in BITS:
        for weight, original in zip(weights, exact, strict=True):
            weight.data.copy_(round_weight(original, bits))
        by_bits[str(bits)] = float(_losses_by_position(model, windows).mean())
    return ProbeResult(digest_of(windows), float(losses.mean()), by_position, by_bits)


def _rounded_weights(model: "PreTrainedModel") -> Sequence[torch.Tensor]:
    """Return the layers' matrices. As is usual, the embeddings, output layer and routers are not rounded."""
    kept = [module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    kept.append(model.get_output_embeddings().weight)
    return [
        weight
        for name, weight in model.named_parameters()
        if weight.dim() > 1 and not any(weight is x for x in kept) and not name.endswith(".gate.weight")
    ]


def round_weight(weight: torch.Tensor, bits: int) -> torch.Tensor:
    """Round to the nearest of evenly spaced values, with a scale for each `GROUP` weights."""
    width = GROUP if weight.size(-1) % GROUP == 0 else weight.size(-1)
    groups, highest = weight.float().reshape(-1, width), 2 ** (bits - 1) - 1
    scales = (groups.abs().amax(1) / highest).clamp_min(torch.finfo(torch.float32).tiny)
    zeros = torch.zeros_like(scales, dtype=torch.int32)
    return torch.fake_quantize_per_channel_affine(groups, scales, zeros, 0, -highest, highest).view(
        weight.shape
    )


@torch.no_grad()
def _losses_by_position(model: "PreTrainedModel", windows: torch.Tensor) -> torch.Tensor:
    total = torch.zeros(windows.size(1) - 1, dtype=torch.float64)
    for window in windows.to(model.device):
        logits = model(input_ids=window[None], use_cache=False).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits.float(), window[1:], reduction="none").cpu()
    return total / len(windows)
