"""The edits under features that the local backend lacks, or whose random numbers it does not share.

All of it runs on the stand-in for Transformer Engine's (TE's) binary.
"""

import json
import random
from functools import partial

import pytest

from tests.support.comparisons import EDITS, LIMITS, STEPS, distance, edit_plainly, kernel_of_attention
from tests.support.layouts import DISTRIBUTED, FULL_RECOMPUTE, PP, SELECTIVE_RECOMPUTE, SP, zero
from tests.support.on_te.releases import CI_RELEASE, NEWEST
from tests.support.patches import leave_out

FULL, EXCLUDE_SELF = EDITS["value-full"], EDITS["exclude-self"]
DROPOUT = "--attention-dropout 0.1 --hidden-dropout 0.1"
slow = pytest.mark.slow


def assert_follows(result, reference):
    found = distance(result, reference)
    print(f"\nloss {found.loss:.0e}, gradient norm {found.gradient_norm:.0e}")
    assert found.within(LIMITS["bf16"])


def feature(name, flags, kernel="fused", ranks=1, release=CI_RELEASE, marks=slow):
    return pytest.param(flags, kernel, ranks, release, id=name, marks=marks)


@pytest.mark.parametrize(
    ("flags", "kernel", "ranks", "release"),
    [
        feature("dropout, selective recompute", f"{DROPOUT} {SELECTIVE_RECOMPUTE}", marks=()),
        feature("dropout, full recompute", f"{DROPOUT} {FULL_RECOMPUTE}"),
        feature("dropout, CP 2", f"{DROPOUT} --context-parallel-size 2", ranks=2),
        feature("dropout, window", f"{DROPOUT} --window-size 5,0", "flash"),
        feature("dropout, unfused", f"{DROPOUT} --attention-backend unfused", "unfused"),
        feature(
            "learnt sinks, qk-clip", "--softmax-type learnable --qk-clip --qk-clip-threshold 2", marks=()
        ),
        feature("fixed sinks, largest logit", "--softmax-type off-by-one --log-max-attention-logit"),
        feature(
            "sinks, CP 2", "--softmax-type learnable --context-parallel-size 2 --cp-comm-type a2a", ranks=2
        ),
        feature(
            "softcapping", "--attn-logit-softcapping 2 --attention-backend unfused", "unfused", release=NEWEST
        ),
        feature("fp32 residual", "--fp32-residual-connection", marks=()),
        feature("fused residual norm", "--normalization RMSNorm --fused-residual-rmsnorm"),
        feature("output gate", "--attention-output-gate"),
        feature("MLP recompute", f"{SELECTIVE_RECOMPUTE} --recompute-modules mlp --disable-bias-linear"),
    ],
)
def test_value_full_and_the_residual_sites_follow_the_plain_formula(train, flags, kernel, ranks, release):
    run = partial(
        train, STEPS, "--num-layers 2 --dirgeo-log-interval 0 --bf16", flags, ranks=ranks, te=release
    )
    result = run(FULL, inspect=kernel_of_attention)
    assert result.values == [[kernel]] * ranks
    assert_follows(result, run("--dirgeo-site none", before=edit_plainly))


@slow
@pytest.mark.parametrize(
    "flags",
    [
        "--hidden-dropout 0.1",
        "--fp32-residual-connection",
        "--attention-output-gate",
        "--softmax-type learnable",
        "--softmax-type off-by-one --window-size 5,0",
    ],
)
def test_exclude_self_follows_torchs_attention_between_the_same_layers(train, flags):
    def draw_no_seed():  # cuDNN draws one even without dropout, and torch's attention does not
        import torch

        from tests.support.on_te.binary import attention

        attention.new_rng_state = lambda: torch.zeros(2, dtype=torch.int64)

    run = partial(train, "--num-layers 2 --bf16", STEPS, EXCLUDE_SELF, flags, te=CI_RELEASE)
    result = run(before=draw_no_seed, inspect=kernel_of_attention)
    assert result.values == [["fused"]]
    assert_follows(result, run("--attention-backend local"))


@slow
def test_learnt_sinks_get_the_same_gradient_on_two_context_ranks_as_on_one(train, tmp_path):
    def of_the_sinks(context):
        weights = context.model[0].named_parameters()
        return [x for name, p in weights if "softmax_offset" in name for x in p.main_grad.tolist()]

    flags = "--num-layers 2 --bf16 --softmax-type learnable --train-iters 1"
    train(flags, "--dirgeo-site none --save-interval 1 --save", tmp_path / "start", te=CI_RELEASE)
    split = "--context-parallel-size 2 --cp-comm-type a2a"
    run = partial(train, flags, "--finetune --load", tmp_path / "start", te=CI_RELEASE, inspect=of_the_sinks)
    for edit in ("--dirgeo-site none", FULL, EXCLUDE_SELF):
        (expected,) = run(edit).values
        limit = 0.05 * max(map(abs, expected))
        assert run(edit, split, ranks=2).values == [pytest.approx(expected, abs=limit)] * 2
    unpatched = partial(leave_out, "count_sink_gradient_once")
    assert "--softmax-type learnable" in train.refusal(
        flags, FULL, split, ranks=2, te=CI_RELEASE, before=unpatched
    )


