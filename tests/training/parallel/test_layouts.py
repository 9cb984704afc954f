"""Every layout trains as one rank does. With `-s` the tests print each one's differences."""

from typing import NamedTuple

import pytest

from tests.support.layouts import (
    DISTRIBUTED,
    EP,
    EVERYTHING,
    FULL_RECOMPUTE,
    INTERLEAVED,
    PP,
    SELECTIVE_RECOMPUTE,
    SP,
    TP,
    TWO_MICRO_BATCHES,
    assert_copies_identical,
    differences,
    weights_by_place,
    zero,
)

LOSS, GRADIENT_NORM, TELEMETRY = 1e-5, 1e-4, 1e-4

EDITS = {
    **{
        f"{site}, {scope}": f"--dirgeo-site {site} --dirgeo-scope {scope}"
        for site in ("value-full", "value-exclude-self")
        for scope in ("head", "joint")
    },
    **{site: f"--dirgeo-site {site}" for site in ("residual-attn", "residual-mlp")},
}
COMBINED = {
    "combined": EVERYTHING,
    # Stages that mistook their local layer numbers for global ones would edit other layers.
    "layers 1 and 2": "--dirgeo-site value-exclude-self residual-mlp --dirgeo-layers 1,2 "
    "--dirgeo-parallel-scale 0.3 --dirgeo-perp-scale 0.8",
}
# Padded further, the vocabulary would have more logits than on one rank.
TP_4 = "--tensor-model-parallel-size 4 --sequence-parallel --make-vocab-size-divisible-by 8"


class Case(NamedTuple):
    name: str
    ranks: int
    flags: tuple
    model: str = "GPT"
    edit: str = "combined"
    quick: bool = False


