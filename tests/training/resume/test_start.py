"""A run starts from the checkpoint that it planned from, with the edit which that one was computed with."""

import shutil
from argparse import Namespace

import pytest
import torch

from megatron_ext import DirgeoError, Edit
from megatron_ext.checkpoints.guard import Guard
from megatron_ext.checkpoints.history import Ancestor, History
from megatron_ext.checkpoints.locate import TEXT_TRACKER
from megatron_ext.checkpoints.metadata import saved_arguments
from megatron_ext.checkpoints.record import recorded_edit
from megatron_ext.checkpoints.run_config import read_run_config
from megatron_ext.geometry.ramp import Ramp
from megatron_ext.training.resume.save_folder import Owner
from tests.support.layouts import EngineTrainer
from tests.support.ranks import on_ranks

FULL, NONE = Edit("value-full"), Edit("none")
RAMP_IN, RAMP_OUT = Ramp(NONE, FULL, 4, 4), Ramp(FULL, NONE, 4, 4)
RESUME_TO_DISAMBIGUATE = 16
RECENT = "--non-persistent-ckpt-type global --non-persistent-save-interval 3"


@pytest.fixture
def train(tokens, tmp_path):
    return EngineTrainer(tokens, tmp_path)


def edit_in(folder):
    return recorded_edit(folder, read_run_config(folder), lambda: saved_arguments(folder))


def write(root, name, step, **arguments):
    """A checkpoint with no tensors, and the tracker that names it."""
    (folder := root / name / "mp_rank_00").mkdir(parents=True)
    torch.save({"iteration": step, "args": Namespace(**arguments)}, folder / "model_optim_rng.pt")
    (root / TEXT_TRACKER).write_text(name if name == "release" else str(int(name.removeprefix("iter_"))))
    return folder.parent


def as_release_0_1(ramp, built, computed, **more):
    """Its arguments had the edit that the layers were built with, and only the guard followed the steps."""
    guard = {"dirgeo_guard": Guard(computed)} if computed and not computed.is_none else {}
    return {"dirgeo_ramp": ramp.to_dict(), "dirgeo_edit": built.to_dict(), **guard, **more}


@pytest.mark.parametrize("name", ["release", "iter_0000001", "iter_0000900"])
@pytest.mark.parametrize(
    ("ramp", "step", "built", "computed"),
    [
        (RAMP_IN, 7, FULL, Edit("value-full", 0.5)),
        (RAMP_IN, 20, FULL, FULL),
        (RAMP_IN, 2, FULL, FULL),  # after --override-ckpt-iteration
        (RAMP_IN, 7, FULL, FULL),
        (RAMP_OUT, 6, FULL, Edit("value-full", 0.25)),
        (RAMP_OUT, 20, FULL, NONE),
        (RAMP_OUT, 2, NONE, NONE),
    ],
)
def test_a_checkpoint_of_release_0_1_has_its_edit_under_any_name(tmp_path, name, ramp, step, built, computed):
    assert edit_in(write(tmp_path, name, step, **as_release_0_1(ramp, built, computed))) == computed


def test_one_that_cannot_say_is_refused_until_the_user_does(tmp_path, monkeypatch):
    stored = as_release_0_1(RAMP_IN, FULL, None, dirgeo_allow_stock_load=True, override_ckpt_iteration=0)
    folder = write(tmp_path, "iter_0000007", 7, **stored)
    with pytest.raises(DirgeoError, match=r"DIRGEO_RAMP_ENDED=0.*DIRGEO_RAMP_ENDED=1"):
        edit_in(folder)
    for answer, edit in ("0", Edit("value-full", 0.5)), ("1", FULL):
        monkeypatch.setenv("DIRGEO_RAMP_ENDED", answer)
        assert edit_in(folder) == edit


def test_a_ramp_survives_a_continued_run_a_recent_checkpoint_and_new_numbers(train, tmp_path):
    start, trunk, branch, release = (tmp_path / name for name in ("start", "trunk", "branch", "release"))
    train("--dirgeo-site none --train-iters 1 --save-interval 1 --save", start)
    flags = f"--train-iters 8 --save-interval 2 {RECENT} --pretrained-checkpoint", start, "--load", trunk
    train(*flags, "--save", trunk, "--train-iters 8 --exit-interval 3")
    assert (trunk / "non_persistent/iter_0000003").exists()
    ramp = "--ckpt-step 2 --dirgeo-change-edit --dirgeo-site value-full --dirgeo-ramp-steps 4"
    whole = train(*flags, ramp, "--save", branch)
    assert len(whole.losses) == 6
    shutil.copytree(branch / "iter_0000004", release / "release")
    (release / TEXT_TRACKER).write_text("release")
    assert edit_in(release / "release") == Edit("value-full", 0.75)
    # It counts from 0, and goes on with both its ramp and its data.
    again = train("--train-iters 4 --save-interval 1 --load", release, "--save", tmp_path / "again")
    assert again.losses[0] == whole.losses[2]
    scales = [edit_in(tmp_path / f"again/iter_000000{step}").parallel_scale for step in (1, 2, 3, 4)]
    assert scales == [0.5, 0.25, 0, 0]


