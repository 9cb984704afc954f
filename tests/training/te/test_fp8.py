"""The edits under FP8, on Transformer Engine's (TE's) Python over the stand-in for its binary.

With `-s` the tests print what they measure.
"""

from functools import partial

import pytest

from megatron_ext.checkpoints.metadata import saved_arguments
from tests.convert.conversions import config_of, export
from tests.support.checks import check_names, run_check
from tests.support.comparisons import BOTH_RESIDUALS, EDITS, STEPS, distance, edit_plainly
from tests.support.layouts import EP, FULL_RECOMPUTE, SP
from tests.support.on_te.releases import CI_RELEASE, NEWEST, OLDEST
from tests.support.ranks import on_ranks

CHECKS = "tests.mcore.te.checks_fp8"
RECIPES = TENSORWISE, DELAYED = "tensorwise", "delayed"
LOSS_LIMIT, NORM_LIMIT = 3e-2, 5e-2

FULL, EXCLUDE_SELF, FULL_JOINT, EXCLUDE_SELF_JOINT = EDITS.values()
# An untrained update is nearly perpendicular to the stream, and removing the rest hides in FP8's rounding.
HALVED = "--dirgeo-perp-scale 0.5"
RESIDUALS = f"--dirgeo-site {BOTH_RESIDUALS} {HALVED}"
# Exclude-self changes an untrained model too little to show in FP8, unless it reverses the parallel part.
REVERSED = "--dirgeo-parallel-scale -1"
EXCLUDE_SELF += f" {REVERSED}"
# FP8 attention needs heads of 16 channels. The weights keep their shapes.
WIDE_HEADS = "--num-attention-heads 2 --num-query-groups 1 --kv-channels 16"

slow = pytest.mark.slow


def in_fp8(recipe):
    return f"--bf16 --fp8-format hybrid --fp8-recipe {recipe}"


def with_fp8_attention():
    """For `before`. Megatron has no flag for it: a script sets it in its `TransformerConfig`."""
    from megatron.core.transformer import TransformerConfig

    from tests.support.on_te import gpu

    finish = TransformerConfig.__post_init__

    def finish_in_fp8(config):
        config.fp8_dot_product_attention = True
        finish(config)

    TransformerConfig.__post_init__ = finish_in_fp8
    gpu.set_capability((10, 0))  # Hopper has it only with delayed scaling


def what_ran_in_fp8(context):
    """For `inspect`: whether all of TE's linear layers did, and whether attention did."""
    from transformer_engine.pytorch import GroupedLinear, LayerNormLinear, Linear
    from transformer_engine.pytorch.attention.dot_product_attention import _attention_backends

    from tests.support.on_te.binary import NVTE_Fused_Attn_Backend

    linear = [
        x for x in context.model[0].modules() if isinstance(x, Linear | LayerNormLinear | GroupedLinear)
    ]
    kernel = int(_attention_backends["fused_attention_backend"])
    return {x.fp8 for x in linear} == {True}, kernel == NVTE_Fused_Attn_Backend.NVTE_FP8


def follows_bf16(ten_steps, result, model, *flags):
    found = distance(result, ten_steps.one_rank(model, STEPS, *flags))
    print(f"\nloss {found.loss:.1e}, gradient norm {found.gradient_norm:.1e}")
    return found.loss < LOSS_LIMIT and found.gradient_norm < NORM_LIMIT


def linear_case(name, recipe, edit, *flags, model="GPT", ranks=1, te=CI_RELEASE, marks=slow):
    return pytest.param(recipe, edit, flags, model, ranks, te, id=f"{name}; {recipe}", marks=marks)


@pytest.mark.parametrize(
    ("recipe", "edit", "flags", "model", "ranks", "te"),
    [
        linear_case("value-full", TENSORWISE, FULL, marks=()),
        linear_case("value-full", DELAYED, FULL),
        linear_case("exclude-self", TENSORWISE, EXCLUDE_SELF),
        linear_case("exclude-self", DELAYED, EXCLUDE_SELF, marks=()),
        *(linear_case("residuals", recipe, RESIDUALS) for recipe in RECIPES),
        linear_case("full recompute", DELAYED, FULL_JOINT, FULL_RECOMPUTE),
        linear_case("TP 2 + SP", TENSORWISE, EXCLUDE_SELF_JOINT, SP, model="Llama", ranks=2),
        linear_case("CP 2", DELAYED, EXCLUDE_SELF, "--context-parallel-size 2", ranks=2),
        linear_case("EP 2", TENSORWISE, FULL, EP, "--moe-grouped-gemm", model="MoE", ranks=2),
        linear_case(OLDEST, TENSORWISE, FULL, te=OLDEST),
        linear_case(NEWEST, DELAYED, EXCLUDE_SELF, te=NEWEST),
    ],
)
def test_fp8_linear_layers_follow_bf16(ten_steps, recipe, edit, flags, model, ranks, te):
    result = ten_steps(
        model, STEPS, edit, in_fp8(recipe), *flags, ranks=ranks, te=te, inspect=what_ran_in_fp8
    )
    assert result.values == [(True, False)] * ranks
    assert follows_bf16(ten_steps, result, model, edit, "--bf16", "")


