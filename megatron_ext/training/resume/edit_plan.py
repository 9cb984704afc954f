"""Decide a run's edit: a new edit, the saved edit, or a change between the two, at once or on a ramp."""

from argparse import Namespace
from dataclasses import dataclass, field, replace
from typing import Any

from ...edit_flags import FLAGS, given_edit_flags
from ...errors import DirgeoError
from ...geometry.edit import NONE, TRAINING_SITES, Edit
from ...geometry.ramp import Ramp
from ...settings.table import uses_cuda_graphs
from ..flags import PREFIX
from .save_folder import is_same_path
from .start import Start

CHANGE, RAMP, RAMP_OUT = (f"--{PREFIX}{name}" for name in ("change-edit", "ramp-steps", "ramp-out"))


@dataclass(frozen=True)
class EditPlan:
    edit: Edit
    """The edit that the layers are built with."""
    ramp: Ramp | None = None
    """The ramp is kept after its end, as a record of how the edit was introduced."""
    is_ramping: bool = False
    notes: list[str] = field(default_factory=list)


def check_branch_flags(args: Namespace) -> None:
    """Refuse --dirgeo-change-edit with --finetune, or without --save.

    Call it before `find_start`, which clears the flags that an earlier launch has carried out.
    """
    if not args.dirgeo_change_edit:
        return
    if args.finetune:
        raise DirgeoError(
            f"{CHANGE} keeps the optimizer state and the position in the data, but --finetune resets them. "
            f"To branch the run, drop --finetune. To fine-tune, drop {CHANGE}, which a fine-tune does not "
            "need."
        )
    if not args.save:
        raise DirgeoError(f"{CHANGE} needs --save, so that the run with the new edit is saved.")


def plan_edit(args: Namespace, start: Start | None) -> EditPlan:
    ramp = start.ramp if start and start.ramp and start.ramp.end.is_none else None
    if start and ramp:
        goes_on = start.is_own or not (start.finetune or args.dirgeo_change_edit)
        is_pending = start.resumes_after < ramp.after
        asks_for_none = list(given_edit_flags(args, PREFIX).get("sites", ())) == [NONE]
        if goes_on and (args.dirgeo_ramp_out or is_pending) and not asks_for_none:
            return _checked(_resumed_ramp_out(args, start, ramp), args)
        if is_pending:  # it was the other run's plan, and has changed no step yet
            start = replace(start, ramp=None)
    plan = _edit_and_ramp_in(args, start)
    if args.dirgeo_ramp_out and not (plan.ramp.end if plan.ramp else plan.edit).is_none:
        if plan.ramp and plan.is_ramping:
            raise DirgeoError(
                f"A launch can have only one ramp, and there is already a ramp {plan.ramp}. Drop {RAMP_OUT} "
                f"for now, and add it when you resume after that ramp has ended. Or drop {RAMP}."
            )
        plan = _ramped_out(args, plan.edit, start.resumes_after if start else 0, plan.notes)
    return _checked(plan, args)


def _ramp_out_steps(args: Namespace) -> list[int]:
    """Turn shares of the run into steps. A share lets one arm of an A/B serve runs of several lengths."""
    if not args.train_iters and any(isinstance(end, str) for end in args.dirgeo_ramp_out):
        raise DirgeoError(
            f"A percentage in {RAMP_OUT} refers to --train-iters. This run has no --train-iters, so pass "
            "step numbers."
        )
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
    ramp, (first, _) = _ramp_out(args, edit), _ramp_out_steps(args)
    if first < step:
        raise DirgeoError(
            f"{RAMP_OUT} starts at step {first}, but the run is already at step {step}. Choose a later start."
        )
    return EditPlan(edit, ramp, True, [*notes, f"ramp: {ramp}"])


def _resumed_ramp_out(args: Namespace, start: Start, saved: Ramp) -> EditPlan:
    """Plan the resume of a run that has a ramp-out.

    The flags still describe the edit that is being removed. They may move the ramp until it begins.
    """
    _refuse_other_edit(given_edit_flags(args, PREFIX), saved.start, start, args.num_layers)
    step, first = start.resumes_after, saved.after + 1
    if not args.dirgeo_ramp_out or _ramp_out(args, saved.start) == saved:
        return _as_saved(start, saved.end, step, 0)
    if step > first:
        raise DirgeoError(
            f"{start.folder} has already begun to ramp its edit out, so the ramp's steps "
            f"cannot change. Pass {RAMP_OUT} {first} {first + saved.steps} to resume it."
        )
    return _ramped_out(args, saved.start, step, [])


