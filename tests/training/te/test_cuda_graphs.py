"""The launch script under each kind of CUDA graph, on the stand-ins for the graphs and for TE's binary."""

import math
import sys

import pytest

from tests.support.comparisons import EDITS
from tests.support.layouts import DISTRIBUTED, FULL_RECOMPUTE, MODELS, PP, SP, EngineTrainer
from tests.support.on_te import cuda_graphs
from tests.support.on_te.releases import CI_RELEASE
from tests.support.patches import leave_out
from tests.support.ranks import on_ranks
from tests.support.training import VOCABULARY

FULL, EXCLUDE_SELF, _, JOINT = EDITS.values()
WHOLE, LOCAL, TE = (f"--cuda-graph-impl {kind}" for kind in ("full_iteration", "local", "transformer_engine"))
OPTIMIZER = "--optimizer-cuda-graph"
# The second step is captured. Graphs bring another generator, so the weights are drawn on the CPU.
STEPS = "--train-iters 4 --global-batch-size 2 --cuda-graph-warmup-steps 1 --use-cpu-initialization"
STEPS += " --dirgeo-qkv-path plain"
FUSED, TWO_MICRO_BATCHES = "--dirgeo-qkv-path fused", "--global-batch-size 4"
DOCUMENTS, FALLING = "--dataloader-inter-document-masking", "--lr-decay-style linear"
slow = pytest.mark.slow


@pytest.fixture
def train(tokens, tmp_path):
    return EngineTrainer(tokens, tmp_path)


def replays(context):
    return cuda_graphs.Graph.replays


def keep_the_updates():
    """As under graphs. Rebuilding them in the backward pass rounds differently."""
    from megatron_ext.mcore import spec

    spec.stream_stays_in_place = lambda config: False


def in_graphs(train, *flags, before=None, **options):
    def install():
        cuda_graphs.install()
        return before and before()

    return train(STEPS, *flags, te=CI_RELEASE, before=install, inspect=replays, **options)


def case(name, graph, *flags, ranks=1, marks=slow):
    return pytest.param(graph, flags, ranks, id=name, marks=marks)


@pytest.mark.parametrize(
    ("graph", "flags", "ranks"),
    [
        case("whole", WHOLE, EXCLUDE_SELF, "--bf16 --eval-iters 1 --eval-interval 2", DISTRIBUTED, marks=()),
        case("local, fused path", LOCAL, FULL, "--bf16", FUSED, marks=()),
        case("whole, fused path", WHOLE, EXCLUDE_SELF, "--bf16", FUSED, TWO_MICRO_BATCHES),
        case("TE, fused path", TE, EXCLUDE_SELF, "--bf16", FUSED, TWO_MICRO_BATCHES),
        case("local", LOCAL, FULL, "--bf16", TWO_MICRO_BATCHES),
        case("TE", TE, EXCLUDE_SELF, "--bf16"),
        case("TE, value-full", TE, FULL, "--bf16"),
        case("local, exclude-self", LOCAL, EXCLUDE_SELF, "--bf16"),
        case("local, torch's layers", LOCAL, EXCLUDE_SELF, "--bf16 --transformer-impl local"),
        case("whole, torch's layers", WHOLE, FULL, "--bf16 --transformer-impl local"),
        case("whole, constant loss scale", WHOLE, FULL, "--fp16 --loss-scale 64"),
        case("whole, recompute", WHOLE, EXCLUDE_SELF, "--bf16", MODELS["MTP"], FULL_RECOMPUTE),
        case("whole, TP 2", WHOLE, JOINT, "--bf16", SP, ranks=2),
        case("whole, PP 2", WHOLE, EXCLUDE_SELF, "--bf16", PP, TWO_MICRO_BATCHES, ranks=2),
        case("whole, CP 2", WHOLE, EXCLUDE_SELF, "--bf16 --context-parallel-size 2", ranks=2),
        case("TE, beside experts", f"{TE} --cuda-graph-modules attn", FULL, "--bf16", MODELS["MoE"]),
        case("TE, packed", f"{TE} --cuda-graph-modules mlp", FULL, "--bf16 --micro-batch-size 1", DOCUMENTS),
    ],
)
def test_replays_train_exactly_as_a_run_without_graphs(train, graph, flags, ranks):
    result = in_graphs(train, graph, *flags, ranks=ranks)
    assert min(result.values) >= 3
    eager = train(STEPS, *flags, te=CI_RELEASE, before=keep_the_updates, ranks=ranks)
    assert (result.losses, result.grad_norms) == (eager.losses, eager.grad_norms)