def plan(**flags):
    """The start and the edit for these flags, or the refusal."""
    from argparse import ArgumentParser

    from megatron_ext.errors import DirgeoError, refuse_all
    from megatron_ext.training.flags import add_flags
    from megatron_ext.training.resume.edit_plan import check_branch_flags, plan_edit
    from megatron_ext.training.resume.save_folder import folder_rules
    from megatron_ext.training.resume.start import find_start

    unset = """load save pretrained_checkpoint finetune freeze_all_layers ckpt_step override_ckpt_iteration
        non_persistent_global_ckpt_dir num_layers train_iters skip_train ckpt_convert_format ckpt_convert_save
        enable_cuda_graph external_cuda_graph"""
    args = add_flags(ArgumentParser()).parse_args([])
    vars(args).update(dict.fromkeys(unset.split()), non_persistent_ckpt_type="global", cuda_graph_impl="none")
    vars(args).update({name: str(x) if hasattr(x, "parts") else x for name, x in flags.items()})
    try:
        check_branch_flags(args)
        refuse_all(folder_rules(args))
        start = find_start(args)
        edits = plan_edit(args, start)
    except DirgeoError as error:
        return str(error)
    if start is None:
        return None, False, edits.edit
    first = edits.ramp.edit_at(start.resumes_after + 1) if edits.ramp else edits.edit
    return start.folder, bool(start.finetune), first


def assert_plans(cases):
    """An expected text is part of a refusal. A folder alone is resumed, with no edit."""
    [found] = on_ranks(lambda: [plan(**flags) for flags, _ in cases])
    for (flags, expected), outcome in zip(cases, found, strict=True):
        if isinstance(expected, str):
            assert isinstance(outcome, str) and expected in outcome, (flags, outcome)
        else:
            assert outcome == (expected if isinstance(expected, tuple) else (expected, False, NONE)), flags


def test_which_checkpoint_and_which_edit_a_launch_starts_from(tmp_path):
    run, young, shared, model, ramped = (tmp_path / name for name in "abcde")
    full = {"dirgeo_edit": FULL.to_dict()}
    kept, recent = write(run, "iter_0000004", 4), write(run / "non_persistent", "iter_0000006", 6)
    only_recent = write(young / "non_persistent", "iter_0000002", 2, **full)
    write(shared, "iter_0000009", 9, save=str(tmp_path / "elsewhere"))
    write(model, "iter_0000003", 3)
    released = write(model, "release", 0, **full)
    done = write(ramped, "iter_0000020", 20, **as_release_0_1(RAMP_IN, FULL, FULL))
    branch = {"dirgeo_change_edit": True, "dirgeo_site": ["value-full"]}
    continued, twig = tmp_path / "continued", tmp_path / "twig"
    second = write(continued, "iter_0000005", 5, ckpt_step=3)
    write(twig, "iter_0000008", 8, dirgeo_trunk=str(ramped), **full)
    again = {"load": continued, "save": continued, "pretrained_checkpoint": model}
    rescaled = {"dirgeo_change_edit": True, "dirgeo_parallel_scale": 0.5}
    assert_plans([
        ({"load": run}, recent),
        ({"save": run}, recent),
        ({"load": run, "non_persistent_ckpt_type": None}, recent),
        ({"load": run, "ckpt_step": 4}, kept),
        ({"load": run, "ckpt_step": 6}, recent),
        ({"load": young, "pretrained_checkpoint": model}, (only_recent, False, FULL)),
        ({"load": run, "save": young, **branch}, (only_recent, False, FULL)),
        ({"pretrained_checkpoint": model, "non_persistent_global_ckpt_dir": shared}, (released, True, FULL)),
        ({"pretrained_checkpoint": model, "save": model}, (released, True, FULL)),
        ({"load": ramped, "override_ckpt_iteration": 0}, (done, False, FULL)),
        ({"load": model, "ckpt_step": 3}, "because the tracker points at"),
        ({**again, "ckpt_step": 3}, second),
        ({"load": kept}, f"--load {run} --ckpt-step 4"),
        ({"load": run, "save": twig, **branch}, f"was not started with `--load {run}"),
        ({"pretrained_checkpoint": run, "dirgeo_parallel_scale": 0.5}, "needs a site"),
        ({"load": run, "save": tmp_path / "new", **rescaled}, "Pass --dirgeo-site too"),
        ({"load": run, **branch}, "needs --save"),
        ({"save": tmp_path / "new", **branch}, "branch from with --load"),
        ({"load": run, "save": young, "finetune": True, **branch}, "drop --finetune"),
        ({"load": tmp_path / "typo", "save": tmp_path, "pretrained_checkpoint": model, **branch},
            "has no checkpoint"),
        ({"load": run, "non_persistent_global_ckpt_dir": shared}, recent),
        ({"save": run, "non_persistent_global_ckpt_dir": shared}, "checkpoints of a different run"),
        ({"load": run, "ckpt_convert_format": "b", "ckpt_convert_save": tmp_path}, recent),
        ({"load": run, "ckpt_convert_format": "e", "ckpt_convert_save": tmp_path}, "would replace"),
    ])  # fmt: skip


