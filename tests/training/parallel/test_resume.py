"""A stop costs nothing, under either engine and from one to the other."""

import os
from functools import partial

import numpy
import pytest

from tests.support.layouts import DISTRIBUTED, EP, EVERYTHING, MODELS, PP, SP, stored_tensors, zero
from tests.support.patches import leave_out

RESHARDABLE = f"{DISTRIBUTED} --dist-ckpt-optim-fully-reshardable"
slow = pytest.mark.slow


def assert_same_tensors(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [key for key in ours if not ours[key].equal(theirs[key])] == []


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        pytest.param(2, ("--bf16", RESHARDABLE), id="distributed optimizer, bf16"),
        pytest.param(2, ("--bf16", zero(3)), id="ZeRO-3, bf16"),
        pytest.param(4, ("--bf16", SP, PP), id="TP 2 + SP x PP 2, bf16", marks=slow),
        pytest.param(2, ("--bf16", zero(1)), id="ZeRO-1, bf16", marks=slow),
        pytest.param(2, ("--bf16", zero(2, ["optimizer"])), id="ZeRO-2, offload, bf16", marks=slow),
        pytest.param(2, (zero(2),), id="ZeRO-2", marks=slow),
        pytest.param(2, (zero(3, ["optimizer", "param"], sub_group_size=3000),), id="ZeRO-3", marks=slow),
    ],
)
def test_three_and_three_steps_equal_six(train, tmp_path, ranks, flags):
    flags = EVERYTHING, "--swiglu --hidden-dropout 0.1 --lr-decay-style cosine --save-interval 3", *flags
    whole = train(*flags, "--save", tmp_path / "whole", ranks=ranks)
    second = train(
        *flags, "--ckpt-step 3 --load", tmp_path / "whole", "--save", tmp_path / "rest", ranks=ranks
    )
    assert (second.losses, second.grad_norms) == (whole.losses[3:], whole.grad_norms[3:])
    ours, theirs = (stored_tensors(tmp_path / run / "iter_0000006") for run in ("rest", "whole"))
    assert any("exp_avg_sq" in key for key in ours)
    assert_same_tensors(ours, theirs)


def print_samples():
    from megatron_ext.compat import prepare_megatron

    prepare_megatron()
    from megatron_ext.training.step import forward

    next_batch = forward.next_batch

    def printed(*args):
        batch = next_batch(*args)
        for tokens in batch.tokens.tolist():
            print("sample", *tokens)
        return batch

    forward.next_batch = printed


@pytest.mark.parametrize(("ranks", "engine"), [(1, ()), pytest.param(2, (zero(2),), marks=slow)])
def test_a_stop_in_mid_epoch_resumes_with_the_same_samples_for_two_more(train, tmp_path, ranks, engine):
    def run(*more):
        # An epoch is six of these steps.
        flags = "--dirgeo-site value-full --global-batch-size 32 --micro-batch-size 16 --train-iters 19"
        result = train(flags, *engine, *more, ranks=ranks, before=print_samples)
        return result.losses, [line for line in result.log.splitlines() if line.startswith("sample ")]

    saved = "--save-interval 100 --load", tmp_path / "saved", "--save", tmp_path / "saved"
    (losses, samples), first, second = run(), run(*saved, "--exit-interval 4"), run(*saved)
    [documents] = (tmp_path / "cache").glob("*train-document_index.npy")
    assert numpy.bincount(numpy.load(documents)).min() == 4, "the run must reach a fourth epoch"
    assert first[0] + second[0] == losses and len(losses) == 19
    # Logs are joined rank after rank.
    for rank in range(ranks):
        own = [
            part[rank * len(part) // ranks :][: len(part) // ranks] for part in (first[1], second[1], samples)
        ]
        assert own[0] + own[1] == own[2]


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        pytest.param(1, ("--bf16",), id="Megatron, bf16"),
        pytest.param(2, (zero(3), "--make-vocab-size-divisible-by 64"), id="ZeRO-3, a larger vocabulary"),
        pytest.param(2, (DISTRIBUTED,), id="distributed optimizer", marks=slow),
        pytest.param(2, (zero(1), "--bf16"), id="ZeRO-1, bf16", marks=slow),
        pytest.param(2, (zero(2),), id="ZeRO-2", marks=slow),
        pytest.param(2, (zero(3, ["optimizer"]), "--bf16"), id="ZeRO-3, offload, bf16", marks=slow),
    ],
)
def test_loaded_weights_survive_a_step_at_learning_rate_zero(ten_steps, tmp_path, ranks, flags):
    """They would not if the optimizer's master weights were still the random ones."""
    step = "--lr 0 --train-iters 1 --no-save-optim --save-interval 1 --save", tmp_path
    ten_steps("GPT", EVERYTHING, *step, *flags, ranks=ranks)
    after = stored_tensors(tmp_path / "iter_0000001")
    before = stored_tensors(ten_steps.weights("GPT") / "iter_0000001")
    weights = {key: before[key].to(after[key].dtype) for key in before if not key.startswith("optimizer")}
    assert_same_tensors({key: after[key][: len(before[key])] for key in after}, weights)


