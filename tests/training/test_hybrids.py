"""Models with delta-net or Mamba layers, through the launch script. Mamba's kernels are a stand-in."""

from functools import partial

import pytest
import torch
from torch.nn.functional import linear, rms_norm, silu, softplus

from megatron_ext import Edit
from megatron_ext.geometry import reference
from tests.convert import conversions
from tests.support.comparisons import EDITS, LIMITS, PRECISIONS, STEPS, distance
from tests.support.draws import Case, Comparisons, assert_agrees
from tests.support.layouts import (
    DELTA_NET_SIZES,
    DISTRIBUTED,
    EP,
    EVERYTHING,
    FULL_RECOMPUTE,
    INTERLEAVED,
    MODELS,
    PP,
    SP,
    TP,
    EngineTrainer,
    differences,
    zero,
)
from tests.support.on_te import mamba_ssm
from tests.support.on_te.releases import CI_RELEASE

PATTERN = "--hybrid-layer-pattern"
EXPERTS = "--num-experts 4 --moe-router-topk 2 --moe-token-dispatcher-type alltoall --ffn-hidden-size 32"
slow = pytest.mark.slow


def delta_net(w, x):
    """Token by token: the state decays, and then moves toward mapping the key to the value."""
    qkv, gate, beta, alpha = linear(x, w("in_proj.weight")).split([56, 24, 4, 4], -1)
    taps, padded = w("conv1d.weight")[:, 0].T, torch.cat([qkv.new_zeros(3, *qkv.shape[1:]), qkv])
    q, k, v = silu(sum(tap * padded[i : i + len(x)] for i, tap in enumerate(taps))).split([16, 16, 24], -1)
    q, k = (y.unflatten(-1, (2, 8)).repeat_interleave(2, -2) for y in (q, k))
    q, k = (y / (y.square().sum(-1, keepdim=True) + 1e-6).sqrt() for y in (q, k))
    decay = (-w("A_log").exp() * softplus(alpha + w("dt_bias"))).exp()
    state, outputs = x.new_zeros(x.size(1), 4, 8, 6), []
    for t, value in enumerate(v.unflatten(-1, (4, 6))):
        state = state * decay[t, ..., None, None]
        error = value - torch.einsum("bhk,bhkv->bhv", k[t], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[t].sigmoid(), k[t], error)
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[t], state) * 8**-0.5)
    normed = rms_norm(torch.stack(outputs), [6], w("out_norm.weight"), 1e-5)
    return linear(normed.flatten(-2) * silu(gate), w("out_proj.weight"))


def dense_logits(weights, ids, layers, edit):
    """`layers` has the symbols of each layer's parts."""
    x, scales = weights["embedding.word_embeddings.weight"][ids.T], (edit.parallel_scale, edit.perp_scale)
    for index, parts in enumerate(layers):
        sites = edit.sites if index in edit.layer_indices(len(layers)) else ()

        def w(name, module="self_attention.", index=index):
            return weights[f"decoder.layers.{index}.{module}{name}"]

        for part in parts:
            y = rms_norm(
                x, [32], w("weight", "pre_mlp_layernorm." if part == "-" else "input_layernorm."), 1e-5
            )
            if part == "G":
                update, site = delta_net(w, y), "residual-attn" if len(parts) > 1 else None  # in a GPT
            elif part == "-":
                gate, up = linear(y, w("linear_fc1.weight", "mlp.")).chunk(2, -1)
                update, site = linear(silu(gate) * up, w("linear_fc2.weight", "mlp.")), "residual-mlp"
            else:
                qkv = linear(y, w("linear_qkv.weight")).unflatten(-1, (2, 4, 8)).split([2, 1, 1], -2)
                settings = 8**-0.5, edit.value_site if sites else None, *scales
                output = reference.attention(*(z.flatten(2, 3) for z in qkv), *settings)
                update, site = linear(output.flatten(2), w("linear_proj.weight")), "residual-attn"
            x = x + (reference.edit(update, x, *scales) if site in sites else update)
    (gain,) = (tensor for name, tensor in weights.items() if name.startswith("decoder.final_"))
    return linear(rms_norm(x, [32], gain, 1e-5), weights["embedding.word_embeddings.weight"]).transpose(0, 1)


def error_against_dense(layers, edit, context):
    """The worst relative error among the logits and every weight's gradient."""
    from megatron.core.utils import unwrap_model

    (model,) = unwrap_model(context.model)
    ids = torch.randint(96, (2, 16), generator=torch.Generator().manual_seed(0))
    weights = {name: x.detach().double().requires_grad_() for name, x in model.named_parameters()}
    got, expected = model(ids, None, None), dense_logits(weights, ids, layers, edit)
    incoming = torch.randn(got.shape, generator=torch.Generator().manual_seed(1))
    pairs = zip(
        [got, *torch.autograd.grad(got, [*model.parameters()], incoming)],
        [expected, *torch.autograd.grad(expected, [*weights.values()], incoming.double())],
        strict=True,
    )
    return torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()


