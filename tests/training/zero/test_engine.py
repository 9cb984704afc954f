"""The engine against Megatron's own optimizer, where the two could most easily part."""

import itertools
import json
import subprocess
import sys
from functools import partial

import pytest

from tests.support.layouts import EVERYTHING, MODELS, SP, stored_tensors, zero
from tests.support.ranks import on_ranks

slow = pytest.mark.slow


def test_boxes_hold_every_run_of_elements_in_order():
    def check():
        import torch

        from megatron_ext.training.zero.boxes import boxes

        for shape in [(), (5,), (4, 3), (3, 1), (2, 3, 4)]:
            whole = torch.arange(torch.Size(shape).numel()).view(shape)
            for start, stop in itertools.combinations_with_replacement(range(whole.numel() + 1), 2):
                found = list(boxes(shape, start, stop))
                parts = [whole[tuple(slice(a, a + n) for a, n in zip(*box, strict=True))] for box in found]
                assert [x for part in parts for x in part.flatten().tolist()] == list(range(start, stop))
                assert len(found) <= max(1, 2 * len(shape) - 1)

    on_ranks(check)


def forbid_deepspeed():
    """The fork server has imported it, and the launcher too."""
    for name in [name for name in sys.modules if name.partition(".")[0] in ("deepspeed", "megatron_ext")]:
        del sys.modules[name]


def has_deepspeed(context):
    return "deepspeed" in sys.modules


@pytest.mark.parametrize("flags", [(), pytest.param((zero(0),), marks=slow)], ids=["no flag", "stage 0"])
def test_megatrons_own_optimizer_imports_nothing_of_deepspeed(train, flags):
    run = train("--dirgeo-site none --train-iters 1", *flags, before=forbid_deepspeed, inspect=has_deepspeed)
    assert run.values == [False]


def overflow():
    """In the second step, and on one rank alone."""
    from megatron_ext.compat import prepare_megatron

    prepare_megatron()
    import torch
    from megatron.training import get_train_state

    from megatron_ext.training.step.forward import ForwardStep

    forward = ForwardStep.__call__

    def overflowing(*args, **kwargs):
        output, loss = forward(*args, **kwargs)
        if get_train_state().iteration == 1 and torch.distributed.get_rank() == 1:
            output.register_hook(lambda gradient: gradient * 1e9)
        return output, loss

    ForwardStep.__call__ = overflowing


@pytest.mark.parametrize(
    ("model", "engine"),
    [
        pytest.param("MTP", zero(2), id="MTP, ZeRO-2"),
        pytest.param("MoE", zero(3), id="MoE, ZeRO-3", marks=slow),
        pytest.param("GPT", zero(1, ["optimizer"]), id="ZeRO-1, offload", marks=slow),
    ],
)
def test_fp16_skips_the_same_steps_and_scales_auxiliary_losses(train, tmp_path, model, engine):
    """Megatron's optimizer takes over in mid-window, and has the scaler's state from the checkpoint."""
    run = partial(
        train,
        MODELS[model],
        EVERYTHING,
        "--fp16",
        "--mtp-loss-scaling-factor 1" * (model == "MTP"),
        ranks=2,
        before=overflow,
    )
    scaling = "--initial-loss-scale 1024 --loss-scale-window 2 --hysteresis 1"
    in_json = {"loss_scale": 0, "initial_scale_power": 10, "loss_scale_window": 2, "hysteresis": 1}
    saved = "--save-interval 5 --exit-interval 5 --load", tmp_path / "saved", "--save", tmp_path / "saved"
    reference, first, second = run(scaling), run(engine | {"fp16": in_json}, *saved), run(scaling, *saved)
    assert list(reference.curves["loss-scale"].values()) == [1024, 512, 512, 1024, 1024, 2048]
    assert first.curves["loss-scale"] | second.curves["loss-scale"] == reference.curves["loss-scale"]
    assert first.grad_norms + second.grad_norms == pytest.approx(reference.grad_norms, rel=5e-3)


@slow
def test_bf16_gradients_are_summed_in_fp32_as_in_megatron(train, tmp_path):
    def error(*flags, ranks=2):
        folder = tmp_path / f"after launch {train.launches}"
        step = "--bf16 --micro-batch-size 1 --global-batch-size 16 --train-iters 1 --save-interval 1 --save"
        train(EVERYTHING, step, folder, *flags, ranks=ranks)
        moments.append(stored_tensors(folder / "iter_0000001"))
        first, last = moments[0], moments[-1]
        return max((last[k] - first[k]).norm() / first[k].norm() for k in first if ".exp_avg." in k)

    moments = []
    error(ranks=1)
    for engine in (
        zero(1),
        zero(2),
        zero(3),
        zero(1, ["optimizer"]),
        zero(2, ["optimizer"]),
        zero(3, ["optimizer"]),
    ):
        assert error(engine) < 1e-5, engine
    assert 1e-3 < error(zero(2), "--grad-reduce-in-bf16") < 3e-2


# Documents end at different places, so the micro-batches hold different numbers of counted tokens.
PER_TOKEN = "--calculate-per-token-loss --eod-mask-loss"


