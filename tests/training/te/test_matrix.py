"""Every site trains on Transformer Engine (TE) as it does on one rank of the local backend.

All of it runs on the stand-in for TE's binary. With `-s` the tests print each layout's differences.
"""

from functools import partial
from typing import NamedTuple

import pytest

from tests.support.comparisons import (
    BOTH_RESIDUALS,
    EDITS,
    EVERY_EXPERT,
    LIMITS,
    PRECISIONS,
    STEPS,
    distance,
    edit_plainly,
    kernel_of_attention,
)
from tests.support.layouts import (
    DISTRIBUTED,
    EP,
    FULL_RECOMPUTE,
    INTERLEAVED,
    PP,
    SELECTIVE_RECOMPUTE,
    SP,
    TP,
    zero,
)
from tests.support.on_te.releases import CI_RELEASE, NEWEST, OLDEST

FULL, EXCLUDE_SELF, FULL_JOINT, EXCLUDE_SELF_JOINT = EDITS
BY_HEAD, JOINT = (FULL, EXCLUDE_SELF), (FULL_JOINT, EXCLUDE_SELF_JOINT)

PACKED = "--dataloader-inter-document-masking --calculate-per-token-loss"
WINDOW = "--window-size 5,0"
GROUPED = "--moe-grouped-gemm"
OVERLAPPED = f"{DISTRIBUTED} --overlap-grad-reduce --overlap-param-gather"
FLASH, UNFUSED = "--attention-backend flash", "--attention-backend unfused"
EXCHANGES = ("p2p", "a2a", "all_gather")


def cp(exchange, ranks=2):
    return f"--context-parallel-size {ranks} --cp-comm-type {exchange}"


class Case(NamedTuple):
    name: str
    ranks: int = 1
    flags: tuple = ()
    """For the run on TE alone."""
    model: str = "GPT"
    shared: str = ""
    """Flags that change the numbers, and so are given to both runs."""
    edits: tuple = BY_HEAD
    precision: str = "bf16"
    kernel: str = "fused"
    gpu: tuple = (9, 0)
    quick: tuple = ()
    """The edits that `make test` runs."""
    every_release: bool = False

    @property
    def micro_batches(self):
        """Two on each rank: they accumulate gradients, in half the passes that four would take."""
        splits_the_batch = "DP 2" in self.name or "EP 2" in self.name
        return "" if splits_the_batch else "--micro-batch-size 16"


in_fp32 = partial(Case, edits=(FULL,), precision="fp32", kernel="unfused")
on_flash = partial(Case, edits=(FULL,), kernel="flash")

CASES = [
    Case("one rank", edits=BY_HEAD + JOINT, quick=BY_HEAD, every_release=True),
    Case("one rank", model="GPT-2", quick=(FULL,)),
    Case("one rank", model="Llama", precision="fp16"),
    Case("one rank", model="latent", quick=(EXCLUDE_SELF,), every_release=True),
    Case("window", shared=WINDOW),
    Case("packed", shared=PACKED, edits=BY_HEAD + JOINT, every_release=True),
    Case("packed", model="latent", shared=PACKED),
    Case("packed, window, sm120", shared=f"{PACKED} {WINDOW}", gpu=(12, 0), quick=BY_HEAD),
    Case("TP 2 + SP", 2, (SP,), "Llama", edits=BY_HEAD + JOINT, quick=JOINT, every_release=True),
    Case("TP 2", 2, (TP,), "one KV head"),
    Case("TP 2 + SP", 2, (SP,), "latent"),
    Case("TP 2 + SP, full recompute", 2, (SP, FULL_RECOMPUTE), "MTP", quick=(FULL,), every_release=True),
    Case("selective recompute", flags=(SELECTIVE_RECOMPUTE,), quick=(FULL,)),
    Case("PP 2, interleaved", 2, (INTERLEAVED,), "four layers", quick=(EXCLUDE_SELF,)),
    Case("TP 2 + SP × PP 2, packed", 4, (SP, PP), shared=PACKED),
    Case("EP 2, grouped GEMM", 2, (EP, GROUPED), "MoE", EVERY_EXPERT, quick=(EXCLUDE_SELF,)),
    Case("DP 2, distributed optimizer", 2, (OVERLAPPED,)),
    Case("ZeRO-1, TP 2 + SP", 2, (zero(1), SP)),
    Case("ZeRO-2, DP 2", 2, (zero(2),)),
    Case(
        "ZeRO-3, DP 2, full recompute",
        2,
        (zero(3), FULL_RECOMPUTE),
        quick=(EXCLUDE_SELF,),
        every_release=True,
    ),
    *(
        Case(f"CP 2 {x}", 2, (cp(x),), edits=BY_HEAD + JOINT, quick=BY_HEAD, every_release=True)
        for x in EXCHANGES
    ),
    *(
        Case(f"CP 2 {x} × TP 2 + SP", 4, (cp(x), SP), "GPT-2", edits=(EXCLUDE_SELF, *JOINT))
        for x in EXCHANGES
    ),
    Case("CP 2 p2p, packed", 2, (cp("p2p"),), shared=PACKED, quick=(EXCLUDE_SELF,), every_release=True),
    Case("CP 2 p2p, packed, sm120", 2, (cp("p2p"),), shared=PACKED, gpu=(12, 0)),
    Case("CP 2 a2a, packed", 2, (cp("a2a"),), shared=PACKED, every_release=True),
    Case("CP 2 all_gather, packed", 2, (cp("all_gather"),), shared=PACKED),
    *(Case(f"CP 2 {x}, window", 2, (cp(x),), shared=WINDOW) for x in ("a2a", "all_gather")),
    Case("CP 2 p2p, selective recompute", 2, (cp("p2p"), SELECTIVE_RECOMPUTE), "latent"),
    Case("CP 2 a2a, full recompute", 2, (cp("a2a"), FULL_RECOMPUTE), "MTP"),
    Case("CP 2 p2p × PP 2", 4, (cp("p2p"), PP)),
    Case("CP 2 p2p, distributed optimizer", 2, (cp("p2p"), OVERLAPPED)),
    Case("CP 4 p2p", 4, (cp("p2p", 4),)),
    Case("CP 4 a2a+p2p", 4, (cp("a2a+p2p", 4), "--hierarchical-context-parallel-sizes 2 2")),
    on_flash("flash-attn", flags=(FLASH,), edits=(FULL, FULL_JOINT), quick=(FULL,), every_release=True),
    on_flash("flash-attn, packed, window, sm80", shared=f"{PACKED} {WINDOW}", gpu=(8, 0)),
    on_flash("flash-attn, selective recompute", flags=(FLASH, SELECTIVE_RECOMPUTE), model="GPT-2"),
    *(on_flash(f"flash-attn, CP 2 {x}", 2, (FLASH, cp(x))) for x in EXCHANGES),
    on_flash("flash-attn, CP 2 p2p, packed", 2, (FLASH, cp("p2p")), shared=PACKED),
    Case("unfused", flags=(UNFUSED,), edits=(FULL, FULL_JOINT), kernel="unfused"),
    in_fp32("one rank", edits=(FULL, FULL_JOINT), quick=(FULL,), every_release=True),
    in_fp32("window", model="GPT-2", shared=WINDOW),
    in_fp32("one rank", model="latent"),
    in_fp32("TP 2 + SP", 2, (SP,), "Llama", edits=(FULL, FULL_JOINT), quick=(FULL_JOINT,)),
    in_fp32("TP 2 + SP, full recompute", 2, (SP, FULL_RECOMPUTE), "MTP"),
    in_fp32("PP 2, interleaved", 2, (INTERLEAVED,), "four layers"),
    in_fp32("EP 2, grouped GEMM", 2, (EP, GROUPED), "MoE", every_release=True),
    in_fp32("DP 2, distributed optimizer", 2, (OVERLAPPED,)),
    in_fp32("ZeRO-1, TP 2 + SP", 2, (zero(1), SP), "Llama"),
    in_fp32("ZeRO-2, DP 2", 2, (zero(2),)),
    in_fp32("ZeRO-3, DP 2", 2, (zero(3),), "MoE"),
]


