"""Megatron's attention block on the fused QKV path, with the Triton kernels, against the dense reference."""

from unittest import mock

import torch

from megatron_ext import Edit
from megatron_ext.geometry import reference
from tests.support.megatron import make_block, make_config
from tests.support.numerics import worst_relative_error
from tests.support.qkv_checks import EPSILON, Layer
from tests.support.te_cases import cumulative
from tests.support.triton_interpreter import interpret_kernels

# isort: split
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.enums import AttnBackend

from megatron_ext.geometry.triton import operators, qkv_passes
from megatron_ext.mcore import add_edit
from megatron_ext.mcore.qkv.paths import obstacle

FULL, EXCLUDE_SELF = "value-full", "value-exclude-self"
SETTINGS = {
    "num_layers": 1,
    "hidden_size": 32,
    "transformer_impl": "transformer_engine",
    "attention_backend": AttnBackend.fused,
    "apply_rope_fusion": True,
    "normalization": "RMSNorm",
    "layernorm_epsilon": EPSILON,
    "add_bias_linear": False,
    "fp16": True,
    "params_dtype": torch.float16,
}
LAYERS = [
    Layer(),
    Layer(site=FULL),
    Layer(3, rotated=8, gain_offset=1.0, site=FULL),
    Layer(2, gain_offset=0.0, site=EXCLUDE_SELF),
    Layer(site=EXCLUDE_SELF, scales=(0.5, 1.5), scope="joint"),
]


def build(layer, fused_qkv=True, spec=None, **settings):
    has_norm = layer.gain_offset is not None
    spec = spec or get_gpt_layer_with_transformer_engine_spec(qk_layernorm=has_norm)
    shape = {
        "num_attention_heads": layer.groups * layer.per_group,
        "num_query_groups": layer.groups,
        "kv_channels": layer.dim,
        "qk_layernorm": has_norm,
        "layernorm_zero_centered_gamma": bool(layer.gain_offset),
    }
    edit = Edit(layer.site or "none", *layer.scales, layer.scope)
    return make_block(add_edit(spec, edit, fused_qkv=fused_qkv), **SETTINGS | shape | settings).layers[0]


class Given(torch.nn.Module):
    """Takes the place of a linear layer, and returns its input."""

    def forward(self, x):
        return x, None


def error(layer, lengths=None, slots=None, **settings):
    """From the QKV projection's output to the output projection's input. `slots` include the padding."""
    attention = build(layer, **settings).self_attention
    attention.linear_qkv = attention.linear_proj = Given()
    slots = slots or lengths
    angles = layer.angles(max(slots or [12]))
    packed = lengths and PackedSeqParams(
        "thd", *[cumulative(lengths)] * 2, *[cumulative(slots)] * 2, *[max(slots)] * 2
    )
    exists = (
        torch.cat([torch.arange(slot) < n for slot, n in zip(slots, lengths, strict=True)]) if packed else ...
    )

    def fused(mixed, *gains):
        weights = dict(zip(("q_layernorm.weight", "k_layernorm.weight"), gains, strict=False))
        options = {"rotary_pos_emb": angles[:, None, None], "packed_seq_params": packed}
        return torch.func.functional_call(attention, weights, (mixed.flatten(2), None), options)[0][exists]

    def dense(mixed, *gains):
        outputs = []
        for document, length in zip(mixed.split(slots or 12), lengths or [12], strict=True):
            qkv = layer.plain_split(document[:length], *gains, angles=angles[:length])
            outputs.append(reference.attention(*qkv, layer.dim**-0.5, layer.site, *layer.scales, layer.scope))
        return torch.cat(outputs).flatten(2)

    mixed, *gains = layer.inputs((sum(slots), 1) if packed else (12, 2))
    # fp16 cannot hold the gradient of a value that is next to zero.
    mixed = torch.randn(mixed.shape, generator=torch.Generator().manual_seed(0))
    return worst_relative_error(fused, dense, [mixed, *gains], torch.float16)


def launches(function):
    launch = mock.Mock(wraps=qkv_passes.launch)
    with mock.patch.object(qkv_passes, "launch", launch), mock.patch.object(operators, "launch", launch):
        function()
    return [call.args[0].fn.__name__ for call in launch.call_args_list]