@pytest.mark.parametrize(
    ("model", "layers", "chosen", "attention", "mixers", "mlps"),
    [
        ("delta net", ["G-", "*-"] * 2, "2:", [1, 3], [0, 1, 2, 3], [0, 1, 2, 3]),
        ("pattern", "G-*-G-*-", "3:", [2, 6], [0, 2, 4, 6], [1, 3, 5, 7]),
    ],
)
def test_a_hybrid_matches_the_dense_reference_and_resumes(
    train, tmp_path, model, layers, chosen, attention, mixers, mlps
):
    edit = Edit(["value-exclude-self", "residual-attn", "residual-mlp"], 0.25, layers=chosen)
    flags = (
        f"{MODELS[model]} --position-embedding-type none --train-iters 2 --global-batch-size 2",
        f"--dirgeo-site {' '.join(edit.sites)} --dirgeo-parallel-scale 0.25 --dirgeo-layers {chosen}",
    )
    saving = "--dirgeo-log-interval 2 --save-interval 1 --save", tmp_path / "run"
    whole = train(*flags, *saving, inspect=partial(error_against_dense, layers, edit))
    print(f"\nRESULT {model}: {whole.values[0]:.0e}")
    assert whole.values[0] < 1e-4
    assert f"hybrid: value-exclude-self acts in layers {attention[-1]}\n" in whole.log
    assert "has no effect" not in whole.log
    assert "export: NOT POSSIBLE" in whole.log or model != "pattern"
    measured = {}
    for tag in sorted(whole.geometry):
        measured.setdefault(tag[:-2], []).append(int(tag[-2:]))
    assert sorted(measured.values()) == sorted([attention, attention, mixers, mlps])

    rest = train(*flags, "--ckpt-step 1 --load", tmp_path / "run")
    assert (rest.losses, rest.grad_norms) == (whole.losses[1:], whole.grad_norms[1:])
    assert "WARNING" not in "".join(line for line in rest.log.splitlines() if line.startswith("dirgeo"))
    if model == "pattern":
        as_a_gpt = "--dirgeo-change hybrid-layer-pattern --load", tmp_path / "run"
        assert f"Pass {PATTERN} '{layers}'" in train.refusal(flags[1], *as_a_gpt)


REFUSED = {
    f"{MODELS['delta net']} --dirgeo-layers 0,2": ["value-full cannot be applied", "softmax attention"],
    f"{DELTA_NET_SIZES} {PATTERN} G*|G* {PP} --dirgeo-site residual-mlp": ["Choose layers that have an MLP"],
    f"{PATTERN} MK*E/* --use-rope-scaling --rotary-interleaved --reset-attention-mask": [
        *("Recurrent layers ignore", "contains / K M", "mamba-ssm", "K in", "--num-experts needs an E layer"),
        *("--use-rope-scaling is ignored", "--rotary-interleaved is ignored"),
    ],
    f"{PATTERN} G* --dataloader-inter-document-masking": ["cannot keep them apart", "Pass --swiglu"],
}


@pytest.mark.parametrize("flags", REFUSED, ids=["no attention", "no MLP", "symbols", "delta net"])
def test_what_would_be_skipped_or_fail_is_refused(train, flags):
    message = train.refusal("--dirgeo-site value-full", flags, ranks=2 if PP in flags else 1)
    assert [piece for piece in REFUSED[flags] if piece not in message] == []


LAYOUTS = {
    "delta net": {
        "TP": (TP,),
        "SP, PP": (SP, PP),
        "interleaved": (INTERLEAVED,),
        "DP": (DISTRIBUTED, FULL_RECOMPUTE),
    },
    "pattern": {
        "SP": (SP, FULL_RECOMPUTE),
        "uneven PP": (PP, f"{PATTERN} G-*-G|-*-"),
        "interleaved": (PP, f"{PATTERN} G-|*-|G-|*-"),
    },
}


@slow
@pytest.mark.parametrize(("model", "layout"), [(model, x) for model in LAYOUTS for x in LAYOUTS[model]])
def test_a_layout_follows_one_rank(ten_steps, model, layout):
    flags = f"{EVERYTHING} --dirgeo-layers 2: --train-iters 3 --dirgeo-log-interval 3"
    result = ten_steps(model, flags, *LAYOUTS[model][layout], ranks=4 if layout == "SP, PP" else 2)
    found = differences(result, ten_steps.one_rank(model, flags))
    print(f"\nRESULT {model}, {layout}: {found}")
    assert found[0] < 1e-5 and max(found[1:]) < 1e-4


DENSE = f"--swiglu --normalization RMSNorm --disable-bias-linear --num-layers 4 {PATTERN} *-*-"
UNDER_ZERO = {
    "dense": DENSE,
    "pattern": f"{DELTA_NET_SIZES} --num-layers 4 {PATTERN} G-*E {EXPERTS} --moe-aux-loss-coeff 0",
    "delta net": MODELS["delta net"],
}


@pytest.fixture(scope="module")
def comparisons(tokens, tmp_path_factory):
    return Comparisons(EngineTrainer(tokens, tmp_path_factory.mktemp("hybrids")))