@slow
@pytest.mark.parametrize(
    ("model", "flags", "engine"),
    [
        pytest.param("GPT", PER_TOKEN, zero(2), id="per-token loss, ZeRO-2"),
        pytest.param("GPT", PER_TOKEN, zero(3), id="per-token loss, ZeRO-3"),
        pytest.param(
            "GPT", f"{PER_TOKEN} --bf16 --train-iters 1", zero(1), id="per-token loss, ZeRO-1, bf16"
        ),
        pytest.param("biased MoE", "", zero(3), id="expert bias"),
        pytest.param(
            "GPT", "--decoupled-lr 1e-2 --decoupled-min-lr 0 --weight-decay 1", zero(3), id="groups"
        ),
        pytest.param("GPT", "--eval-iters 2 --eval-interval 4", zero(3), id="validation"),
    ],
)
def test_a_feature_of_megatrons_loop_gives_the_same_numbers(ten_steps, model, flags, engine):
    reference = ten_steps.one_rank(model, EVERYTHING, flags)
    result = ten_steps(model, EVERYTHING, flags, engine, ranks=2)
    result.assert_follows(reference)
    assert result.curves.get("lm loss validation") == pytest.approx(
        reference.curves.get("lm loss validation")
    )


@slow
def test_a_growing_batch_size(ten_steps):
    ramp = "--step-batch-size-schedule '0:4 256:8 640:16'"
    reference = ten_steps("GPT", EVERYTHING, ramp, before=without_a_global_batch_size)
    assert set(reference.curves["batch-size"].values()) == {4, 8, 16}
    result = ten_steps("GPT", EVERYTHING, ramp, zero(2), ranks=2, before=without_a_global_batch_size)
    result.assert_follows(reference)


def without_a_global_batch_size():
    place = sys.argv.index("--global-batch-size")
    del sys.argv[place : place + 2]


@slow
@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeeds_own_cpu_adam_follows_and_resumes(ten_steps, train, tmp_path, stage):
    """DeepSpeed compiles it at first use, which takes minutes."""
    engine = zero(stage, ["optimizer"]) | {"zero_force_ds_cpu_optimizer": True}
    result = ten_steps("GPT", EVERYTHING, engine, "--save-interval 5 --save", tmp_path / "saved", ranks=2)
    result.assert_follows(ten_steps.one_rank("GPT", EVERYTHING))
    rest = train(engine, "--train-iters 10 --ckpt-step 5 --load", tmp_path / "saved", ranks=2)
    # It multiplies its bias correction up step by step, but takes a power after a resume. They round apart.
    assert rest.losses[:2] == result.losses[5:7]
    assert rest.losses == pytest.approx(result.losses[5:], rel=0, abs=2e-6)


def poison_a_gradient():
    from megatron_ext.compat import prepare_megatron

    prepare_megatron()
    from megatron_ext.training.zero.model import ZeroModel

    attach = ZeroModel.attach

    def poisoned(self, engine):
        attach(self, engine)
        next(self.parameters()).register_hook(lambda gradient: gradient * float("nan"))

    ZeroModel.attach = poisoned


@slow
@pytest.mark.parametrize("flags", [(zero(1), "--bf16"), (zero(2), "--bf16"), (zero(3),)])
def test_gradients_that_are_not_finite_stop_the_run_as_in_megatron(train, flags):
    assert "not finite" in train.refusal("--dirgeo-site none", *flags, before=poison_a_gradient)


def saved_share(context):
    """The fraction of its tensor shard that a rank hands to a save, all of it in ZeRO's own buffers."""
    from megatron.core.utils import unwrap_model

    [model] = unwrap_model(context.model)
    own = {p.ds_tensor.untyped_storage().data_ptr() for p in model.parameters()}
    pieces = model.sharded_state_dict()["zero_pieces"].values()
    assert {piece.data.untyped_storage().data_ptr() for piece in pieces} <= own
    return sum(piece.data.numel() for piece in pieces) / sum(p.ds_numel for p in model.parameters())


@slow
def test_a_zero_3_tp_2_checkpoint_is_saved_without_gathering_and_exports(train, tmp_path):
    flags = MODELS["Llama"], EVERYTHING, SP, zero(3), "--train-iters 3 --save-interval 3 --save"
    assert train(*flags, tmp_path / "saved", ranks=4, inspect=saved_share).values == [0.5] * 4
    export = ["export", tmp_path / "saved", tmp_path / "exported", "--tokenizer", "none", "--json"]
    done = subprocess.run([sys.executable, "-m", "megatron_ext.cli", *export], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["agreement"]["difference"] < 1e-4
    assert "value-exclude-self" in report["edit"]["sites"]


@pytest.mark.slow
def test_the_engine_takes_device_0_where_the_scheduler_shows_each_rank_one(train):
    def local_rank(context):
        return context.optimizer.engine.local_rank

    flags = "--dirgeo-site none --train-iters 1", zero(1)
    assert train(*flags, ranks=2, inspect=local_rank).values == [0, 1]
    assert train(*flags, "--external-gpu-device-mapping", ranks=2, inspect=local_rank).values == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_a_fully_parallel_load_resumes_the_engine(train, tmp_path, stage):
    flags = EVERYTHING, zero(stage)
    whole = train(*flags, "--save-interval 3 --save", tmp_path / "saved", ranks=2)
    resumed = train(*flags, "--ckpt-fully-parallel-load --ckpt-step 3 --load", tmp_path / "saved", ranks=2)
    assert resumed.losses == whole.losses[3:]