@slow
@pytest.mark.parametrize(
    ("edit", "faulty_flags", "fault"),
    [
        (FULL, f"--dirgeo-site {BOTH_RESIDUALS}", None),
        (EXCLUDE_SELF, f"--dirgeo-site {BOTH_RESIDUALS} {REVERSED}", None),
        (RESIDUALS, f"--dirgeo-site residual-mlp {HALVED}", None),
        (RESIDUALS, f"--dirgeo-site residual-attn {HALVED}", None),
        (FULL, "--dirgeo-site none", partial(edit_plainly, detach_value=True)),
    ],
    ids=["value-full", "exclude-self", "residual-attn", "residual-mlp", "value's gradient"],
)
def test_the_limits_see_what_is_lost(ten_steps, edit, faulty_flags, fault):
    result = ten_steps("GPT", STEPS, faulty_flags, in_fp8(TENSORWISE), te=CI_RELEASE, before=fault)
    assert not follows_bf16(ten_steps, result, "GPT", edit, "--bf16", "")


@slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_fp8_attention_follows_bf16(ten_steps, recipe):
    options = {"te": CI_RELEASE, "before": with_fp8_attention, "inspect": what_ran_in_fp8}
    result = ten_steps("GPT", STEPS, FULL, WIDE_HEADS, in_fp8(recipe), **options)
    assert result.values == [(True, True)]
    assert follows_bf16(ten_steps, result, "GPT", FULL, WIDE_HEADS, "--bf16")


@slow
def test_exclude_self_refuses_fp8_attention_before_training(train):
    flags = EXCLUDE_SELF, WIDE_HEADS, in_fp8(DELAYED)
    assert "fp8_dot_product_attention" in train.refusal(*flags, te=CI_RELEASE, before=with_fp8_attention)


@pytest.mark.parametrize("te", [CI_RELEASE, *(pytest.param(x, marks=slow) for x in (OLDEST, NEWEST))])
def test_the_attention_module(te):
    on_ranks(lambda: [run_check(CHECKS, name) for name in check_names(CHECKS)], te=te)


@slow
@pytest.mark.parametrize(
    "name", ["value_full_under_context_parallelism", "the_unedited_ring_has_wrong_gradients"]
)
def test_the_attention_module_on_two_ranks(name):
    on_ranks(lambda: run_check(CHECKS, name), 2, te=CI_RELEASE)


def bytes_saved_by_each_layer(context):
    """For `inspect`: for 16 tokens. It is a difference of two lengths, which leaves the weights out."""
    import torch
    from megatron.core.fp8_utils import get_fp8_context
    from megatron.core.utils import unwrap_model

    model = unwrap_model(context.model[0]).train()

    def saved(layer, length):
        storages = set()

        def note(x):
            storages.add(x.untyped_storage())
            return x

        stream = torch.randn(length, 1, model.config.hidden_size, dtype=torch.bfloat16, requires_grad=True)
        with get_fp8_context(model.config), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            layer(stream, None, rotary_pos_emb=model.rotary_pos_emb(length))
        return sum(storage.nbytes() for storage in storages)

    return [saved(layer, 32) - saved(layer, 16) for layer in model.decoder.layers]


def saved_ratio(train, site, recipe, groups, **options):
    """Of an edited layer to an unedited one, with heads of a real size."""
    shape = f"--num-layers 2 --hidden-size 256 --num-attention-heads 2 --num-query-groups {groups}"
    edit = f"--dirgeo-site {site} --dirgeo-layers 1 --train-iters 1 --global-batch-size 2"
    result = train(shape, edit, in_fp8(recipe), te=CI_RELEASE, inspect=bytes_saved_by_each_layer, **options)
    unedited, edited = result.values[0]
    print(f"\n{edited} bytes for {unedited}: {edited / unedited:.3f}")
    return edited / unedited


@slow
@pytest.mark.parametrize("site", ["value-full", "value-exclude-self"])
@pytest.mark.parametrize(("recipe", "groups"), [(TENSORWISE, 1), (DELAYED, 2)])
def test_a_value_edit_saves_no_more_activations(train, site, recipe, groups):
    assert 1 < saved_ratio(train, site, recipe, groups) <= 1.01


@slow
@pytest.mark.parametrize(("recipe", "limit"), [(TENSORWISE, 1.1), (DELAYED, 1.2)])
def test_fp8_attention_costs_the_16_bit_tensors_that_it_does_not_keep(train, recipe, limit):
    """Those are the values and, under delayed scaling, the output."""
    assert 1 < saved_ratio(train, "value-full", recipe, 2, before=with_fp8_attention) <= limit


@slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_resume_and_export(train, tmp_path, recipe):
    saved = tmp_path / "saved"
    flags = "--num-layers 2 --train-iters 4 --num-query-groups 4 --swiglu --normalization RMSNorm", FULL
    flags += in_fp8(recipe), "--fp8-amax-history-len 4 --fp8-amax-compute-algo max"
    whole = train(*flags, "--save-interval 2 --save", saved, te=CI_RELEASE)
    resumed = train(*flags, "--ckpt-step 2 --load", saved, te=CI_RELEASE)
    assert (resumed.losses, resumed.grad_norms) == (whole.losses[2:], whole.grad_norms[2:])

    assert saved_arguments(saved / "iter_0000004").fp8 == "hybrid"
    assert export(saved, tmp_path / "exported").agreement.difference < 1e-4
    assert "value-full" in str(config_of(tmp_path / "exported"))