@pytest.mark.parametrize(
    ("precision", "legs"),
    [
        pytest.param("", [(1,), (3, zero(3)), (1,)], id="there and back"),
        pytest.param(
            "",
            [(2, RESHARDABLE), (3, zero(2)), (4, zero(3), SP), (2, zero(1)), (2, PP)],
            id="far",
            marks=slow,
        ),
        pytest.param(
            "--bf16", [(2, RESHARDABLE), (3, zero(1)), (1,), (2, zero(3)), (1,)], id="bf16", marks=slow
        ),
    ],
)
def test_a_run_moves_between_engines_stages_and_sizes(train, tmp_path, precision, legs):
    """Three ranks cut parameters in mid-row, and a gated MLP is stored in two parts."""
    flags = MODELS["Llama"], EVERYTHING, precision, f"--global-batch-size 12 --train-iters {2 * len(legs)}"
    saved = "--save-interval 2 --exit-interval 2 --load", tmp_path / "saved", "--save", tmp_path / "saved"
    # The first leg has the reference's initial weights, since tensor parallelism is not on.
    parts = [train(*flags, *saved, *layout, ranks=ranks) for ranks, *layout in legs]
    whole = train(*flags)
    loss, norm = (3e-3, 2e-2) if precision else (1e-5, 1e-4)
    assert [x for part in parts for x in part.losses] == pytest.approx(whole.losses, rel=0, abs=loss)
    assert [x for part in parts for x in part.grad_norms] == pytest.approx(whole.grad_norms, rel=norm)


@pytest.mark.parametrize(
    ("optimizer", "legs"),
    [
        pytest.param(RESHARDABLE, [(1,), (2, EP), (1,)], id="distributed"),
        pytest.param("", [(2, PP), (2, EP), (1,)], id="plain", marks=slow),
        pytest.param("--bf16", [(1,), (2, EP), (4, EP, PP), (1, zero(1))], id="bf16", marks=slow),
        pytest.param(
            f"--bf16 {RESHARDABLE}", [(2, EP), (2, PP), (2, EP)], id="distributed, bf16", marks=slow
        ),
        pytest.param("--optimizer muon", [(1,), (2, EP), (1,)], id="Muon", marks=slow),
    ],
)
def test_a_mixture_moves_between_sizes_of_expert_parallelism_with_its_optimizer(
    train, tmp_path, optimizer, legs
):
    flags = MODELS["MoE"], "--dirgeo-site value-full --decoupled-lr 5e-3 --train-iters 9", optimizer
    (ranks, *layout), *others = legs
    saved = "--save-interval 2 --save", tmp_path / "saved"
    whole = train(*flags, *saved, *layout, f"--exit-interval {2 * len(legs)}", ranks=ranks)
    branch = "--exit-interval 2 --ckpt-step 2 --load", tmp_path / "saved", "--save", tmp_path / "branch"
    parts = [train(*flags, *branch, *layout, ranks=ranks) for ranks, *layout in others]
    tolerance = 1e-2 if "--bf16" in optimizer or "muon" in optimizer else 1e-5
    assert [x for part in parts for x in part.losses] == pytest.approx(whole.losses[2:], abs=tolerance)


@slow
def test_the_experts_move_needs_its_patch(train, tmp_path):
    flags = MODELS["MoE"], "--dirgeo-site none --exit-interval 1 --save-interval 1"
    train(*flags, "--save", tmp_path)
    unpatched = partial(leave_out, "regroup_optimizer_state")
    assert "Expected 2 entries" in train.refusal(*flags, EP, "--load", tmp_path, ranks=2, before=unpatched)


@slow
def test_state_in_flat_buffers_is_tied_to_its_experts_layout_and_the_first_launch_says_so(train, tmp_path):
    flags = MODELS["MoE"], DISTRIBUTED, "--dirgeo-site none --exit-interval 1 --save-interval 1"
    log = train(*flags, EP, "--save", tmp_path, ranks=2).log
    assert "expert parallelism. --dist-ckpt-optim-fully-reshardable removes that limit" in log
    assert "EP 2 × expert TP 1, and this run is TP 1 × PP 1 × EP 1" in train.refusal(
        *flags, "--load", tmp_path
    )


@slow
def test_state_that_the_other_engine_cannot_read_is_refused_with_the_flag_to_use(train, tmp_path):
    def save(name, *flags):
        train("--dirgeo-site none --train-iters 1 --save-interval 1 --save", tmp_path / name, *flags)
        return "--override-opt_param-scheduler --train-iters 2 --load", tmp_path / name

    distributed, engine = save("distributed", DISTRIBUTED), save("engine", zero(2))
    assert "--dist-ckpt-optim-fully-reshardable" in train.refusal(*distributed, zero(2))
    assert "--no-load-optim" in train.refusal(*engine, zero(2), "--bf16")
    assert "--no-load-optim" in train.refusal(*engine, DISTRIBUTED)
    assert len(train(*distributed, zero(2), "--no-load-optim").losses) == 1


def die_between_the_second_saves_shards_and_its_tracker():
    from megatron.core import dist_checkpointing

    save = dist_checkpointing.save

    def dying(state, folder, *args, **kwargs):
        save(state, folder, *args, **kwargs)
        if folder.endswith("4"):
            os._exit(9)

    dist_checkpointing.save = dying


@slow
def test_a_kill_during_the_engines_save_leaves_the_previous_checkpoint(train, tmp_path):
    saved = tmp_path / "saved"
    flags = EVERYTHING, zero(3), "--save-interval 2 --load", saved, "--save", saved
    job, _ = train.start(*flags, ranks=2, before=die_between_the_second_saves_shards_and_its_tracker)
    assert 9 in job.wait().codes
    for shard in (saved / "iter_0000004").glob("*.distcp"):
        os.truncate(shard, shard.stat().st_size // 2)
    whole = train(EVERYTHING).losses
    assert train(*flags, ranks=2).losses == pytest.approx(whole[2:], rel=0, abs=1e-5)
    assert train(EVERYTHING, "--ckpt-step 4 --load", saved).losses == pytest.approx(
        whole[4:], rel=0, abs=1e-5
    )
