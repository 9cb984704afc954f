import copy
from contextlib import nullcontext
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader

from megatron_ext import DirgeoError, Edit
from megatron_ext.analysis.compression import awq
from megatron_ext.analysis.compression.errors import measure_errors
from megatron_ext.analysis.compression.methods import METHODS
from megatron_ext.analysis.compression.wanda import prune
from megatron_ext.compat.without_gpu.compression import unpinned_without_accelerator
from megatron_ext.hf import apply_edit, load_model
from megatron_ext.hf.layers import layers_of
from tests.analysis.record_wanda import CALIBRATION, MASKS, STRUCTURES, pruned_weights
from tests.analysis.workshop import passes
from tests.support.hf_models import byte_tokenizer, tiny_model

needs_llmcompressor = pytest.mark.skipif(
    find_spec("llmcompressor") is None, reason="llmcompressor, of the `compress` extra, is not installed"
)


def pruned(model, block):
    model = copy.deepcopy(model)
    prune(model, CALIBRATION, block, 2, lambda done: None)
    return model


@torch.no_grad()
def wanda_by_hand(model, block):
    """Whole passes of the model, one for each layer, and a sort of every group."""
    for layer in layers_of(model):
        inputs = {}
        maps = [module for module in layer.modules() if type(module).__name__ in ("Linear", "Conv1D")]
        hooks = [
            m.register_forward_pre_hook(lambda m, args, seen=inputs: seen.update({m: args[0]})) for m in maps
        ]
        model(CALIBRATION)
        for module, hook in zip(maps, hooks, strict=True):
            hook.remove()
            weight = module.weight if isinstance(module, torch.nn.Linear) else module.weight.T
            scores, size = weight.abs() * inputs[module].norm(dim=(0, 1)), block or weight.size(1)
            for group, theirs in zip(weight.split(size, 1), scores.split(size, 1), strict=True):
                group[theirs <= theirs.median(1, keepdim=True).values] = 0
    return model


@pytest.mark.parametrize(
    ("family", "block"), [("llama", None), ("llama", 8), ("gpt2", 4), ("gpt_neox", 4), ("gemma3_text", None)]
)
def test_wanda_matches_its_definition(family, block):
    model = tiny_model(family)
    torch.testing.assert_close(pruned(model, block).state_dict(), wanda_by_hand(model, block).state_dict())


@pytest.mark.parametrize(("block", "structure"), STRUCTURES.items())
def test_wanda_prunes_the_weights_that_llmcompressor_did(block, structure):
    theirs = {name: mask for name, mask in load_file(MASKS).items() if name.startswith(structure)}
    assert len(theirs) == 21
    torch.testing.assert_close(pruned_weights(pruned(tiny_model("llama"), block), structure), theirs)


def one_shot(model, recipe):
    from llmcompressor import oneshot

    data = DataLoader([{"input_ids": ids} for ids in CALIBRATION])
    oneshot(model=model, processor=byte_tokenizer(), recipe=recipe, dataset=data)


def with_outliers(family, **changes):
    """A few large channels, which is what AWQ is for."""
    model = tiny_model(family, **changes)
    for name, parameter in model.named_parameters():
        if "layernorm" in name:
            parameter.data[::8] *= 8
    return model


def quantized(model, edit=None):
    result = copy.deepcopy(model)
    awq.quantize(result, model.config, edit or Edit("none"), byte_tokenizer(), CALIBRATION, 5)
    return result


def mlp_error(baseline, compressed):
    errors = measure_errors(baseline, compressed, passes(baseline), "errors")
    return sum(error.total.mean for error in errors["mlp"].values())


@needs_llmcompressor
@pytest.mark.parametrize("family", awq.MODEL_TYPES)
def test_awq_has_four_bits_and_beats_plain_rounding(family):
    model = with_outliers(family)
    result, rounded = quantized(model), copy.deepcopy(model)
    for module in layers_of(rounded).modules():
        if isinstance(module, torch.nn.Linear):
            groups = module.weight.data.view(-1, 8)
            step = (
                groups.amax(1, keepdim=True).clamp_min(0) - groups.amin(1, keepdim=True).clamp_max(0)
            ) / 15
            groups.copy_((groups / step).round() * step)
    assert 0 < mlp_error(model, result) < 0.9 * mlp_error(model, rounded)
    assert torch.equal(result.lm_head.weight, model.lm_head.weight)


@needs_llmcompressor
def test_awq_leaves_sixteen_levels_in_a_group():
    model = with_outliers("llama", hidden_size=192, head_dim=32, intermediate_size=64, num_hidden_layers=1)
    assert awq.group_size(model) == 64
    for name, weight in layers_of(quantized(model)).named_parameters():
        if weight.dim() == 2:
            assert max(len(group.unique()) for group in weight.view(-1, 64)) == 16, name


@needs_llmcompressor
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_awqs_rescaling_alone_leaves_an_edited_model_as_it_was(monkeypatch, family):
    model, edit = tiny_model(family, num_key_value_heads=6), Edit("value-full", 0.5)
    monkeypatch.setattr(
        "compressed_tensors.quantization.forward_quantize", lambda module, value, *args: value
    )
    rescaled = quantized(model, edit)
    with apply_edit(model, edit), apply_edit(rescaled, edit):
        torch.testing.assert_close(rescaled(CALIBRATION).logits, model(CALIBRATION).logits, atol=1e-3, rtol=0)


@needs_llmcompressor
def test_plain_rounding_is_never_called_awq(monkeypatch):
    recipe = awq._recipe
    monkeypatch.setattr(awq, "_recipe", lambda *args: recipe(*args)[1:])
    with pytest.raises(DirgeoError, match="plain rounding"):
        quantized(tiny_model("llama"))


@needs_llmcompressor
@pytest.mark.skipif(torch.accelerator.is_available(), reason="an accelerator can pin memory")
def test_awq_needs_its_patch_without_an_accelerator(monkeypatch):
    monkeypatch.setattr(awq, "unpinned_without_accelerator", nullcontext)
    with pytest.raises(RuntimeError, match=r"(?i)pin|accelerator|NVIDIA"):
        quantized(tiny_model("llama"))


@needs_llmcompressor
def test_one_command_makes_all_four_and_agrees_with_a_packed_checkpoint(workshop, undrawn):
    packed = load_model("model")
    with unpinned_without_accelerator():
        one_shot(packed, awq._recipe(packed, Edit("none"), 8))
    packed.save_pretrained("packed", save_compressed=True)
    assert any(name.endswith("weight_packed") for name in load_file("packed/model.safetensors"))
    quantized(workshop.model).save_pretrained("unpacked")

    result = workshop.result("compression model packed unpacked --calibration text.jsonl --make")
    models = {model["name"]: model for model in result["models"]}
    assert [name for name in models if name in METHODS] == list(METHODS)
    packed_error, plain_error = (models[name]["errors"]["block"]["perp"] for name in ("packed", "unpacked"))
    assert packed_error["by_layer"] == pytest.approx(plain_error["by_layer"], rel=1e-3)