@slow
@pytest.mark.parametrize("site", ["value-full", "value-exclude-self"])
def test_value_sites_follow_torchs_attention_between_hyper_connections(train, site):
    flags = "--enable-mhc-connections --spec tests.training.te.specs hyper_connections"
    run = partial(train, "--num-layers 2 --bf16", STEPS, "--dirgeo-site", site, flags, te=CI_RELEASE)
    result = run(inspect=kernel_of_attention)
    assert result.values == [["fused"]]
    assert_follows(result, run("--attention-backend local"))
    assert not distance(result, run("--dirgeo-site none")).within(LIMITS["bf16"])


@slow
@pytest.mark.parametrize("edit", [FULL, EXCLUDE_SELF], ids=["value-full", "exclude-self"])
def test_the_packing_scheduler_follows_torchs_attention_on_one_rank(ten_steps, tmp_path, edit):
    generator, path = random.Random(0), tmp_path / "documents.jsonl"
    texts = (" ".join(map(str, generator.choices(range(90), k=generator.randint(3, 15)))) for _ in range(120))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    packing = "--use-varlen-dataset --calculate-per-token-loss --max-seqlen-per-dp-cp-rank 32"
    flags = (
        "--train-iters 4 --dirgeo-log-interval 0 --micro-batch-size 1 --bf16",
        packing,
        "--data-path",
        path,
    )
    run = partial(ten_steps, "GPT", edit, *flags, te=CI_RELEASE)
    reference = run("--attention-backend local")
    for layout, ranks in (((SP, PP), 4), ((zero(2),), 2), (("--context-parallel-size 2",), 2)):
        assert_follows(run(*layout, ranks=ranks), reference)


ATTENTION = "qkv_linear core_attn attn_proj"
NORMS_TOO = f"{ATTENTION} attn_norm mlp_norm"


@pytest.mark.parametrize(
    ("edit", "modules"),
    [
        pytest.param(FULL, ATTENTION, id="value-full, by module"),
        pytest.param(EXCLUDE_SELF, ATTENTION, id="exclude-self, by module", marks=slow),
        pytest.param("--dirgeo-site value-full", NORMS_TOO, id="value-full, norms", marks=slow),
        pytest.param("--dirgeo-site value-exclude-self", NORMS_TOO, id="exclude-self, norms", marks=slow),
        pytest.param(FULL, None, id="value-full, by layer", marks=slow),
        pytest.param(EXCLUDE_SELF, None, id="exclude-self, by layer", marks=slow),
    ],
)
def test_offloading_activations_changes_nothing(train, edit, modules):
    offloaded = []

    def lift_the_test_for_cuda():
        from tests.support.on_te.offloading import offload_on_the_cpu

        offloaded.append(offload_on_the_cpu(fine_grained=bool(modules)))

    def keep_the_updates():  # as under offloading; rebuilding them rounds differently
        from megatron_ext.mcore import spec

        spec.stream_stays_in_place = lambda config: False

    by_module = f"--fine-grained-activation-offloading --offload-modules {modules}"
    flags = f"{by_module} --min-offloaded-tensor-size 1" if modules else "--cpu-offloading-num-layers 2"
    run = partial(train, edit, "--bf16 --train-iters 3", te=CI_RELEASE)
    result = run(flags, before=lift_the_test_for_cuda, inspect=lambda context: offloaded[0])
    stock = run("--dirgeo-qkv-path plain", before=keep_the_updates)
    assert (16, 2, 2, 8) in result.values[0], "a value must have been offloaded"
    assert (result.losses, result.grad_norms) == (stock.losses, stock.grad_norms)


@slow
@pytest.mark.parametrize(
    ("edit", "layout"),
    [
        pytest.param(FULL, (DROPOUT, DISTRIBUTED), id="dropout, distributed optimizer"),
        pytest.param(EXCLUDE_SELF, ("--hidden-dropout 0.1", zero(3)), id="ZeRO-3"),
        pytest.param(EXCLUDE_SELF, ("--context-parallel-size 2",), id="CP 2"),
        pytest.param(EDITS["value-full, joint"], (SP,), id="TP 2 + SP"),
    ],
)
def test_three_and_three_steps_equal_six(ten_steps, tmp_path, edit, layout):
    run = partial(ten_steps.train, edit, *layout, "--bf16 --save-interval 3", ranks=2, te=CI_RELEASE)
    whole = run("--save", tmp_path)
    rest = run("--ckpt-step 3 --load", tmp_path)
    assert (rest.losses, rest.grad_norms) == (whole.losses[3:], whole.grad_norms[3:])
