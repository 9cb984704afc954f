"""Training on each QKV path follows the plain one. It runs in Triton's interpreter and on TE's stand-in."""

import pytest

from tests.support.comparisons import LIMITS, PRECISIONS, STEPS, distance
from tests.support.layouts import (
    DISTRIBUTED,
    FULL_RECOMPUTE,
    MODELS,
    PP,
    SELECTIVE_RECOMPUTE,
    SP,
    EngineTrainer,
    zero,
)
from tests.support.on_te.releases import CI_RELEASE, NEWEST, OLDEST

FULL, EXCLUDE_SELF = "--dirgeo-site value-full", "--dirgeo-site value-exclude-self"
JOINT = f"{EXCLUDE_SELF} --dirgeo-scope joint"
MULTI_HEAD = "--num-query-groups 4"
PACKED = "--dataloader-inter-document-masking --calculate-per-token-loss"
CP = "--context-parallel-size 2 --cp-comm-type"
OVERLAPPED = f"{DISTRIBUTED} --overlap-grad-reduce --overlap-param-gather"
SHORT = "--bf16 --num-layers 1 --train-iters 1 --global-batch-size 2"


def interpret():
    from megatron_ext.geometry.triton import qkv_passes, tiles
    from tests.support.triton_interpreter import interpret_megatrons_kernels

    interpret_megatrons_kernels()
    plan = tiles.plan

    def larger_tiles(heads, groups, width, program):
        """The interpreter's time goes by the number of programs."""
        return plan(heads, groups, width, program._replace(elements_per_warp=2048, min_warps=4))

    tiles.plan = qkv_passes.plan = larger_tiles


def paths_of_layers(context):
    return {
        layer.qkv_path for chunk in context.model for layer in chunk.modules() if hasattr(layer, "qkv_path")
    }


def case(name, model, *flags, ranks=1, precision="bf16", path="fused", te=CI_RELEASE, quick=False):
    marks = () if quick else pytest.mark.slow
    return pytest.param(model, flags, ranks, precision, path, te, id=name, marks=marks)


LLAMA = MODELS["Llama"]
CASES = [
    case("multi-head", MULTI_HEAD, FULL, quick=True),
    case("QK-norm, TP 2 + SP, packed", LLAMA, EXCLUDE_SELF, SP, PACKED, ranks=2),
    case("none", "", "--dirgeo-site none"),
    case("fp32, QK-norm", f"{LLAMA} --apply-layernorm-1p", FULL, precision="fp32"),
    case(
        "fp32, QK-norm, TP 2 + SP, joint", LLAMA, FULL, "--dirgeo-scope joint", SP, ranks=2, precision="fp32"
    ),
    case("fp32, QK-norm, overlapped gathers", LLAMA, FULL, OVERLAPPED, ranks=2, precision="fp32"),
    case("fp16, half rotated", "--rotary-percent 0.5", EXCLUDE_SELF, precision="fp16"),
    case("a layer without rotary positions", "--no-rope-freq 2", FULL),
    case("flash-attn", MULTI_HEAD, FULL, "--attention-backend flash"),
    case("selective recompute", MULTI_HEAD, FULL, SELECTIVE_RECOMPUTE),
    case("selective recompute, exclude-self", "", EXCLUDE_SELF, SELECTIVE_RECOMPUTE),
    case("full recompute, MTP, joint", MODELS["MTP"], JOINT, SP, FULL_RECOMPUTE, ranks=2),
    case("PP 2, packed", MULTI_HEAD, FULL, PP, PACKED, ranks=2),
    case("ZeRO-2, QK-norm", LLAMA, EXCLUDE_SELF, zero(2), ranks=2),
    case("ZeRO-3", MULTI_HEAD, FULL, zero(3), ranks=2),
    *(
        case(f"CP 2 {exchange}, {name}", model, *flags, f"{CP} {exchange}", ranks=2)
        for exchange in ("p2p", "a2a", "all_gather")
        for name, model, *flags in [
            ("multi-head", MULTI_HEAD, FULL),
            ("multi-head, packed", MULTI_HEAD, FULL, PACKED),
            ("exclude-self, packed", LLAMA, EXCLUDE_SELF, PACKED),
        ]
    ),
    *(
        case(f"TE {te}", f"{LLAMA} {MULTI_HEAD}", FULL, PACKED, f"{CP} p2p", ranks=2, te=te)
        for te in (OLDEST, NEWEST)
    ),
    case("Megatron's", "--rotary-percent 0.5", FULL, path="megatron-fused"),
    case("Megatron's, CP 2", "", EXCLUDE_SELF, f"{CP} p2p", ranks=2, path="megatron-fused"),
    # Its kernel runs a program for each token, which is slow in Triton's interpreter.
    case("Megatron's, QK-norm", LLAMA, EXCLUDE_SELF, "--global-batch-size 16", path="megatron-fused"),
]


