"""`add_edit` on real Megatron layers. test_spec.py runs these on a forked rank."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from megatron_ext import DirgeoError, Edit
from megatron_ext.geometry import reference
from tests.support.megatron import local_spec, make_block, make_config

# isort: split
from megatron.core.extensions import transformer_engine
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules

from megatron_ext.mcore import add_edit
from megatron_ext.mcore.attention import with_core_attention
from megatron_ext.mcore.meter import GeometryMeter
from megatron_ext.mcore.refusals import check_supported

LENGTH = 13
EDITS = [
    Edit("none"),
    Edit("value-full"),
    Edit("value-exclude-self"),
    Edit("residual-attn"),
    Edit("residual-mlp", layers="0"),
    Edit(["value-full", "residual-mlp"], 0.5, 1.5, "joint", "0,2"),
    Edit(["value-exclude-self", "residual-attn"], -0.5, 0, "joint", "-2:"),
]


def stream():
    return torch.randn(LENGTH, 2, 24, generator=torch.Generator().manual_seed(1))


def dense_block(block, x, edit, visible=None, observe=lambda *_: None):
    """The whole block from its weights alone, in fp64."""
    scales = edit.parallel_scale, edit.perp_scale
    weights = {name: p.double() for name, p in block.named_parameters()}

    def apply(function, name, x, *args):
        return function(
            x, *args, weights[f"layers.{index}.{name}.weight"], weights[f"layers.{index}.{name}.bias"]
        )

    def add(site, z, update):
        observe(index, site, update, z)
        return z + (reference.edit(update, z, *scales) if site in sites else update)

    x = x.double()
    for index in range(3):
        sites = edit.sites if index in edit.layer_indices(3) else ()
        qkv = apply(F.linear, "self_attention.linear_qkv", apply(F.layer_norm, "input_layernorm", x, [24]))
        q, k, v = qkv.unflatten(-1, (2, 5, 8)).split([3, 1, 1], dim=-2)
        q, k, v = (part.flatten(2, 3) for part in (q, k, v))
        observe(index, "qkv", q, k, v)
        site = edit.value_site if sites else None
        sinks = block.layers[index].self_attention.core_attention.softmax_offset
        sinks = None if sinks is None else sinks.double()
        o = reference.attention(q, k, v, 8**-0.5, site, *scales, edit.scope, visible, sinks)
        x = add("residual-attn", x, apply(F.linear, "self_attention.linear_proj", o.flatten(2)))
        hidden = F.gelu(apply(F.linear, "mlp.linear_fc1", apply(F.layer_norm, "pre_mlp_layernorm", x, [24])))
        x = add("residual-mlp", x, apply(F.linear, "mlp.linear_fc2", hidden))
    return x


def assert_same(block, got, expected, other=None):
    """Outputs, and the gradients of every parameter."""
    incoming = stream().flip(0)[:, : got.size(1)]
    pairs = zip(
        [got, *torch.autograd.grad(got, block.parameters(), incoming)],
        [expected, *torch.autograd.grad(expected, (other or block).parameters(), incoming.to(expected))],
        strict=True,
    )
    for a, b in pairs:
        assert (a - b).abs().max() <= 1e-5 * b.abs().max().clamp_min(1)


def check_every_site_matches_a_dense_block():
    for edit in EDITS:
        block = make_block(add_edit(local_spec(), edit))
        assert_same(block, block(stream(), None), dense_block(block, stream(), edit))
        with torch.no_grad():
            evaluated = block.eval()(stream(), None)
        torch.testing.assert_close(evaluated, block.train()(stream(), None))


def check_sinks_match_a_dense_block():
    for kind in ("learnable", "off-by-one"):
        for edit in (*EDITS[:3], EDITS[-1]):
            block = make_block(add_edit(local_spec(), edit), softmax_type=kind)
            assert_same(block, block(stream(), None), dense_block(block, stream(), edit))
        block = make_block(add_edit(local_spec(), EDITS[1]), softmax_type=kind, attention_dropout=1e-12)
        assert_same(block, block(stream(), None), dense_block(block, stream(), EDITS[1]))


def check_attention_dropout_keeps_the_edit():
    """The rate is high enough to choose that path, and too low to drop anything."""
    for edit in (EDITS[1], EDITS[-2]):
        block = make_block(add_edit(local_spec(), edit), attention_dropout=1e-12)
        assert_same(block, block(stream(), None), dense_block(block, stream(), edit))


def check_masks_windows_and_packing():
    position = torch.arange(LENGTH)
    causal = position[:, None] >= position
    document = (position >= 4).int() + (position >= 9).int()
    documents = causal & (document[:, None] == document)
    bounds = torch.tensor([0, 4, 9, LENGTH], dtype=torch.int32)
    packed = PackedSeqParams("thd", bounds, bounds, max_seqlen_q=5, max_seqlen_kv=5)
    for edit in EDITS[:4]:
        block = make_block(add_edit(local_spec(), edit))
        expected = partial(dense_block, block, edit=edit, visible=documents)
        assert_same(block, block(stream(), ~documents[None, None]), expected(stream()))
        assert_same(block, block(stream()[:, :1], None, packed_seq_params=packed), expected(stream()[:, :1]))
        block = make_block(add_edit(local_spec(), edit), window_size=(3, 0))
        window = causal & (position[:, None] - position <= 3)
        assert_same(block, block(stream(), None), dense_block(block, stream(), edit, window))


def check_attention_settings_mean_what_they_do_in_the_stock_layer():
    for settings in [
        {"apply_query_key_layer_scaling": True},
        {"softmax_scale": 0.9},
        {"attn_logit_softcapping": 2.0},
        {"softmax_type": "learnable"},
        {"window_size": (2, 0), "window_attn_skip_freq": 2},
        {"attention_output_gate": True},
    ]:
        if not settings.keys() <= vars(make_config()).keys():  # on an older Megatron
            continue
        stock = make_block(local_spec(), **settings)
        block = make_block(add_edit(local_spec(), Edit("value-full", 1, 1)), **settings)
        assert_same(block, block(stream(), None), stock(stream(), None), stock)
        edited = make_block(add_edit(local_spec(), Edit("value-full")), **settings)
        assert (edited(stream(), None) - stock(stream(), None)).abs().max() > 0.1, settings


def check_a_residual_edit_comes_before_dropout():
    layer = make_block(add_edit(local_spec(), Edit("residual-mlp"))).layers[0]
    update, bias = stream().flip(0), torch.ones(24)
    added = layer.mlp_bda(True, False)((update, bias), stream(), 0.5) - stream()
    kept = added != 0
    assert 0.3 < kept.float().mean() < 0.7
    torch.testing.assert_close(added[kept], 2 * reference.edit(update + bias, stream(), 0, 1)[kept])


def check_no_parameter_or_checkpoint_key_changes():
    spec = local_spec()
    untouched = copy.deepcopy(spec)
    stock, edited = make_block(spec), make_block(add_edit(spec, EDITS[-1]))
    assert repr(spec.submodules.self_attention) == repr(untouched.submodules.self_attention)
    assert (spec.module, spec.params) == (untouched.module, untouched.params)
    assert list(stock.state_dict()) == list(edited.state_dict())
    metadata = {"dp_cp_group": torch.distributed.group.WORLD}
    stock_keys, keys = (
        {name: shard.key for name, shard in block.sharded_state_dict(metadata=metadata).items()}
        for block in (stock, edited)
    )
    assert keys == stock_keys


def hybrid_of(block, edit, pattern="*-*-*-"):
    """Megatron's hybrid stack, with the weights of `block`: each of its layers becomes two."""
    from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
    from megatron.core.models.hybrid.hybrid_layer_specs import MLPLayer
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer.spec_utils import build_module

    whole = local_spec().submodules
    parts = {"attention_layer": ("input_layernorm", "self_attention", "self_attn_bda")}
    parts["mlp_layer"] = ("pre_mlp_layernorm", "mlp", "mlp_bda")
    layers = {
        slot: ModuleSpec(kind, submodules=type(whole)(**{name: getattr(whole, name) for name in parts[slot]}))
        for slot, kind in zip(parts, (local_spec().module, MLPLayer), strict=True)
    }
    stack = build_module(
        add_edit(ModuleSpec(HybridStack, submodules=HybridStackSubmodules(**layers)), edit),
        make_config(num_layers=len(pattern), is_hybrid_model=True),
        layer_type_list=list(pattern),
        post_layer_norm=False,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )
    for index, layer in enumerate(stack.layers):
        for name in parts["mlp_layer" if index % 2 else "attention_layer"][:2]:
            for path, weight in getattr(block.layers[index // 2], name).named_parameters():
                owner, _, leaf = path.rpartition(".")
                setattr(getattr(layer, name).get_submodule(owner), leaf, weight)
    return stack


def check_a_hybrid_stack_matches_a_dense_block():
    block = make_block(local_spec())
    in_hybrid = {"0": "0:2", "0,2": "0:2,4:6", "-2:": "-4:"}
    for edit in EDITS:
        stack = hybrid_of(block, replace(edit, layers=in_hybrid.get(edit.layers, edit.layers)))
        assert_same(block, stack(stream(), None), dense_block(block, stream(), edit))
    with pytest.raises(DirgeoError, match="value-full would change nothing"):
        hybrid_of(block, Edit("value-full", layers="1,3"))


def check_block_specs_and_users_own_classes():
    class Layer(local_spec().module):
        pass

    class Attention(DotProductAttention):
        pass

    def with_core(spec, core):
        attention = with_core_attention(spec.submodules.self_attention, core)
        return replace(spec, submodules=replace(spec.submodules, self_attention=attention))

    edit = Edit("value-full", layers="1:")
    own = with_core(replace(local_spec(), module=Layer), Attention)
    layers = TransformerBlockSubmodules([own] * 3)
    # Megatron's builder overwrites core attention in a finished spec under --attention-backend local.
    overwritten = with_core(add_edit(local_spec(), edit), DotProductAttention)
    for spec in (add_edit(layers, edit), add_edit(ModuleSpec(TransformerBlock, submodules=layers), edit)):
        assert isinstance(make_block(spec).layers[1], Layer)
        assert isinstance(make_block(spec).layers[1].self_attention.core_attention, Attention)
    for spec in (add_edit(layers, edit), overwritten):
        block = make_block(spec)
        assert_same(block, block(stream(), None), dense_block(block, stream(), edit))

    with pytest.raises(DirgeoError, match="cannot edit the core attention"):
        make_block(add_edit(own, Edit("value-exclude-self")))
    with pytest.raises(DirgeoError, match="already has the edit"):
        add_edit(add_edit(layers, edit), Edit("none"))
    with pytest.raises(DirgeoError, match="Cannot add an edit"):
        add_edit(local_spec, edit)
    with pytest.raises(DirgeoError, match="dynamic batching"):
        block.layers[0].self_attention.flash_decode_and_prefill()


def check_transformer_engines_class_is_subclassed_and_edited():
    class StandIn(torch.nn.Module):
        """Has TE's call signature and output shape; tests/mcore/te covers TE's own code."""

        def __init__(self, **settings):
            super().__init__()
            self.softmax_offset = None

        def forward(self, query, key, value, mask, attn_mask_type, attention_bias, packed_seq_params):
            return reference.attention(query, key, value, 8**-0.5).flatten(2)

    spec = local_spec()
    spec.submodules.self_attention.submodules.core_attention = StandIn
    edit = Edit("value-full", scope="joint", layers="1:")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformer_engine, "HAVE_TE", True)
        patch.setattr(transformer_engine, "TEDotProductAttention", StandIn)
        block = make_block(add_edit(spec, edit))
        assert (
            type(make_block(add_edit(spec, Edit("none"))).layers[1].self_attention.core_attention) is StandIn
        )
    assert isinstance(block.layers[1].self_attention.core_attention, StandIn)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("megatron_ext.mcore.te.value_edit._attention_is_in_fp8", lambda: False)
        assert_same(block, block(stream(), None), dense_block(block, stream(), edit))


VALUE, EXCLUDE_SELF, RESIDUAL = (
    {"value-full", "value-exclude-self"},
    {"value-exclude-self"},
    {"residual-attn", "residual-mlp"},
)
TE = {"transformer_impl": "transformer_engine"}
REFUSED = [
    (VALUE, "--flash-decode", {"flash_decode": True}),
    (VALUE, "--cache-mla-latents", {"cache_mla_latents": True}),
    (VALUE, "--experimental-attention-variant", {"experimental_attention_variant": "dsa"}),
    (VALUE, "--use-kitchen-attention", {"use_kitchen_attention": True}),
    (VALUE, "fp8_multi_head_attention", {"fp8_multi_head_attention": True}),
    (VALUE, "use_fused_mla_q_uproj", {"use_fused_mla_q_uproj": True}),
    (VALUE, "use_fused_mla_kv_rope_quant", {"use_fused_mla_kv_rope_quant": True}),
    (EXCLUDE_SELF, "--attention-dropout 0", {"attention_dropout": 0.1}),
    (
        EXCLUDE_SELF,
        "--attention-cp-layout",
        {"context_parallel_size": 2, "attention_cp_layout": "contiguous"},
    ),
    (set(), "", {"context_parallel_size": 2, "qk_clip": True, "log_max_attention_logit": True}),
    (EXCLUDE_SELF, "fp8_dot_product_attention", {"fp8_dot_product_attention": True}),
    (EXCLUDE_SELF, "--attn-logit-softcapping", {"attn_logit_softcapping": 30.0}),
    (set(), "", {"softmax_type": "learnable"}),
    (EXCLUDE_SELF, "--batch-invariant-mode", {"batch_invariant_mode": True}),
    (EXCLUDE_SELF, "--attention-backend fused", TE | {"bf16": True, "attention_backend": AttnBackend.flash}),
    (EXCLUDE_SELF, "--bf16", TE | {"attention_backend": AttnBackend.fused}),
    (RESIDUAL, "--enable-mhc-connections", {"enable_mhc_connections": True}),
    (RESIDUAL, "--wide-residual", {"wide_residual": object()}),
    (RESIDUAL, "--inference-fuse-tp-communication", {"inference_fuse_tp_communication": True}),
    (RESIDUAL, "--moe-shortcut-connection", {"moe_shortcut_connection": True}),
    *(
        ({site}, norm, {"fine_grained_activation_offloading": True, "offload_modules": [norm]})
        for site, norm in [("residual-attn", "attn_norm"), ("residual-mlp", "mlp_norm")]
    ),
    (set(), "", TE | {"bf16": True, "attention_backend": AttnBackend.fused, "fp8": "hybrid"}),
]


def check_fp8_attention_is_refused_in_a_ring_under_every_edit():
    def build(**settings):
        config = make_config()
        vars(config).update(fp8="hybrid", fp8_dot_product_attention=True, context_parallel_size=2)
        vars(config).update(settings)
        check_supported(config, Edit("none"))

    for kind in (None, "p2p", "a2a+p2p", ["a2a", "p2p", "a2a"]):
        with pytest.raises(DirgeoError, match="wrong gradients under --cp-comm-type p2p"):
            build(cp_comm_type=kind)
    for settings in (
        {"cp_comm_type": "a2a"},
        {"context_parallel_size": 1},
        {"fp8_dot_product_attention": False},
    ):
        build(**settings)


def check_each_bypass_is_refused_for_its_sites_alone():
    for sites, flag, settings in REFUSED:
        config = make_config()
        vars(config).update(settings)
        for site in {"none", *VALUE, *RESIDUAL}:
            if site in sites:
                with pytest.raises(DirgeoError, match=f"{site} cannot run with .*{flag}"):
                    check_supported(config, Edit(site))
            else:
                check_supported(config, Edit(site))
    with pytest.raises(DirgeoError, match="--attention-dropout"):
        make_block(add_edit(local_spec(), Edit("value-exclude-self")), attention_dropout=0.1)
    (config := make_config()).cuda_graph_impl = "transformer_engine"
    with pytest.raises(DirgeoError, match="later tokens"):
        check_supported(config, Edit("none"))
    for edit in (Edit("drop-diagonal"), Edit("value-full", heads="0")):
        with pytest.raises(DirgeoError, match="for analysis"):
            make_block(add_edit(local_spec(), edit))


def check_refusals_name_real_flags():
    from argparse import ArgumentParser

    from megatron.training.arguments import add_megatron_arguments

    from megatron_ext.settings.table import ROWS

    known = add_megatron_arguments(ArgumentParser())._option_string_actions
    named = {row.label(conflict).split()[0] for row in ROWS for conflict in row.conflicts}
    unknown = {flag for flag in named if flag.startswith("--")} - known.keys()
    assert not unknown, unknown


def check_the_meter_counts_the_sinks():
    block, expected = make_block(add_edit(local_spec(), EDITS[2]), softmax_type="off-by-one"), []

    def observe(layer, site, *qkv):
        if site == "qkv":
            one_hot = torch.eye(LENGTH).double()[:, None, None].expand(-1, 2, 2, -1)
            weights = reference.attention(*qkv[:2], one_hot, 8**-0.5, sinks=one_hot.new_zeros(6))
            expected.append(weights.diagonal(0, 0, 3).mean().item())

    dense_block(block, stream(), EDITS[2], observe=observe)
    with (meter := GeometryMeter(3, torch.device("cpu"))).attached([block]):
        block(stream(), None)
    assert torch.div(*meter.totals[:, 3].T).tolist() == pytest.approx(expected, rel=1e-4)


def check_the_meter_reads_the_geometry_before_the_edit():
    edit, expected = EDITS[-2], torch.zeros(3, 4, dtype=torch.float64)

    def ratio(y, r):
        parallel = reference.edit(y, r, 1, 0)
        return (parallel.norm(dim=-1) / (y - parallel).norm(dim=-1)).mean()

    def observe(layer, site, *tensors):
        if site != "qkv":
            expected[layer, 1 if site == "residual-attn" else 2] = ratio(*tensors)
            return
        q, k, v = tensors
        # The first token returns its own value, and has no ratio.
        expected[layer, 0] = ratio(reference.attention(q, k, v, 8**-0.5)[1:], v.repeat_interleave(3, 2)[1:])
        one_hot = torch.eye(LENGTH).double()[:, None, None].expand(-1, 2, 2, -1)
        expected[layer, 3] = reference.attention(q, k, one_hot, 8**-0.5).diagonal(0, 0, 3).mean()

    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    block = make_block(add_edit(local_spec(), edit), **recompute)
    with torch.no_grad():
        dense_block(block, stream(), edit, observe=observe)
    meter = GeometryMeter(3, torch.device("cpu"))
    with meter.attached([block]):
        measured = block(stream().requires_grad_(), None)
        measured.sum().backward()
    assert torch.equal(measured, block(stream(), None))
    totals, counts = meter.totals.unbind(-1)
    assert counts[0].tolist() == [12 * 2 * 6, 13 * 2, 13 * 2, 13 * 2 * 6]
    torch.testing.assert_close(totals / counts, expected, rtol=1e-4, atol=0)
