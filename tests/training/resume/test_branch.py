"""Changing a run's edit: at once or on a ramp, and launched again after a stop."""

import json

import pytest

from megatron_ext import Edit
from megatron_ext.checkpoints.metadata import saved_arguments
from megatron_ext.checkpoints.record import recorded_edit
from megatron_ext.checkpoints.run_config import read_run_config
from megatron_ext.geometry.ramp import Ramp
from tests.support.layouts import (
    DISTRIBUTED,
    EVERYTHING,
    FULL_RECOMPUTE,
    INTERLEAVED,
    MODELS,
    PP,
    SP,
    EngineTrainer,
    stored_tensors,
    zero,
)
from tests.support.on_te.releases import CI_RELEASE

slow = pytest.mark.slow
# With dropout and a decaying rate, the losses agree only if the generator and the schedule are kept too.
RUN = "--train-iters 8 --save-interval 2 --lr-decay-style cosine --hidden-dropout 0.1"
RAMPED = f"--dirgeo-change-edit {EVERYTHING} --dirgeo-ramp-steps 4"
TARGET = Edit(["value-exclude-self", "residual-attn", "residual-mlp"], scope="joint")


@pytest.fixture(scope="module")
def train(tokens, tmp_path_factory):
    return EngineTrainer(tokens, tmp_path_factory.mktemp("branches"))


@pytest.fixture(scope="module")
def trunk(train):
    """The run, and the flags that load its second step."""
    folder = train.folder / "trunk"
    return train(RUN, "--dirgeo-site none --save", folder), (RUN, "--ckpt-step 2 --load", folder)


def edit_of(root, step):
    folder = root / f"iter_{step:07d}"
    return recorded_edit(folder, read_run_config(folder), lambda: None)


def test_the_scales_move_linearly_from_the_old_edit():
    ramp = Ramp(Edit("value-full", 0.5, 2.0), Edit("value-full", -0.5, 1.0), after=10, steps=4)
    scales = [(x.parallel_scale, x.perp_scale) for x in map(ramp.edit_at, range(10, 17))]
    assert scales == [(0.5, 2), (0.5, 2), (0.25, 1.75), (0, 1.5), (-0.25, 1.25), (-0.5, 1), (-0.5, 1)]
    out = Ramp(Edit("residual-mlp"), Edit("none"), after=0, steps=2)
    assert (out.edit_at(2), out.edit_at(3)) == (Edit("residual-mlp", 0.5), Edit("none"))
    assert Ramp.from_dict(json.loads(json.dumps(ramp.to_dict()))) == ramp


def test_a_branch_to_an_edit_that_changes_nothing_follows_the_trunk(train, trunk, tmp_path):
    whole, load = trunk
    idle = "--dirgeo-change-edit --dirgeo-site value-full residual-mlp --dirgeo-parallel-scale 1"
    branch = train(*load, idle, "--save", tmp_path)
    assert branch.losses == pytest.approx(whole.losses[2:], rel=0, abs=1e-5)
    assert branch.grad_norms == pytest.approx(whole.grad_norms[2:], rel=1e-4)
    assert edit_of(tmp_path, 8) == Edit(["value-full", "residual-mlp"], 1)


def test_each_step_of_a_ramp_computes_the_edit_that_its_checkpoint_records(train, trunk, tmp_path):
    whole, load = trunk
    ramped = train(*load, RAMPED, "--save-interval 1 --save", tmp_path / "ramp")
    assert ramped.losses[0] == pytest.approx(whole.losses[2], abs=1e-5)
    assert abs(ramped.losses[2] - whole.losses[4]) > 1e-3
    scales = [edit_of(tmp_path / "ramp", step).parallel_scale for step in range(3, 9)]
    assert scales == [1, 0.75, 0.5, 0.25, 0, 0]
    assert edit_of(tmp_path / "ramp", 8) == TARGET
    # Layers that are built with step 5's scales are the reference for those whose scales were set.
    built = "--dirgeo-change-edit --dirgeo-parallel-scale 0.5 --exit-interval 5 --ckpt-step 4 --load"
    fixed = train(RUN, built, tmp_path / "ramp", "--save", tmp_path / "fixed")
    assert (fixed.losses, fixed.grad_norms) == (ramped.losses[2:3], ramped.grad_norms[2:3])