def launches():
    for release in (CI_RELEASE, OLDEST, NEWEST):
        for case in CASES:
            edits = case.edits if release == CI_RELEASE else case.edits[:2] * case.every_release
            for edit in edits:
                quick = release == CI_RELEASE and edit in case.quick
                name = f"{case.name}; {case.model}; {case.precision}; {edit}; {release}".replace("×", "x")
                yield pytest.param(case, edit, release, id=name, marks=() if quick else pytest.mark.slow)


def on_gpu(capability):
    from tests.support.on_te import gpu

    gpu.set_capability(capability)


@pytest.mark.parametrize(("case", "edit", "release"), list(launches()))
def test_te_follows_one_rank_of_the_local_backend(ten_steps, case, edit, release):
    flags = STEPS, case.micro_batches, EDITS[edit], PRECISIONS[case.precision], case.shared
    options = {"te": release, "before": partial(on_gpu, case.gpu), "inspect": kernel_of_attention}
    result = ten_steps(case.model, *flags, *case.flags, ranks=case.ranks, **options)
    assert result.values == [[case.kernel]] * case.ranks
    assert len(result.losses) == 4 and result.geometry

    found = distance(result, ten_steps.one_rank(case.model, *flags))
    figures = " | ".join(f"{figure:.0e}" for figure in found)
    print(f"\n| {case.name} | {case.model} | {case.precision} | {edit} | {release} | {figures} |")
    assert found.within(LIMITS[case.precision])


def without_the_gradient_of_the_diagonal():
    """Exclude-self hands the kernel a changed output, and the change carries that gradient."""
    from tests.support.on_te.binary.flash_math import Attention

    backward = Attention.backward

    def with_the_true_output(attention, index, q, k, v, output, *rest):
        return backward(attention, index, q, k, v, attention.forward(index, q, k, v)[0], *rest)

    def on_train_start(*args, **kwargs):  # after the start-up check, which would notice
        Attention.backward = with_the_true_output
        return train(*args, **kwargs)

    from megatron.training import training

    train, training.train = training.train, on_train_start


@pytest.mark.parametrize(
    ("edit", "faulty_flags", "fault"),
    [
        (FULL, f"--dirgeo-site {BOTH_RESIDUALS}", None),
        (FULL, "--dirgeo-site value-full residual-attn", None),
        (EXCLUDE_SELF, EDITS[FULL], None),
        (FULL, "--dirgeo-site none", partial(edit_plainly, detach_value=True)),
        (EXCLUDE_SELF, EDITS[EXCLUDE_SELF], without_the_gradient_of_the_diagonal),
    ],
    ids=["value edit", "residual edit", "self message", "value's gradient", "diagonal's gradient"],
)
def test_the_limits_of_bf16_see_what_is_lost(ten_steps, edit, faulty_flags, fault, request):
    steps = STEPS, CASES[0].micro_batches
    result = ten_steps("GPT", *steps, faulty_flags, "--bf16", te=CI_RELEASE, before=fault)
    found = distance(result, ten_steps.one_rank("GPT", *steps, EDITS[edit], "--bf16", ""))
    print(f"\n| The {request.node.callspec.id} | {found.loss:.0e} | {found.gradient_norm:.0e} |")
    assert found.loss > LIMITS["bf16"].loss or found.gradient_norm > LIMITS["bf16"].gradient_norm