def test_a_save_folder_is_continued_or_refused_and_never_written_over(tmp_path):
    def run(name, *ancestors, steps=(2, 4), home=None, **start_flags):
        history = History(name, "launch", ancestors=ancestors, start_flags=start_flags).to_dict()
        folders = [write(home or tmp_path / name, f"iter_{x:07d}", x, dirgeo_history=history) for x in steps]
        return tmp_path / name, folders[-1]

    trunk, trunks = run("trunk")
    other, _ = run("other")
    branch, branchs = run("branch", Ancestor("trunk", 2, False), ckpt_step=2)
    tuned, tuneds = run("tuned", Ancestor("trunk", 4, True), finetune=True)
    twig, twigs = run("twig", Ancestor("trunk", 4, True), Ancestor("tuned", 2, False))
    moved = shutil.copytree(trunk, tmp_path / "moved")
    away, aways = run("away", home=tmp_path / "scratch")
    Owner("away", str(tmp_path / "scratch")).write(away)
    old_branch = write(tmp_path / "old", "iter_0000006", 6, load=str(trunk), save="old")
    another, going_back = "was not started with", "would overwrite later steps"
    assert_plans([
        ({"save": trunk}, trunks),
        ({"save": trunk, "load": trunk}, trunks),
        ({"save": trunk, "load": trunk, "ckpt_step": 4}, trunks),
        ({"save": trunk, "load": trunk, "ckpt_step": 2}, going_back),
        ({"save": trunk, "load": trunk, "finetune": True}, going_back),
        ({"save": trunk, "override_ckpt_iteration": 1}, going_back),
        ({"save": trunk, "load": trunk, "ckpt_step": 2, "skip_train": True}, trunk / "iter_0000002"),
        ({"save": trunk, "load": branch}, another),
        ({"save": trunk, "load": tmp_path / "typo"}, another),
        ({"save": trunk, "pretrained_checkpoint": other}, another),
        ({"save": trunk, "dirgeo_site": ["value-full"]}, "choose another --save"),
        ({"save": branch, "load": trunk, "ckpt_step": 2}, branchs),
        ({"save": branch, "load": trunk}, branchs),
        ({"save": branch, "load": branch, "ckpt_step": 2}, branchs),
        ({"save": branch, "load": moved, "ckpt_step": 2}, branchs),
        ({"save": branch, "load": tmp_path / "deleted", "ckpt_step": 2}, branchs),
        ({"save": branch, "load": trunk, "ckpt_step": 4}, another),
        ({"save": branch, "load": trunk, "finetune": True}, another),
        ({"save": branch, "load": other}, another),
        ({"save": tuned, "load": trunk, "finetune": True}, tuneds),
        ({"save": tuned, "pretrained_checkpoint": trunk}, tuneds),
        ({"save": tuned, "load": tuned, "pretrained_checkpoint": other}, another),
        ({"save": twig, "load": twig, "pretrained_checkpoint": trunk}, twigs),
        ({"save": twig, "load": tuned, "pretrained_checkpoint": trunk}, twigs),
        ({"save": away}, aways),
        ({"save": away, "non_persistent_global_ckpt_dir": aways.parent}, aways),
        ({"save": trunk, "non_persistent_global_ckpt_dir": aways.parent}, "checkpoints of a different run"),
        ({"save": old_branch.parent, "load": trunk}, old_branch),
        ({"save": old_branch.parent, "load": other}, another),
    ])  # fmt: skip


