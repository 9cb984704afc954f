"""Decide a run's edit: a new one, the checkpoint's, or a change between the two, at once or on a ramp."""

from argparse import Namespace
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...edit_flags import FLAGS, given_edit_flags
from ...errors import DirgeoError
from ...geometry.edit import NONE, TRAINING_SITES, Edit
from ...geometry.ramp import Ramp
from ...settings.table import uses_cuda_graphs
from ..flags import PREFIX
from .start import Start, has_saved

CHANGE, RAMP, RAMP_OUT = (f"--{PREFIX}{name}" for name in ("change-edit", "ramp-steps", "ramp-out"))


@dataclass(frozen=True)
class EditPlan:
    edit: Edit
    """The one that the layers are built with."""
    ramp: Ramp | None = None
    """It is kept after its end, as the record of how the edit came in."""
    is_ramping: bool = False
    notes: list[str] = field(default_factory=list)


def follow_branch(args: Namespace) -> bool:
    """Point --load at the branch once that has a checkpoint of its own. Tell whether it did."""
    if not args.dirgeo_change_edit:
        return False
    if args.finetune:
        raise DirgeoError(
            f"{CHANGE} keeps the optimizer and the place in the data, and --finetune starts them anew. Drop "
            f"--finetune to branch the run, or drop {CHANGE}: a fine-tune takes a new edit anyway."
        )
    if not args.load:
        other = f" Or drop {CHANGE}: --pretrained-checkpoint takes a new edit anyway."
        raise DirgeoError(
            f"{CHANGE} needs --load, with the run to branch from.{other * bool(args.pretrained_checkpoint)}"
        )
    if not args.save:
        raise DirgeoError(f"{CHANGE} needs --save, with a folder for the branch's checkpoints.")
    if Path(args.load).resolve() == Path(args.save).resolve():
        if args.ckpt_step:
            raise DirgeoError(
                f"{CHANGE} from --ckpt-step would overwrite later steps. Choose another --save."
            )
        return False
    args.dirgeo_trunk = str(Path(args.load).resolve())
    if "://" in args.save or not has_saved(Path(args.save), args):
        return False
    args.load, args.ckpt_step = args.save, None
    return True


def plan_edit(args: Namespace, start: Start | None, follows_branch: bool) -> EditPlan:
    if follows_branch and start:
        _refuse_other_trunk(args, start)
    is_own = (
        start is not None
        and not start.finetune
        and (
            follows_branch
            or not args.dirgeo_change_edit
            or Path(args.load).resolve() == Path(args.save).resolve()
        )
    )
    ramp = start.ramp if start and start.ramp and start.ramp.end.is_none else None
    if start and ramp:
        is_pending = start.resumes_after < ramp.after
        asks_for_none = list(given_edit_flags(args, PREFIX).get("sites", ())) == [NONE]
        if is_own and (args.dirgeo_ramp_out or is_pending) and not asks_for_none:
            return _checked(_resumed_ramp_out(args, start, ramp), args)
        if is_pending:  # it was the other run's plan, and has changed no step yet
            start = replace(start, ramp=None)
    plan = _edit_and_ramp_in(args, start, follows_branch)
    if args.dirgeo_ramp_out and not (plan.ramp.end if plan.ramp else plan.edit).is_none:
        if plan.ramp and plan.is_ramping:
            raise DirgeoError(
                f"A launch has one ramp, and this one goes {plan.ramp}. Add {RAMP_OUT} when you resume after "
                f"that, or drop {RAMP}."
            )
        plan = _ramped_out(args, plan.edit, start.resumes_after if start else 0, plan.notes)
    return _checked(plan, args)


def _refuse_other_trunk(args: Namespace, start: Start) -> None:
    """A trunk that is gone may only have moved."""
    trunk = getattr(start.arguments, "dirgeo_trunk", None)
    if trunk and trunk != args.dirgeo_trunk and Path(trunk).exists():
        raise DirgeoError(
            f"--save {args.save} holds a branch of {trunk}, and --load names {args.dirgeo_trunk}. Give each "
            "branch its own --save. To resume that one, pass its folder as --load too."
        )


def _ramp_out_steps(args: Namespace) -> list[int]:
    """Turn shares of the run into steps. A share lets one arm of an A/B serve runs of several lengths."""
    if not args.train_iters and any(isinstance(end, str) for end in args.dirgeo_ramp_out):
        raise DirgeoError(f"A share in {RAMP_OUT} is one of --train-iters. Without that flag, give steps.")
    return [
        round(float(end[:-1]) * args.train_iters / 100) if isinstance(end, str) else end
        for end in args.dirgeo_ramp_out
    ]


def _ramp_out(args: Namespace, edit: Edit) -> Ramp:
    first, last = _ramp_out_steps(args)
    if not 0 < first < last:
        raise DirgeoError(f"{RAMP_OUT} {first} {last}: START must be 1 or more, and END must be later.")
    return Ramp(edit, Edit(NONE), first - 1, last - first)


def _ramped_out(args: Namespace, edit: Edit, step: int, notes: list[str]) -> EditPlan:
    ramp, (first, last) = _ramp_out(args, edit), _ramp_out_steps(args)
    if first < step:
        raise DirgeoError(f"{RAMP_OUT} starts at step {first}, and the run is at {step}. Start it later.")
    notes = [*notes, f"ramp: {ramp}"]
    if args.train_iters and args.train_iters < last:
        notes.append(f"WARNING: the run ends at step {args.train_iters}, before the edit is out at {last}.")
    return EditPlan(edit, ramp, True, notes)