def test_a_wait_for_the_gpu_in_a_captured_step_is_caught(train):
    def wait_in_the_forward_step():
        from megatron_ext.training.step import forward

        fetch = forward.next_batch
        forward.next_batch = lambda *args: (batch := fetch(*args), int(batch.tokens.min()))[0]

    with pytest.raises(AssertionError, match=cuda_graphs.REFUSAL):
        in_graphs(train, WHOLE, FULL, "--bf16", before=wait_in_the_forward_step)


@slow
def test_token_ids_are_still_checked_in_a_step_that_is_replayed(train):
    def spoil_the_last_step():
        from megatron.core.datasets.gpt_dataset import GPTDataset

        read = GPTDataset.__getitem__
        GPTDataset.__getitem__ = lambda data, index: (
            (sample := read(data, index)) | {"tokens": sample["tokens"] + VOCABULARY * (index == 7)}
        )

    with pytest.raises(AssertionError, match=r"(?s)iteration +3/.*dirgeo: A sample has the token id"):
        in_graphs(train, WHOLE, FULL, "--bf16", before=spoil_the_last_step)


@pytest.mark.parametrize("optimizer", [DISTRIBUTED, pytest.param("", marks=slow, id="plain")])
def test_a_captured_optimizer_saves_and_resumes_with_its_graph_or_without(train, tmp_path, optimizer):
    flags = FULL, "--bf16", FALLING, optimizer
    whole = in_graphs(train, OPTIMIZER, *flags, "--save-interval 1 --save", tmp_path / "saved")
    for graph, count in ((OPTIMIZER, 2), ("", 0)):
        rest = in_graphs(train, graph, *flags, "--ckpt-step 1 --load", tmp_path / "saved")
        assert rest.values == [count]
        assert rest.losses == pytest.approx(whole.losses[1:], rel=0, abs=0 if graph else 1e-3)


@slow
def test_a_save_fails_without_its_patch(train, tmp_path):
    def unpatched():
        leave_out("compare_steps_as_numbers")
        cuda_graphs.install()

    flags = STEPS, OPTIMIZER, FULL, "--bf16", DISTRIBUTED, "--save-interval 1 --save", tmp_path
    with pytest.raises(AssertionError, match=r"steps: \{tensor"):
        train(*flags, te=CI_RELEASE, before=unpatched)


GROWING = "--start-weight-decay 0 --end-weight-decay 9 --weight-decay-incr-style linear"
EXPERTS = f"{MODELS['MoE']} --moe-layer-freq 1"
# The graph, the other flags, a piece of the refusal, and what happens without it: an error, or other numbers.
REFUSED = [
    (WHOLE, "--fp16 --initial-loss-scale 64 --loss-scale-window 1", "first loss scale", None),
    (OPTIMIZER, f"--bf16 {GROWING}", "first weight decay", None),
    (WHOLE, f"--bf16 {DOCUMENTS}", f"document lengths of {DOCUMENTS}", cuda_graphs.REFUSAL),
    (LOCAL, f"--bf16 {DOCUMENTS}", f"document lengths of {DOCUMENTS}", "no matching cudagraph"),
    (TE, f"--bf16 {DOCUMENTS}", f"document lengths of {DOCUMENTS}", "only Tensor inputs"),
    (f"{TE} --cuda-graph-modules mlp", f"--bf16 {DOCUMENTS}", "document lengths of", "must match the size"),
    (WHOLE, "--bf16 --timing-log-level 1", "--timing-log-level 1", cuda_graphs.REFUSAL),
    (WHOLE, f"--bf16 {EXPERTS}", "tokens on the host", cuda_graphs.REFUSAL),
    (f"{LOCAL} --cuda-graph-modules attn", f"--bf16 {EXPERTS}", "tokens on the host", cuda_graphs.REFUSAL),
    (OPTIMIZER, "--fp16 --loss-scale 64", "overflow check that --fp16", cuda_graphs.REFUSAL),
    (OPTIMIZER, "--bf16 --log-num-zeros-in-grad", "--log-num-zeros-in-grad", cuda_graphs.REFUSAL),
]