def _edit_and_ramp_in(args: Namespace, start: Start | None) -> EditPlan:
    given, steps = given_edit_flags(args, PREFIX), args.dirgeo_ramp_steps
    if start is None:
        if args.dirgeo_change_edit or steps:
            flag = CHANGE if args.dirgeo_change_edit else RAMP
            raise DirgeoError(
                f"{flag} changes the edit of a checkpoint, but this run loads no checkpoint. Drop the flag, "
                "or pass the run to branch from with --load."
            )
        return EditPlan(_new_edit(given))
    saved = start.edit or Edit(NONE)
    step = start.resumes_after
    if start.finetune:
        if args.dirgeo_change_edit:
            raise DirgeoError(
                f"--load has no checkpoint, so this launch would start a new run from {start.folder}, not a "
                f"branch. To branch a run, correct --load. To start a new run, remove {CHANGE}."
            )
        asked = _new_edit(given) if start.edit is None or "sites" in given else _rescaled(saved, given)
        return _change(saved, asked, step, steps)
    target = start.ramp.end if start.ramp else saved
    if args.dirgeo_change_edit:
        if not given:
            raise DirgeoError(f"{CHANGE} needs to know which edit to change to. Pass --{PREFIX}site.")
        asked = Edit(**given) if "sites" in given else _rescaled(target, given)
        if not _are_alike(asked, target, args.num_layers):
            if start.is_own and args.load and not is_same_path(args.load, args.save):
                raise DirgeoError(
                    f"--save {args.save} holds a run with {target}, and the flags ask for {asked}. Give "
                    "each branch its own --save."
                )
            return _change(saved, asked, step, steps)
    else:
        _refuse_other_edit(given, target, start, args.num_layers)
    return _as_saved(start, target, step, steps)


def _new_edit(given: dict[str, Any]) -> Edit:
    if "sites" not in given:
        raise DirgeoError(
            f"A new run needs a site. Pass --dirgeo-site {' | '.join(TRAINING_SITES)}. "
            "The paper's pretraining gains are for value-full."
        )
    return Edit(**given)


def _rescaled(saved: Edit, given: dict[str, Any]) -> Edit:
    if given and saved.is_none:
        flags = " and ".join(f"--{PREFIX}{FLAGS[name]}" for name in given)
        raise DirgeoError(
            f"The checkpoint has no edit, so there is nothing for {flags} to change. Pass --{PREFIX}site too."
        )
    return replace(saved, **given)


def _are_alike(first: Edit, second: Edit, num_layers: int | None) -> bool:
    if num_layers and first.layer_indices(num_layers) == second.layer_indices(num_layers):
        first = replace(first, layers=second.layers)
    return first == second or (first.is_none and second.is_none)


def _refuse_other_edit(given: dict[str, Any], saved: Edit, start: Start, num_layers: int | None) -> None:
    if not _are_alike(asked := replace(saved, **given), saved, num_layers):
        flags = [f"--{PREFIX}{FLAGS[name]}" for name in given if getattr(asked, name) != getattr(saved, name)]
        anew = (
            "For a new run, choose another --save"
            if start.is_own
            else "To start a new run from its weights, pass --finetune"
        )
        raise DirgeoError(
            f"{start.folder} was trained with {saved}, but the flags ask for {asked}.\n"
            f"Drop {' and '.join(flags)} to resume. {anew}. To continue with the new edit, add: {CHANGE}"
        )


def _change(old: Edit, new: Edit, after: int, steps: int) -> EditPlan:
    if _are_alike(old, new, None):
        return EditPlan(new)
    if not steps:
        return EditPlan(new, notes=[f"the edit changes at step {after + 1}, from {old} to {new}"])
    if not Ramp.connects(old, new):
        raise DirgeoError(
            f"{RAMP} can change only an edit's scales, but {old} and {new} differ in their sites, scope or "
            "layers. Ramp to --dirgeo-site none first and then to the new edit, or change the edit in one "
            f"step with {RAMP} 0."
        )
    ramp = Ramp(old, new, after, steps)
    return EditPlan(ramp.carrier, ramp, True, [f"ramp: {ramp}"])


def _as_saved(start: Start, target: Edit, step: int, steps: int) -> EditPlan:
    ramp = start.ramp
    if ramp is None or ramp.is_over_at(step):
        return EditPlan(
            target, ramp, notes=[f"{RAMP} has nothing to do: the edit stays"] if steps and not ramp else []
        )
    if steps not in (0, ramp.steps):
        raise DirgeoError(
            f"{start.folder} was saved during a ramp of {ramp.steps} steps (a gradual change of the edit). "
            f"{RAMP} {steps} asks for a different length. Drop that flag to resume the ramp."
        )
    # If a run's step count was reset, the step at which its ramp began has no number.
    rest = Ramp(ramp.edit_at(step + 1), ramp.end, step, ramp.after + ramp.steps - step)
    return EditPlan(ramp.carrier, ramp, True, [f"ramp: {ramp if ramp.after >= 0 else rest}"])


def _checked(plan: EditPlan, args: Namespace) -> EditPlan:
    if plan.is_ramping and uses_cuda_graphs(args):
        raise DirgeoError(
            "The ramp changes the edit's strength at each step, but a CUDA graph would freeze that "
            "strength. Train through the ramp without --cuda-graph-impl, and add that flag when you resume."
        )
    return plan
