"""Choose the family that a model is exported to, or say what prevents every export."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING

from ..families import CONVERTIBLE
from ..families.common.architecture import Architecture
from ..families.common.family import ConvertibleFamily
from ..families.common.mlp import ExpertMLP
from ..quiet import quiet_transformers
from .config import architecture_of, config_entries
from .differences import lost_fields, name_losses, refitted_fields
from .megatron_flags.read import architecture_from
from .obstacles import NotExportableError
from .saved_settings import SavedSettings
from .tokenizer import is_replaced


@dataclass(frozen=True)
class Match:
    family: ConvertibleFamily
    trained: Architecture
    held: Architecture
    """The same function as the family has it. See `refitted_fields`."""
    notes: list[str]


def match_family(
    saved: SavedSettings,
    vocab_size: int,
    stock_tokenizer: Any = None,
    preferred: str | None = None,
    ignored: Collection[str] = (),
) -> Match:
    """Find the family, or raise `NotExportableError`.

    Only a stock export passes its tokenizer, since an edited one has a model type of its own. `preferred` is
    the model type that the weights were imported from.
    """
    notes = saved.check(ignored)
    trained = architecture_from(saved.merged(), vocab_size)
    candidates = sorted(_holders(trained), key=lambda pair: pair[0].model_type != preferred)
    first = candidates[0][0]
    cause = f"transformers would load this tokenizer with {first.name}'s own rules"
    for family, held in candidates:
        if stock_tokenizer is None or not is_replaced(stock_tokenizer, family.model_type):
            if family is not first:
                notes.append(f"Exported as {family.name}, which computes the same, because {cause}.")
            return Match(family, trained, held, notes)
    raise NotExportableError(
        f"In the export, {cause}. Pass --tokenizer none, and load it from where it is.",
        f"{cause}, unless the export is given --tokenizer none",
    )


@quiet_transformers()
def _holders(model: Architecture) -> list[tuple[ConvertibleFamily, Architecture]]:
    """List the families that compute the model, the closest first.

    A family holds it if the model comes back from the family's own config.
    """
    holders, misses = [], []
    for family in CONVERTIBLE.values():
        entries = copy.deepcopy(config_entries(family, model)) | {"bos_token_id": None, "eos_token_id": None}
        try:
            config = CONFIG_MAPPING[family.model_type].from_dict({**entries, "pad_token_id": None})
            held = architecture_of(config)[1]
        except (ValueError, StrictDataclassError) as error:
            if all(getattr(model, name) == value for name, value in family.always.items()):
                reason = (
                    f"{family.name} refuses it: {str(error).strip().splitlines()[-1].strip().rstrip('.')}"
                )
                misses.append((1, reason, reason))
            continue
        if lost := lost_fields(model, held):
            distance = len({name.replace("window_layers", "window_size") for name in lost})
            misses.append((distance + _has_idle_experts(family, model), *name_losses(family, model, held)))
        else:
            holders.append((family, held))
    if not holders:
        fewest = min(count for count, *_ in misses)
        by_name, by_flag = zip(*[texts for count, *texts in misses if count == fewest][:2], strict=True)
        raise NotExportableError(
            f"No Hugging Face family computes this model. {'; '.join(by_name)}.\n"
            "It can be run in Megatron only. docs/reference/families.md lists each family's flags.",
            "; ".join(by_flag),
        )
    return sorted(holders, key=lambda x: (_has_idle_experts(x[0], model), len(refitted_fields(model, x[1]))))


def _has_idle_experts(family: ConvertibleFamily, model: Architecture) -> bool:
    return isinstance(family.mlp, ExpertMLP) and not model.num_experts