@pytest.mark.parametrize(("model", "flags", "ranks", "precision", "path", "te"), CASES)
def test_training_follows_the_plain_path(tokens, tmp_path, model, flags, ranks, precision, path, te):
    train, flags = (
        EngineTrainer(tokens, tmp_path),
        (model, STEPS, "--micro-batch-size 16", PRECISIONS[precision], *flags),
    )
    options = {"ranks": ranks, "te": te, "inspect": paths_of_layers}
    chosen = "" if path == "fused" else f"--dirgeo-qkv-path {path}"
    result = train(*flags, chosen, before=interpret, **options)
    plain = train(*flags, "--dirgeo-qkv-path plain", **options)
    assert (result.values, plain.values) == ([{path}] * ranks, [{"plain"}] * ranks)
    assert f"QKV path: {path}\n" in result.log and f"the {path} QKV path matches the plain one" in result.log
    found = distance(result, plain)
    print(found)
    assert len(result.losses) == 4 and found.within(LIMITS[precision])


def test_a_resume_is_exact_and_may_change_the_path(train, tmp_path):
    flags = LLAMA, EXCLUDE_SELF, SHORT, "--train-iters 3"
    whole = train(*flags, "--save-interval 2 --save", tmp_path / "run", te=CI_RELEASE)
    resume = *flags, "--ckpt-step 2 --load", tmp_path / "run"
    resumed = train(*resume, te=CI_RELEASE)
    assert (resumed.losses, resumed.grad_norms) == (whole.losses[2:], whole.grad_norms[2:])
    plain = train(*resume, "--dirgeo-qkv-path plain", te=CI_RELEASE, inspect=paths_of_layers)
    assert plain.values == [{"plain"}] and plain.losses == pytest.approx(whole.losses[2:], abs=1e-2)


def test_the_launch_says_why_it_keeps_the_plain_path(train):
    result = train(SHORT, FULL, "--rotary-interleaved", te=CI_RELEASE, inspect=paths_of_layers)
    assert result.values == [{"plain"}]
    assert "QKV path: plain, not fused: it cannot run with --rotary-interleaved" in result.log


@pytest.mark.parametrize(
    ("path", "flags", "reason"),
    [
        ("fused", ["--position-embedding-type learned_absolute"], "--position-embedding-type rope"),
        ("fused", [LLAMA, zero(3)], "--qk-layernorm under ZeRO-3"),
        ("megatron-fused", ["--rotary-interleaved"], "--rotary-interleaved"),
        ("megatron-fused", [PACKED], "packed batches"),
        ("megatron-fused", ["--num-layers 2 --no-rope-freq 2"], "--no-rope-freq"),
        ("megatron-fused", [LLAMA, "--rotary-percent 0.5"], "--rotary-percent"),
    ],
)
def test_a_path_that_was_asked_for_and_cannot_run_is_refused(tokens, tmp_path, path, flags, reason):
    train = EngineTrainer(tokens, tmp_path)
    message = train.refusal(SHORT, FULL, *flags, f"--dirgeo-qkv-path {path}", te=CI_RELEASE)
    assert f"--dirgeo-qkv-path {path} is not possible here" in message and reason in message


def lose_the_edits_own_gradients():
    from megatron_ext.geometry.qkv import fused

    fused._LinkedPasses.add_own_grads = lambda *arguments: None


def never_restart_the_positions():
    from megatron_ext.geometry.qkv import passes

    locate = passes.locate
    passes.locate = lambda starts, *arguments: locate(starts[[0, -1]], *arguments)


@pytest.mark.parametrize(
    ("fault", "flags"), [(lose_the_edits_own_gradients, ""), (never_restart_the_positions, PACKED)]
)
def test_the_start_up_check_stops_a_faulty_path_and_names_the_switch(train, fault, flags):
    message = train.refusal(SHORT, FULL, flags, te=CI_RELEASE, before=fault)
    assert "The fused QKV path is" in message and "Pass --dirgeo-qkv-path plain" in message