def test_a_ramp_out_is_planned_resumed_moved_or_refused(tmp_path):
    before, inside, after, plain = (tmp_path / name for name in "abcd")
    for root, step in (before, 2), (inside, 6), (after, 9):
        write(root, f"iter_{step:07d}", step, dirgeo_ramp=RAMP_OUT.to_dict())
    write(plain, "iter_0000006", 6, dirgeo_edit=FULL.to_dict())
    site, out = {"dirgeo_site": ["value-full"]}, {"dirgeo_ramp_out": [5, 9]}
    branch = {"save": tmp_path / "new", "dirgeo_change_edit": True}
    cases = [
        ({"load": before, **site, **out}, FULL),
        ({"load": before, **site}, FULL),
        ({"load": before, "dirgeo_ramp_out": [2, 4]}, Edit("value-full", 0.5)),
        ({"load": before, "dirgeo_site": ["none"], **branch, **out}, NONE),
        ({"load": inside, **site, **out}, Edit("value-full", 0.5)),
        ({"load": inside}, Edit("value-full", 0.5)),
        ({"load": after, **site, **out}, NONE),
        ({"load": plain, "dirgeo_ramp_out": [6, 10]}, Edit("value-full", 0.25)),
        ({"load": plain, **out}, "Choose a later start"),
        ({"load": inside, "dirgeo_ramp_out": [7, 9]}, "Pass --dirgeo-ramp-out 5 9"),
        ({"load": inside, "dirgeo_site": ["residual-mlp"], **out}, "but the flags ask for"),
        ({"load": after, **site, **branch, "dirgeo_ramp_steps": 2, "dirgeo_ramp_out": [20, 30]}, "one ramp"),
        ({"load": inside, "dirgeo_ramp_out": ["25%", "45%"], "train_iters": 20}, Edit("value-full", 0.5)),
        (
            {"load": inside, "dirgeo_ramp_out": ["25%", "45%"], "train_iters": 40},
            "Pass --dirgeo-ramp-out 5 9",
        ),
        ({**site, "dirgeo_ramp_out": [2, "90%"]}, "no --train-iters, so pass step numbers"),
        ({**site, "dirgeo_ramp_out": [4, 4]}, "END must be later"),
    ]
    [found] = on_ranks(lambda: [plan(**flags) for flags, _ in cases])
    for (flags, expected), outcome in zip(cases, found, strict=True):
        assert expected in outcome if isinstance(expected, str) else outcome[2] == expected, (flags, outcome)


def test_a_checkpoint_that_appears_after_the_plan_is_not_loaded_in_silence(train, tmp_path):
    train("--dirgeo-site value-full --train-iters 1 --save-interval 1 --save", tmp_path / "other")

    def another_job_saves():
        from megatron_ext.compat import prepare_megatron

        prepare_megatron()
        from megatron_ext.training.checks import preflight

        preflight.compare_with_reference = lambda *args: shutil.copytree(
            tmp_path / "other", tmp_path / "run", dirs_exist_ok=True
        )

    flags = "--dirgeo-site none --save-interval 9 --load", tmp_path / "run", "--save", tmp_path / "run"
    assert "expected to start from random weights" in train.refusal(*flags, before=another_job_saves)


def test_a_node_local_checkpoint_must_have_the_planned_edit():
    def refusals():
        from megatron_ext.errors import DirgeoError
        from megatron_ext.training.resume.loading import check_node_local

        args = Namespace(dirgeo_edit=FULL.to_dict(), dirgeo_ramp=None)
        check_node_local(args, args, None)
        with pytest.raises(DirgeoError, match="edit none, but this launch asks for the edit value-full"):
            check_node_local(Namespace(), args, None)
        with pytest.raises(DirgeoError, match=r"with a ramp from none at step .* asks for the edit"):
            check_node_local(Namespace(**as_release_0_1(RAMP_IN, FULL, None)), args, None)

    on_ranks(refusals)


def test_the_checkpoint_that_megatron_saves_on_a_nan_is_loaded(train, tmp_path):
    run = tmp_path / "run"
    flags = "--dirgeo-site value-full --lr 1e30 --save-interval 9 --load", run, "--save", run
    for _ in range(2):  # Megatron asks to be run again until it is given another GPU
        outcome = train.start(*flags)[0].wait()
        assert outcome.codes == [RESUME_TO_DISAMBIGUATE], outcome.log[-2000:]
    assert "successfully loaded" in outcome.log
    assert [path.name for path in run.glob("*/")] == ["iter_0000001"]


def test_megatron_has_no_callback_for_a_load_or_before_a_save():
    """One would replace `around_loading`, `around_saving`, `around_writing_the_config`,
    `watching_reads` or `before_saving`."""

    def events():
        from megatron.training.callbacks import Callback

        return [name for name in dir(Callback) if any(word in name for word in ("load", "sav", "checkpoint"))]

    assert on_ranks(events) == [["on_checkpoint_saved"]]
