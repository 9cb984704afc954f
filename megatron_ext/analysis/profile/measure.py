"""Average each update's parallel ratio, and each token's attention to itself, over a text."""

from collections import defaultdict
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...errors import DirgeoError
from ...geometry.diagnostics import split
from ...geometry.edit import VALUE_EXCLUDE_SELF, VALUE_FULL
from ...geometry.torch_passes import widen
from ...hf.layers import find_decoder
from ...hf.observe import Attention, Update, observe
from ..passes import Running, TextPasses

SELF_WEIGHT = "self-weight"

type Profile = dict[str, dict[int, Running]]
"""By quantity, then by layer. The quantities of value space have one mean per head."""


@torch.no_grad()
def measure_profile(model: PreTrainedModel, passes: TextPasses) -> Profile:
    profile: Profile = defaultdict(lambda: defaultdict(Running))
    decoder, _ = find_decoder(model)
    for batch in passes.batches(model, "profile"):
        on_update = partial(_add_update, profile, batch.measured)
        on_attention = partial(_add_attention, profile, batch.measured.unsqueeze(-1))
        with observe(model, on_update, on_attention):
            stream = decoder(input_ids=batch.inputs, use_cache=False).last_hidden_state
        # The means would silently skip tokens that are not finite.
        if not stream[batch.measured].isfinite().all():
            raise DirgeoError("The model's activations are not finite. Try --dtype bfloat16 or float32.")
    return profile


def value_updates(seen: Attention) -> dict[str, Tensor]:
    """Return, for each value site, the update that it splits against the token's own value."""
    self_message = seen.self_weight.unsqueeze(-1) * widen(seen.value)
    return {VALUE_FULL: widen(seen.output), VALUE_EXCLUDE_SELF: widen(seen.output) - self_message}


def _add_update(profile: Profile, measured: Tensor, seen: Update) -> None:
    ratio, weight = split(seen.update, seen.stream).ratio()
    profile[seen.part][seen.layer].add(ratio, weight * measured)


def _add_attention(profile: Profile, measured: Tensor, seen: Attention) -> None:
    for site, update in value_updates(seen).items():
        ratio, weight = split(update, seen.value).ratio()
        profile[site][seen.layer].add(ratio, weight * measured)
    profile[SELF_WEIGHT][seen.layer].add(seen.self_weight, measured)