def _resumed_ramp_out(args: Namespace, start: Start, saved: Ramp) -> EditPlan:
    """The flags still name the edit that is taken out. Until the ramp begins, they may move it."""
    _refuse_other_edit(given_edit_flags(args, PREFIX), saved.start, start, args.num_layers)
    step, first = start.resumes_after, saved.after + 1
    if not args.dirgeo_ramp_out or _ramp_out(args, saved.start) == saved:
        return _as_saved(start, saved.end, step, 0)
    if step > first:
        raise DirgeoError(
            f"{start.folder} has begun its ramp. Pass {RAMP_OUT} {first} {first + saved.steps} to resume it."
        )
    return _ramped_out(args, saved.start, step, [])


def _edit_and_ramp_in(args: Namespace, start: Start | None, follows_branch: bool) -> EditPlan:
    given, steps = given_edit_flags(args, PREFIX), args.dirgeo_ramp_steps
    if start is None:
        if args.dirgeo_change_edit or steps:
            flag = CHANGE if args.dirgeo_change_edit else RAMP
            raise DirgeoError(
                f"{flag} starts from a checkpoint's edit, and this run has no checkpoint. Drop it."
            )
        return EditPlan(_new_edit(given))
    saved = start.edit or Edit(NONE)
    step = start.resumes_after
    if start.finetune:
        if args.dirgeo_change_edit:
            raise DirgeoError(
                f"--load {args.load} has no run to branch, so this one starts anew from {start.folder}. "
                f"Correct --load, or drop {CHANGE}: a new run takes a new edit anyway."
            )
        asked = _new_edit(given) if start.edit is None or "sites" in given else _rescaled(saved, given)
        return _change(saved, asked, step, steps, must_ramp=False)
    target = start.ramp.end if start.ramp else saved
    if args.dirgeo_change_edit:
        if not given:
            raise DirgeoError(f"{CHANGE} needs the new edit. Pass --{PREFIX}site.")
        asked = Edit(**given) if "sites" in given else _rescaled(target, given)
        if not _are_alike(asked, target, args.num_layers):
            if follows_branch:
                raise DirgeoError(
                    f"--save {args.save} holds a run with {target}, and the flags ask for {asked}. "
                    "Give each branch its own --save."
                )
            return _change(saved, asked, step, steps, must_ramp=True)
    else:
        _refuse_other_edit(given, target, start, args.num_layers)
    return _as_saved(start, target, step, steps)


def _new_edit(given: dict[str, Any]) -> Edit:
    if "sites" not in given:
        raise DirgeoError(
            f"A new run must name its site: --dirgeo-site {' | '.join(TRAINING_SITES)}. "
            "The paper's pretraining gains are for value-full."
        )
    return Edit(**given)


def _rescaled(saved: Edit, given: dict[str, Any]) -> Edit:
    if given and saved.is_none:
        flags = " and ".join(f"--{PREFIX}{FLAGS[name]}" for name in given)
        raise DirgeoError(f"The checkpoint has no edit for {flags} to change. Pass --{PREFIX}site too.")
    return replace(saved, **given)


def _are_alike(first: Edit, second: Edit, num_layers: int | None) -> bool:
    if num_layers and first.layer_indices(num_layers) == second.layer_indices(num_layers):
        first = replace(first, layers=second.layers)
    return first == second or (first.is_none and second.is_none)


def _refuse_other_edit(given: dict[str, Any], saved: Edit, start: Start, num_layers: int | None) -> None:
    if not _are_alike(asked := replace(saved, **given), saved, num_layers):
        flags = [f"--{PREFIX}{FLAGS[name]}" for name in given if getattr(asked, name) != getattr(saved, name)]
        raise DirgeoError(
            f"{start.folder} was trained with {saved}, but the flags ask for {asked}.\n"
            f"Drop {' and '.join(flags)} to resume, pass {CHANGE} to branch the run, or pass --finetune to "
            "start anew from its weights."
        )


def _change(old: Edit, new: Edit, after: int, steps: int, must_ramp: bool) -> EditPlan:
    if _are_alike(old, new, None):
        return EditPlan(new)
    if steps and Ramp.connects(old, new):
        ramp = Ramp(old, new, after, steps)
        return EditPlan(ramp.carrier, ramp, True, [f"ramp: {ramp}"])
    notes = [f"the edit changes at step {after + 1}, from {old} to {new}"]
    if steps:
        fault = f"{RAMP} moves only scales, and {old} and {new} differ in their sites, scope or layers"
        if must_ramp:
            raise DirgeoError(f"{fault}. Ramp to none first and then to the new edit, or drop the flag.")
        notes.append(f"WARNING: {fault}. There is no ramp.")
    return EditPlan(new, notes=notes)


def _as_saved(start: Start, target: Edit, step: int, steps: int) -> EditPlan:
    ramp = start.ramp
    if ramp is None or ramp.is_over_at(step):
        return EditPlan(
            target, ramp, notes=[f"{RAMP} has nothing to do: the edit stays"] if steps and not ramp else []
        )
    if steps not in (0, ramp.steps):
        raise DirgeoError(
            f"{start.folder} is on a ramp of {ramp.steps} steps. Drop {RAMP} {steps} to resume it."
        )
    # A run whose steps are counted anew has no number for the step at which its ramp began.
    rest = Ramp(ramp.edit_at(step + 1), ramp.end, step, ramp.after + ramp.steps - step)
    return EditPlan(ramp.carrier, ramp, True, [f"ramp: {ramp if ramp.after >= 0 else rest}"])


def _checked(plan: EditPlan, args: Namespace) -> EditPlan:
    if plan.is_ramping and uses_cuda_graphs(args):
        raise DirgeoError(
            "A CUDA graph would replay the scales of the step at which it was captured. Train through the "
            "ramp without --cuda-graph-impl, and add it when you resume."
        )
    return plan
