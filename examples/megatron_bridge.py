"""Add the edit to a Megatron-Bridge model provider.

    config = ...  # any of Bridge's pretraining recipes for a GPT
    with_edit(config.model)
    pretrain(config, forward_step)

How far this is tested: `add_edit` is the one that every other test runs. The calls into Bridge follow the
source of its release 0.8.0, and have never run, because Bridge needs Transformer Engine's binaries.

Bridge saves no `dirgeo` record and no guard in its checkpoints, and its own export to Hugging Face is a stock
model. Give that export its edit with `dirgeo edit`.
"""

from typing import Any

from megatron.bridge.models.gpt_provider import default_layer_spec
from megatron.bridge.utils.instantiate_utils import register_allowed_target_prefix

from megatron_ext import Edit
from megatron_ext.mcore import add_edit

EDIT = Edit("value-full")


def edited_layer_spec(provider: Any) -> Any:
    """Bridge saves this function's name and imports it again, so it cannot be a lambda."""
    return add_edit(default_layer_spec(provider), EDIT)


def with_edit(provider: Any) -> Any:
    register_allowed_target_prefix(f"{__name__}.")
    provider.transformer_layer_spec = edited_layer_spec
    return provider
