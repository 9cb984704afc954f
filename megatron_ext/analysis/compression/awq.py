"""Quantize a model with 4-bit AWQ, by llmcompressor. Only this module needs the `compress` extra."""

import copy
import sys
import tempfile
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Any
from warnings import catch_warnings

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from ...compat.without_gpu.compression import unpinned_without_accelerator
from ...errors import DirgeoError
from ...geometry.edit import Edit
from ...hf.apply import install
from .wanda import input_widths

# llmcompressor knows which layers to rescale in these model types. In any other type, it would only round.
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text")
_GROUP_SIZES = (128, 64, 32, 16, 8)


def check_awq(config: PreTrainedConfig) -> None:
    if config.model_type not in MODEL_TYPES:
        raise DirgeoError(
            f"dirgeo can apply AWQ only to {', '.join(MODEL_TYPES)}, and this model is {config.model_type}. "
            "List only Wanda methods in --make."
        )
    if find_spec("llmcompressor") is None:
        raise DirgeoError(
            "AWQ needs llmcompressor. Run pip install 'dirgeo[compress]' in a separate environment, because "
            "it may downgrade torch. Or list only Wanda methods in --make."
        )


def group_size(model: PreTrainedModel) -> int:
    """The usual 128, or the largest smaller size that divides the inputs of every matrix."""
    widths = input_widths(model)
    if not (sizes := [size for size in _GROUP_SIZES if all(width % size == 0 for width in widths)]):
        raise DirgeoError(
            f"AWQ needs matrix widths that are multiples of 8, and this model has {sorted(widths)}. Remove "
            "AWQ from --make."
        )
    return sizes[0]


def quantize(
    model: PreTrainedModel,
    stock_config: PreTrainedConfig,
    edit: Edit,
    tokenizer: PreTrainedTokenizerBase,
    calibration: Tensor,
    batch_size: int,
) -> None:
    """Rescale and round in place. The weights keep their dtype, and hold the values that 4 bits stand for."""
    # llmcompressor logs to standard output, and changes the structure of the model that it gets. It also
    # reads that model's config from disk again, which would need remote code for an edited model.
    with (
        redirect_stdout(sys.stderr),
        tempfile.TemporaryDirectory() as folder,
        catch_warnings(action="ignore"),
    ):
        from compressed_tensors.quantization import forward_quantize
        from llmcompressor import LoggerConfig, configure_logger, oneshot

        configure_logger(LoggerConfig(console_log_level="ERROR"))
        config = copy.deepcopy(stock_config)
        config.save_pretrained(folder)
        weights = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
        stock_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        work = stock_class.from_pretrained(None, config=config, state_dict=weights, dtype=model.dtype)
        work.config.name_or_path = folder
        windows: Any = [{"input_ids": ids} for ids in calibration]
        with install(work, edit), unpinned_without_accelerator():
            recipe = _recipe(work, edit, group_size(model))
            oneshot(model=work, processor=tokenizer, recipe=recipe, dataset=DataLoader(windows, batch_size))

    rescaled = False
    for name, parameter in model.named_parameters():
        owner, _, kind = name.rpartition(".")
        module = work.get_submodule(owner)
        value = getattr(module, kind).detach()
        rescaled |= not torch.equal(value.cpu(), parameter.cpu())
        if kind == "weight" and (scheme := getattr(module, "quantization_scheme", None)):
            value = forward_quantize(module, value, "weight", scheme.weights)
        parameter.data.copy_(value)
    if not rescaled:
        raise DirgeoError(
            "llmcompressor rescaled no layer, so the result would be plain rounding and not AWQ. Remove AWQ "
            "from --make."
        )


def _recipe(model: PreTrainedModel, edit: Edit, group: int) -> list[Any]:
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQ_MAPPING_REGISTRY, AWQModifier

    # A value edit projects onto `v`, so rescaling the channels of `v` would change what the model computes.
    mappings = [
        mapping
        for mapping in AWQ_MAPPING_REGISTRY[type(model).__name__]
        if not (edit.value_site and "v_proj" in mapping.smooth_layer)
    ]
    weights = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": group}
    groups = {"linear": {"targets": ["Linear"], "weights": weights}}
    # Without `duo_scaling` the scales come from activations alone, as in the method's paper.
    return [
        AWQModifier(mappings=mappings, duo_scaling=False),
        QuantizationModifier(config_groups=groups, ignore=["lm_head"]),
    ]