@slow
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("model", UNDER_ZERO)
def test_a_hybrid_under_zero_follows_one_rank_and_resumes_there(comparisons, model, stage):
    errors = comparisons.errors(Case(UNDER_ZERO[model], EVERYTHING, [zero(stage)]))
    print(f"\nRESULT {model}, ZeRO-{stage}: {errors}")
    assert_agrees(errors, model != "dense")
    assert errors["gradient"][0] <= 1e-5


@slow
@pytest.mark.parametrize("stage", [1, 3])
def test_mamba_under_zero_follows_megatrons_optimizer(tokens, tmp_path, stage):
    flags = MAMBA, f"{PATTERN} M-*- --num-layers 4 --dirgeo-site value-full --train-iters 3"
    run = partial(EngineTrainer(tokens, tmp_path), *flags, ranks=2, te=CI_RELEASE, before=mamba_ssm.install)
    run(zero(stage), "--save-interval 3 --save", tmp_path / "run").assert_follows(run())


@slow
def test_a_dense_pattern_has_the_fused_path_a_ramp_telemetry_and_a_stock_export(tokens, tmp_path):
    flags = DENSE, "--qk-layernorm --dirgeo-site value-full --dirgeo-log-interval 1 --train-iters 4"
    run = partial(EngineTrainer(tokens, tmp_path), *flags, "--dirgeo-ramp-out 1 3", ranks=2, te=CI_RELEASE)

    def paths_and_logits(context):
        layers = [module for module in context.model[0].modules() if hasattr(module, "qkv_path")]
        return [layer.qkv_path for layer in layers[::2]], conversions.logits_in_training(context)

    fused = run(zero(2), "--save-interval 4 --save", tmp_path / "run", inspect=paths_and_logits)
    plain = run("--dirgeo-qkv-path plain")
    assert fused.values[0][0] == ["fused", "fused"]
    assert distance(fused, plain).within(LIMITS["fp32"]) and len(fused.geometry) == 8
    assert plain.losses[-1] != pytest.approx(run("--dirgeo-ramp-out 3 4").losses[-1], abs=1e-4)
    exported = conversions.export(tmp_path / "run", tmp_path / "exported")
    assert exported.edit.is_none and exported.family == "Qwen3"
    assert not list((tmp_path / "exported").glob("*.py"))
    assert conversions.distance(tmp_path / "exported", fused.values[0][1]) < 1e-4


@slow
@pytest.mark.parametrize(
    "model",
    [
        f"{MODELS['delta net']} {EXPERTS} --attention-output-gate --qk-layernorm --apply-layernorm-1p",
        f"{MODELS['delta net']} --experimental-attention-variant gdn2 --mtp-num-layers 1",
        f"{DELTA_NET_SIZES} {EXPERTS} {PATTERN} G-*E --qk-layernorm",
    ],
    ids=["Qwen3-Next", "gdn2, prediction", "pattern"],
)
def test_a_run_on_transformer_engine_goes_on_locally(train, tmp_path, model):
    flags = model, EDITS["value-full"], "--train-iters 3 --dirgeo-log-interval 1 --gdn-kernel-backend torch"
    on_te = train(*flags, "--save-interval 1 --save", tmp_path, te=CI_RELEASE)
    local = train(*flags, "--ckpt-step 1 --load", tmp_path)
    assert local.losses == pytest.approx(on_te.losses[1:], rel=1e-5)
    assert local.grad_norms == pytest.approx(on_te.grad_norms[1:], rel=1e-4)
    assert local.geometry.keys() == on_te.geometry.keys()


MAMBA = "--mamba-state-dim 8 --mamba-head-dim 8 --mamba-num-groups 2 --disable-mamba-mem-eff-path"
CP = "--context-parallel-size 2"


@slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (MODELS["delta net"], CP),
        (f"{DELTA_NET_SIZES} {PATTERN} G-*-", CP),
        (f"{DELTA_NET_SIZES} {PATTERN} G*E/*E --num-layers 3 {EXPERTS} --moe-router-topk 4", EP),
        (f"{MAMBA} {PATTERN} M-*-M*", SP),
        (f"{MAMBA} {PATTERN} M-*-M*", PP),
    ],
    ids=["delta net, CP", "pattern, CP", "prediction, EP", "Mamba, SP", "Mamba, PP"],
)
def test_exclude_self_on_transformer_engine_follows_torchs_attention_on_one_rank(
    train, tmp_path, model, layout
):
    # In bf16, rounding alone moves the gradient norm of so small a delta net by up to a quarter.
    flags = PRECISIONS["fp16"], "--gdn-kernel-backend torch"
    run = partial(train, model, *flags, te=CI_RELEASE, before=mamba_ssm.install)
    run("--dirgeo-site none --train-iters 1 --save-interval 1 --save", tmp_path)
    run = partial(run, STEPS, "--train-iters 2 --finetune --load", tmp_path)
    expected = run(EDITS["exclude-self"], "--attention-backend local")
    found = distance(run(EDITS["exclude-self"], layout, ranks=2), expected)
    print(f"\nRESULT {found}")
    assert found.within(LIMITS["fp16"])
    assert not distance(run("--dirgeo-site residual-attn residual-mlp"), expected).within(LIMITS["fp16"])