def check_dense_and_packed_batches_match_the_reference():
    interpret_kernels()
    for layer in LAYERS:
        assert error(layer) < 2e-3, layer
        assert error(layer, [5, 1, 9], [6, 4, 9]) < 2e-3, layer


def check_the_edit_shares_the_passes_also_when_attention_is_recomputed():
    interpret_kernels()
    assert launches(lambda: error(Layer(site=FULL))) == ["split", "forward", "factor", "join"]
    assert launches(lambda: error(Layer(site=EXCLUDE_SELF))) == ["split", "forward", "backward", "join"]
    for site, backward in (FULL, "factor"), (EXCLUDE_SELF, "backward"):
        layer, x, grads = Layer(site=site), torch.randn(7, 2, 32).half(), []

        def step(built, layer=layer, x=x, grads=grads):
            built(x, None, rotary_pos_emb=layer.angles()[:, None, None])[0].float().square().mean().backward()
            grads.append(built.self_attention.linear_qkv.weight.grad)

        step(build(layer))
        recomputing = build(layer, recompute_granularity="selective")
        assert launches(lambda x=recomputing: step(x)) == ["split", "forward", "forward", backward, "join"]
        assert torch.equal(*grads) and grads[0].abs().max() > 0


def check_checkpoint_keys_are_the_same():
    for layer in LAYERS:
        fused, plain = build(layer), build(layer, fused_qkv=False)
        assert (fused.qkv_path, plain.qkv_path) == ("fused", "plain")
        assert list(fused.state_dict()) == list(plain.state_dict())
        assert list(fused.sharded_state_dict()) == list(plain.sharded_state_dict())


def check_a_layer_or_a_call_that_the_kernels_cannot_take_keeps_megatrons_path():
    interpret_kernels()
    layer = Layer(site=FULL)
    own_class = get_gpt_layer_with_transformer_engine_spec()
    own_class.submodules.self_attention.module = type("Own", (SelfAttention,), {})
    assert build(layer, spec=own_class).qkv_path == "plain"
    assert build(layer, rotary_interleaved=True).qkv_path == "plain"

    angles, x = layer.angles(8)[:, None, None], torch.randn(8, 1, 32).half()
    per_token = PackedSeqParams("thd", *[cumulative([3, 5])] * 4, 5, 5)
    for settings, options in [
        ({}, {}),
        ({}, {"rotary_pos_emb": (angles, 2 * angles)}),
        ({}, {"rotary_pos_emb": angles, "packed_seq_params": per_token}),
        ({"no_rope_freq": [1]}, {"rotary_pos_emb": angles}),
    ]:
        fused, plain = (build(layer, choice, **settings)(x, None, **options)[0] for choice in (True, False))
        assert torch.equal(fused, plain), (settings, options.keys())


def check_each_obstacle_is_named():
    allowed = SETTINGS | {"kv_channels": 16}
    assert all(obstacle(make_config(**allowed), path) is None for path in ("fused", "megatron-fused"))
    for settings, words in [
        ({"attention_backend": AttnBackend.local}, "Transformer Engine's attention"),
        ({"apply_rope_fusion": False}, "--no-rope-fusion"),
        ({"rotary_interleaved": True}, "--rotary-interleaved"),
        ({"yarn_rotary_scaling_factor": 4.0}, "YaRN"),
        ({"attention_output_gate": True}, "--attention-output-gate"),
        ({"tensor_model_parallel_size": 6}, "fewer key-value heads"),
        ({"qk_l2_norm": True}, "--qk-l2-norm"),
        ({"qk_layernorm": True, "normalization": "LayerNorm"}, "LayerNorm"),
        ({"fp8_dot_product_attention": True}, "FP8 attention"),
        ({"cpu_offloading": True}, "offloading"),
        ({"attention_cp_layout": "contiguous"}, "contiguous layout"),
    ]:
        config = make_config(**allowed)
        vars(config).update(settings)
        assert all(words in obstacle(config, path) for path in ("fused", "megatron-fused")), settings
        assert obstacle(config, "plain") is None