def layout(name, *flags, ranks=2, te=None, marks=slow):
    return pytest.param(flags, {"ranks": ranks, "te": te}, id=name, marks=marks)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        layout("ZeRO-3", zero(3), marks=()),
        layout("one rank", ranks=1),
        layout("ZeRO-1, bf16", zero(1), "--bf16"),
        layout("TP 2 + SP, recompute", SP, FULL_RECOMPUTE),
        layout("PP 2", PP),
        layout("interleaved", INTERLEAVED, "--num-layers 4"),
        # The optimizer's default format also stores its buckets' padding, which is uninitialized memory.
        layout(
            "experts",
            MODELS["MoE"],
            "--expert-model-parallel-size 2 --dist-ckpt-optim-fully-reshardable",
            DISTRIBUTED,
        ),
        layout("TE", "--bf16", ranks=1, te=CI_RELEASE),
        layout("TE, CP 2", "--bf16 --context-parallel-size 2", te=CI_RELEASE),
        layout("TE, value-full in place", "--bf16", ranks=1, te=CI_RELEASE),
    ],
)
def test_the_same_command_resumes_in_mid_ramp_exactly(train, tmp_path, request, flags, options):
    site = "--dirgeo-site value-full --dirgeo-scope head" if "in place" in request.node.name else ""
    flags = RUN, "--hidden-dropout 0", *flags
    trunk = train(*flags, "--dirgeo-site none --exit-interval 5 --save", tmp_path / "trunk", **options)
    branch = *flags, RAMPED, site, "--ckpt-step 2 --load", tmp_path / "trunk", "--save"
    whole = train(*branch, tmp_path / "whole", **options)
    first = train(*branch, tmp_path / "stopped", "--exit-interval 5", **options)
    second = train(*branch, tmp_path / "stopped", **options)
    assert whole.losses[0] == pytest.approx(trunk.losses[2], abs=1e-2 if "--bf16" in str(flags) else 1e-5)
    assert whole.losses[2] != pytest.approx(trunk.losses[4], abs=1e-3)
    assert (first.losses + second.losses, second.grad_norms) == (whole.losses, whole.grad_norms[3:])
    ours, theirs = (stored_tensors(tmp_path / run / "iter_0000008") for run in ("stopped", "whole"))
    assert [key for key in theirs if not ours[key].equal(theirs[key])] == []


@slow
@pytest.mark.parametrize("flags", [(SP,), (PP,), (zero(3),)], ids=["TP 2 + SP", "PP 2", "ZeRO-3"])
def test_a_ramp_is_the_same_under_every_layout(train, tmp_path, flags):
    train("--dirgeo-site none --train-iters 1 --save-interval 1 --save", tmp_path)
    ramp = EVERYTHING, "--dirgeo-ramp-steps 4 --finetune --load", tmp_path
    train(*ramp, *flags, ranks=2).assert_follows(train(*ramp))


@pytest.mark.parametrize(
    ("flags", "options"),
    [layout("one rank", ranks=1, marks=()), layout("PP 2", PP), layout("ZeRO-3", zero(3))],
)
def test_a_ramp_out_resumes_exactly_and_leaves_a_stock_checkpoint(train, tmp_path, flags, options):
    from megatron_ext.convert import export_checkpoint

    flags = RUN, MODELS["Llama"], "--dirgeo-site value-full --dirgeo-ramp-out 3 7 --train-iters 7", *flags
    whole = train(*flags, "--save", tmp_path / "whole", **options)
    rest = train(*flags, "--ckpt-step 4 --load", tmp_path / "whole", "--save", tmp_path / "rest", **options)
    assert (rest.losses, rest.grad_norms) == (whole.losses[4:], whole.grad_norms[4:])
    assert [edit_of(tmp_path / "whole", step).parallel_scale for step in (2, 4, 6)] == [0, 0.25, 0.75]
    assert not hasattr(saved_arguments(tmp_path / "rest/iter_0000007"), "dirgeo_guard")
    assert export_checkpoint(tmp_path / "rest", tmp_path / "hf", verify=False).edit.is_none
    assert not list((tmp_path / "hf").glob("*.py"))


def test_an_export_from_mid_ramp_has_that_steps_scales(train, trunk, tmp_path):
    from megatron_ext.convert import export_checkpoint

    model = MODELS["Llama"], "--save-interval 1"
    train(*model, "--dirgeo-site none --exit-interval 1 --save", tmp_path / "trunk")
    ramp = "--dirgeo-change-edit --dirgeo-site value-full --dirgeo-ramp-steps 4 --exit-interval 3 --load"
    train(*model, ramp, tmp_path / "trunk", "--save", tmp_path / "ramp")
    export_checkpoint(tmp_path / "ramp", tmp_path / "hf", verify=False)
    config = json.loads((tmp_path / "hf/config.json").read_text())
    assert Edit.from_dict(config["dirgeo_edit"]) == Edit("value-full", 0.75)


def test_what_would_lose_work_or_freeze_the_ramp_is_refused(train, trunk, tmp_path):
    _, load = trunk
    branch = *load, "--save", tmp_path
    assert "--dirgeo-change-edit" in train.refusal(*branch, "--dirgeo-site value-full")
    assert "CUDA graph" in train.refusal(*branch, RAMPED, "--cuda-graph-impl local")
    assert "no checkpoint" in train.refusal("--dirgeo-site value-full --dirgeo-ramp-steps 3")
    assert "overwrite later steps" in train.refusal(*load, RAMPED, "--save", load[-1])
    train(*branch, RAMPED, "--exit-interval 4")
    assert "its own --save" in train.refusal(*branch, "--dirgeo-change-edit --dirgeo-site value-full")
    assert "ramp of 4 steps" in train.refusal(*branch, RAMPED, "--dirgeo-ramp-steps 5")
    elsewhere = RUN, "--load", tmp_path, "--save", tmp_path / "next", "--dirgeo-change-edit"
    assert "only an edit's scales" in train.refusal(
        *elsewhere, "--dirgeo-site value-full --dirgeo-ramp-steps 2"
    )