@pytest.mark.parametrize(
    ("graph", "flags", "message"),
    [
        *(row[:3] for row in REFUSED),
        (OPTIMIZER, "--optimizer sgd", "first learning rate"),
        ("--cuda-graph-scope full_iteration", "--fp16", "first loss scale"),
    ],
)
def test_what_a_graph_cannot_follow_is_refused(train, graph, flags, message):
    assert message in train.refusal(FULL, graph, flags, te=CI_RELEASE)


def test_a_growing_batch_is_refused(train):
    def without_a_fixed_batch():
        index = sys.argv.index("--global-batch-size")
        del sys.argv[index : index + 2]

    flags = FULL, WHOLE, "--bf16 --step-batch-size-schedule '0:2 64:4'"
    assert "number of micro-batches fixed" in train.refusal(*flags, before=without_a_fixed_batch)


@slow
@pytest.mark.parametrize(("graph", "flags", "message", "error"), REFUSED)
def test_each_refusal_is_needed(train, graph, flags, message, error):
    def allow_it():
        from megatron_ext.training import rules

        rules.graph_rules = lambda args: ()

    if error:
        with pytest.raises(AssertionError, match=error):
            in_graphs(train, graph, FULL, flags, before=allow_it)
    else:
        stays = keep_the_updates if graph == WHOLE else None
        eager = train(STEPS, FULL, flags, te=CI_RELEASE, before=stays)
        result = in_graphs(train, graph, FULL, flags, before=allow_it)
        assert result.grad_norms[0] == eager.grad_norms[0]
        assert result.grad_norms != pytest.approx(eager.grad_norms, rel=1e-3)


def test_every_spelling_of_a_graph_is_known_before_megatron_translates_it():
    def verdicts():
        from megatron.training.arguments import parse_args

        from megatron_ext.settings.table import uses_cuda_graphs

        found = []
        for flags in spellings:
            sys.argv[1:] = flags.split()
            found.append(uses_cuda_graphs(parse_args()))
        return found

    spellings = [LOCAL, "--enable-cuda-graph", "--external-cuda-graph", "--cuda-graph-scope full_iteration"]
    spellings += ["--cuda-graph-modules full_iteration", "--cuda-graph-modules attn", OPTIMIZER]
    assert on_ranks(verdicts) == [[True] * 5 + [False] * 2]


@slow
@pytest.mark.parametrize(
    ("stage", "lose_the_edit"),
    [*((name, False) for name in ("local", "te", "iteration", "optimizer")), ("te", True)],
)
def test_qualify_trains_under_each_graph_and_sees_a_lost_edit(tmp_path, stage, lose_the_edit):
    def run():
        from megatron_ext.qualify.correctness import training
        from megatron_ext.qualify.stages import STAGES, Context

        cuda_graphs.install()
        if lose_the_edit:
            from megatron_ext.mcore.te.value_edit import TEValueEdit
            from megatron_ext.training.checks import preflight

            TEValueEdit.start_editing = preflight.compare_with_reference = lambda *args, **kwargs: None
        (arguments,) = (each.arguments for each in STAGES if each.name == f"train-graphs-{stage}")
        context = Context("cuda", math.inf, tmp_path, [sys.executable, "-m", "tests.support.on_te"])
        (check,) = training.in_graphs(context, *arguments).values()
        return check(), cuda_graphs.Graph.replays

    [(result, count)] = on_ranks(run, te=CI_RELEASE)
    print(result.detail)
    assert result.status == ("failed" if lose_the_edit else "passed") and count, result
    assert (tmp_path / "saved/iter_0000008").is_dir()
