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
from ..hf.runtimes import reason_to_carry_code  # `hf` also registers the family of last resort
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
    """The family's form of `trained`, which computes the same function. See `refitted_fields`."""
    notes: list[str]
    obstacle: str = ""
    """Why no family of transformers was chosen, in terms of flags."""


def match_family(
    saved: SavedSettings,
    vocab_size: int,
    stock_tokenizer: Any = None,
    preferred: str | None = None,
    ignored: Collection[str] = (),
    unedited: bool = False,
) -> Match:
    """Find the family, or raise `NotExportableError`.

    Only a stock export passes its tokenizer, since an edited one has a model type of its own. `preferred` is
    the model type that the weights were imported from. vLLM runs an `unedited` export with its own
    code for the family, so a family is skipped if that code would be wrong.
    """
    notes = saved.check(ignored)
    trained = architecture_from(saved.merged(), vocab_size)
    holders, obstacle = _holders(trained)
    candidates = sorted(holders, key=lambda pair: pair[0].model_type != preferred)
    objections = []
    for family, held in candidates:
        if not (objection := _objection(family, held, stock_tokenizer, unedited)):
            break
        objections.append(objection)
    if objections:
        obstacle = objections[0]
        notes.append(
            f"Exported as {family.name}, which computes the same function. The usual family was not used, "
            f"because {obstacle}."
        )
    elif obstacle:
        notes.append(
            "No model family in transformers matches this model, so the export includes its own model code. "
            f"{obstacle}."
        )
    return Match(family, trained, held, notes, obstacle if family.is_last_resort else "")


@quiet_transformers()
def _objection(family: ConvertibleFamily, held: Architecture, stock_tokenizer: Any, unedited: bool) -> str:
    """Say why other programs would run a stock model of this family wrongly, or return nothing."""
    if family.is_last_resort:
        return ""
    if stock_tokenizer is not None and is_replaced(stock_tokenizer, family.model_type):
        return f"transformers would load this tokenizer with {family.name}'s own rules"
    return reason_to_carry_code(_config_of(family, held)) if unedited else ""


def _config_of(family: ConvertibleFamily, model: Architecture) -> Any:
    no_tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    return CONFIG_MAPPING[family.model_type](**copy.deepcopy(config_entries(family, model)) | no_tokens)


@quiet_transformers()
def _holders(model: Architecture) -> tuple[list[tuple[ConvertibleFamily, Architecture]], str]:
    """List the families that compute the model, the closest first. If no stock one does, also say why.

    A family computes the model if writing the family's config and reading it back gives the same function.
    """
    holders, misses = [], []
    for family in CONVERTIBLE.values():
        try:
            held = architecture_of(_config_of(family, model))[1]
        except (ValueError, StrictDataclassError) as error:
            if all(getattr(model, name) == value for name, value in family.always.items()):
                cause = str(error).strip().splitlines()[-1].strip().rstrip(".")
                misses.append((1, family, f"{family.name} refuses it: {cause}"))
            continue
        if lost := lost_fields(model, held):
            distance = len({name.replace("window_layers", "window_size") for name in lost})
            misses.append(
                (distance + _has_idle_experts(family, model), family, name_losses(family, model, held))
            )
        else:
            holders.append((family, held))
    if not holders:
        (reason,) = (text for _, family, text in misses if family.is_last_resort)
        raise NotExportableError(f"dirgeo cannot export this model. {reason}.", reason)

    def distance_of(holder: tuple[ConvertibleFamily, Architecture]) -> tuple[int, ...]:
        family, held = holder
        changes = len(refitted_fields(model, held))
        return family.is_last_resort, _has_idle_experts(family, model), changes, -family.priority

    holders.sort(key=distance_of)
    if not holders[0][0].is_last_resort:
        return holders, ""
    *_, obstacle = min(misses, key=lambda miss: (miss[0], -miss[1].priority))
    return holders, obstacle


def _has_idle_experts(family: ConvertibleFamily, model: Architecture) -> bool:
    return isinstance(family.mlp, ExpertMLP) and not model.num_experts