CASES = [
    *(
        Case(name, 2, (flags,), edit=edit)
        for name, flags in (("TP 2", TP), ("TP 2 + SP", SP), ("PP 2", PP))
        for edit in EDITS
    ),
    Case("DP 2, distributed optimizer", 2, (DISTRIBUTED,), edit="value-full, head"),
    Case("TP 2 + SP, full recompute", 2, (SP, FULL_RECOMPUTE), edit="value-full, head"),
    Case("EP 2", 2, (EP,), "MoE", "value-full, head"),
    Case("ZeRO-3, DP 2", 2, (zero(3),), edit="value-full, head"),
    Case("TP 2", 2, (TP,), quick=True),
    Case("TP 2 + SP", 2, (SP,), quick=True),
    Case("DP 2", 2, ()),
    Case("DP 2, distributed optimizer", 2, (DISTRIBUTED, "--overlap-grad-reduce --overlap-param-gather")),
    Case("TP 2 + SP × PP 2", 4, (SP, PP)),
    Case("TP 2 × PP 2", 4, (TP, PP), "Llama"),
    Case("TP 2 + SP × DP 2, distributed optimizer", 4, (SP, DISTRIBUTED), "Llama"),
    Case("PP 2, interleaved", 2, (INTERLEAVED,), "four layers", "layers 1 and 2", quick=True),
    Case("TP 2 + SP, full recompute", 2, (SP, FULL_RECOMPUTE)),
    Case("TP 2, selective recompute", 2, (TP, SELECTIVE_RECOMPUTE)),
    Case("TP 4 + SP, 2 KV heads", 4, (TP_4,)),
    Case("TP 2", 2, (TP,), "one KV head"),
    Case("TP 2", 2, (TP,), "one KV head", "value-exclude-self, head"),
    Case("EP 2", 2, (EP,), "MoE"),
    Case("TP 2 + SP × EP 2", 4, (SP, EP), "MoE"),
    Case("TP 2 + SP", 2, (SP,), "MTP"),
    Case("PP 2", 2, (PP,), "untied MTP"),
    Case("ZeRO-1, DP 2", 2, (zero(1),), quick=True),
    Case("ZeRO-2, DP 2", 2, (zero(2, overlap_comm=True),)),
    Case("ZeRO-3, DP 2", 2, (zero(3),), quick=True),
    Case("ZeRO-1, DP 2, optimizer offload", 2, (zero(1, ["optimizer"]),)),
    Case("ZeRO-2, DP 2, optimizer offload", 2, (zero(2, ["optimizer"]),)),
    Case("ZeRO-3, DP 2, optimizer and parameter offload", 2, (zero(3, ["optimizer", "param"]),)),
    Case("ZeRO-1, TP 2 × DP 2", 4, (zero(1), TP), "Llama"),
    Case("ZeRO-1, TP 2 + SP", 2, (zero(1), SP), quick=True),
    Case("ZeRO-2, TP 2 + SP × DP 2", 4, (zero(2), SP)),
    Case("ZeRO-3, TP 2 + SP × DP 2", 4, (zero(3), SP), "Llama"),
    Case("ZeRO-2, DP 2, full recompute", 2, (zero(2), FULL_RECOMPUTE)),
    Case("ZeRO-3, DP 2, full recompute", 2, (zero(3), FULL_RECOMPUTE)),
    Case("ZeRO-2, TP 2 + SP × DP 2", 4, (zero(2), SP), "MoE"),
    Case("ZeRO-3, DP 2", 2, (zero(3),), "MoE"),
    Case("ZeRO-2, DP 2", 2, (zero(2),), "MTP"),
    Case("ZeRO-3, DP 2, full recompute", 2, (zero(3), FULL_RECOMPUTE), "MTP"),
]


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=() if case.quick else pytest.mark.slow) for case in CASES],
    ids=lambda case: f"{case.name}; {case.model}; {case.edit}".replace("×", "x"),
)
def test_a_layout_follows_one_rank(ten_steps, case):
    edit = (EDITS | COMBINED)[case.edit]
    if case.quick and (SP in case.flags or TP in case.flags):
        edit = f"{edit} {TWO_MICRO_BATCHES}"
    reference = ten_steps.one_rank(case.model, edit)
    assert len(reference.losses) == 10
    assert min(reference.grad_norms) > 0.5, "clipping must be active"
    logged = sum(map(len, reference.geometry.values()))
    assert logged == 4 * 2 * (4 if case.model == "four layers" else 2), "measures × steps × layers"

    result = ten_steps(case.model, edit, *case.flags, ranks=case.ranks, inspect=weights_by_place)
    loss, norm, telemetry = differences(result, reference)
    print(f"\n| {case.name} | {case.model} | {case.edit} | {loss:.0e} | {norm:.0e} | {telemetry:.0e} |")
    assert loss <= LOSS and norm <= GRADIENT_NORM
    assert_copies_identical(result.values)
    assert telemetry <= TELEMETRY


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [
        ("TP 2 + SP × PP 2", 4, (SP, PP)),
        ("DP 2, distributed optimizer", 2, (DISTRIBUTED,)),
        *((f"ZeRO-{stage}, TP 2 + SP × DP 2", 4, (zero(stage), SP)) for stage in (1, 2, 3)),
    ],
)
def test_a_layout_in_bf16_stays_within_rounding_of_one_rank(ten_steps, name, ranks, flags):
    result = ten_steps("GPT", EVERYTHING, "--bf16", *flags, ranks=ranks, inspect=weights_by_place)
    loss, norm, telemetry = differences(result, ten_steps.one_rank("GPT", EVERYTHING, "--bf16"))
    print(f"\n| {name}, bf16 | GPT | combined | {loss:.0e} | {norm:.0e} | {telemetry:.0e} |")
    assert loss <= 3e-3 and norm <= 1e-2 and telemetry <= 3e-2
    assert_copies_identical(result.values)


def without_the_backward_all_reduce():
    import torch

    from megatron_ext.geometry.projection import Projection

    whole = Projection.sum_over_ranks
    Projection.sum_over_ranks = lambda self, partial: (
        whole(self, partial) if torch._C._current_graph_task_id() == -1 else partial
    )


def without_the_sequence_parallel_hook():
    from megatron_ext.compat import prepare_megatron

    prepare_megatron()
    from megatron_ext.training.zero import model

    model.reduce_replicated_gradients = lambda module, config: None


@pytest.mark.parametrize(
    ("flags", "fault"),
    [((TP,), without_the_backward_all_reduce), ((SP, zero(1)), without_the_sequence_parallel_hook)],
)
def test_the_comparison_sees_a_missing_all_reduce(ten_steps, flags, fault):
    run = f"{EVERYTHING} {TWO_MICRO_BATCHES}"
    result = ten_steps("GPT", run, *flags, ranks=2, before=fault, inspect=weights_by_place)
    loss, norm, _ = differences(result, ten_steps.one_rank("GPT", run))
    print(f"\n{fault.__name__}: loss {loss:.0e}, gradient norm {norm:.0e}")
    assert loss > 10 * LOSS and norm > 10 * GRADIENT_NORM
    if fault is without_the_sequence_parallel_hook:
        with pytest.raises(AssertionError, match="copies"):
            assert_copies_identical(result.values)
