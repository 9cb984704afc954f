"""Refuse the routes by which an edited model's weights would run without their edit."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import transformers
from torch import nn

from ...errors import DirgeoError
from ...geometry.edit import Edit
from .carried_code import OWN_ENTRY

EDIT_KEY = "dirgeo_edit"
BUILDING = "_dirgeo_building"

# Given a foreign `model_type`, a stock class only warns, and would run unedited. But it stops at an unknown
# implementation, and prints that name. We set two such keys, because callers often override one.
_REFUSAL = "dirgeo: this model is edited, so load it with AutoModelForCausalLM and trust_remote_code=True"
STOCK_CLASS_GUARDS = {"attn_implementation": _REFUSAL, "experts_implementation": _REFUSAL}


def check_config_entry(config: Any, name: str, value: Any) -> None:
    """Refuse a model type or an architecture by which a serving engine would choose an unedited class."""
    if name == "model_type" and value != type(config).model_type:
        stock = value
    elif name == "architectures":
        stock = next(filter(_is_stock_architecture, value or ()), None)
    else:
        return
    if stock:
        raise DirgeoError(
            f"This model is edited. Loaded as {stock}, it would run without its edit. Remove {name} from "
            "--hf-overrides, and pass --trust-remote-code."
        )


def _is_stock_architecture(name: str) -> bool:
    """Return whether transformers or vLLM has such a class. A user's subclass of ours has another name."""
    if name.startswith(("Dirgeo", "Transformers")):  # the latter are vLLM's, and run this code
        return False
    registry = getattr(sys.modules.get("vllm.model_executor.models.registry"), "ModelRegistry", None)
    known = {each.partition("For")[0] for each in registry.get_supported_archs()} if registry else set()
    return name.partition("For")[0] in known or name in dir(transformers)


@contextmanager
def building_edited(config: Any) -> Iterator[None]:
    """Let stock classes be built from this config, as the parts of a class that will edit them."""
    _watch_for_stock_classes()
    if config._attn_implementation == _REFUSAL:
        config._attn_implementation = None
    if config._experts_implementation == _REFUSAL:
        config._experts_implementation = None
    outer = getattr(config, BUILDING, False)
    setattr(config, BUILDING, True)
    try:
        yield
    finally:
        setattr(config, BUILDING, outer)


@cache
def _watch_for_stock_classes() -> None:
    """Refuse a stock class that is built from a loaded model's config, which no longer has the guards."""

    def on_first_child(owner: nn.Module, name: str, child: nn.Module | None) -> None:
        # Any other config lacks the attribute, and so does one from an older copy of this code.
        if getattr(vars(owner).get("config"), "__dict__", {}).get(BUILDING, True):
            return
        module = type(owner).__module__
        is_unedited = module.startswith("transformers.") or module.endswith(f".{OWN_ENTRY}")
        is_stock = isinstance(owner, transformers.PreTrainedModel) and is_unedited
        holds_edit = child is not None and any(hasattr(part, EDIT_KEY) for part in child.modules())
        if is_stock and not holds_edit and next(owner.children(), None) is None:
            raise DirgeoError(_REFUSAL)

    nn.modules.module.register_module_module_registration_hook(on_first_child)


class ConfigWatch:
    """Refuses to run or to save a model if the edit in its config differs from the edit in its layers."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self.edit = Edit.from_dict(stored)
        self.stored = self.edit.to_dict()

    def check(self, config: Any) -> None:
        stored = getattr(config, EDIT_KEY, None)
        if stored != self.stored and (not stored or Edit.from_dict(stored) != self.edit):
            raise DirgeoError(
                f"config.{EDIT_KEY} was changed after the model was built with {self.edit}. Restore its "
                f"value. To run another edit, pass {EDIT_KEY}=... to from_pretrained."
            )

    def before_forward(self, model: Any, args: Any) -> None:
        self.check(model.config)
