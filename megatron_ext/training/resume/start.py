"""Find the checkpoint that a run starts from, and read what it says of itself."""

import shlex
from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from megatron.training import get_run_config
from megatron.training.callbacks import Callback, CallbackContext

from ...checkpoints.locate import (
    RELEASE,
    how_to_track,
    iteration_folder,
    iteration_of,
    saved_iterations,
    tracked_folder,
    train_state_of,
)
from ...checkpoints.metadata import arguments_in, saved_arguments, saved_state
from ...checkpoints.origin import Origin, recorded_origin
from ...checkpoints.record import read_run_config, recorded_edit, recorded_ramp
from ...errors import DirgeoError, explaining
from ...geometry.edit import Edit
from ...geometry.ramp import Ramp

NON_PERSISTENT = "non_persistent"
UNSAVED_MARKER = ".dirgeo-no-checkpoint-yet"


@dataclass(frozen=True)
class Start:
    folder: Path
    edit: Edit | None
    """None where stock Megatron saved the checkpoint."""
    finetune: bool
    run_config: dict[str, Any] | None
    origin: Origin | None = None
    ramp: Ramp | None = None
    """In this run's numbering of the steps."""
    arguments: Namespace | None = None
    """Those of the run that saved it."""
    step: int = 0
    """The step at which it was saved."""
    samples: int = 0
    """How many samples its run had read."""
    resumes_after: int = 0
    """What Megatron will count that step as. A fine-tune and a `release` count from 0."""
    selectors: dict[str, Any] = field(default_factory=dict)
    """The options with which Megatron's `load_checkpoint` reads this folder and no other."""

    @property
    def is_release(self) -> bool:
        return self.folder.name == RELEASE

    def __str__(self) -> str:
        if self.finetune or self.is_release:
            anew = ", from the first sample" if self.finetune else ""
            return f"the weights of {self.folder}, with a new optimizer and schedule{anew}"
        renumbered = f", counted as step {self.resumes_after}" if self.resumes_after != self.step else ""
        return f"{self.folder}, saved at step {self.step}{renumbered}"


def find_start(args: Namespace) -> Start | None:
    """The checkpoint that Megatron will load. Where it would fall back on random weights unasked, refuse."""
    if any("://" in path for path in (args.load or "", args.pretrained_checkpoint or "")):
        raise DirgeoError(
            "The edit cannot be read back from object storage. Copy the checkpoint to a folder."
        )
    root = Path(args.load) if args.load else None
    if args.pretrained_checkpoint and not (root and has_saved(root, args)):
        if root:
            _refuse_lost_tracker(root)
        root = Path(args.pretrained_checkpoint)
        # --non-persistent-global-ckpt-dir is this run's folder, and says nothing of the pretrained model.
        recent = None if args.non_persistent_global_ckpt_dir else _non_persistent(root, args)
        if (folder := _choose(root, recent, args.ckpt_step)) is None:
            raise DirgeoError(f"--pretrained-checkpoint {root} holds no checkpoint.")
        return _read(folder, args, True, _selectors(folder, recent, args.ckpt_step, args))
    finetune = args.finetune or args.freeze_all_layers
    if root is None:
        return None
    recent = _non_persistent(root, args)
    step = None if _step_is_of_pretrained(root, recent, args) else args.ckpt_step
    if folder := _choose(root, recent, step):
        return _read(
            folder, args, finetune, _selectors(folder, recent, step, args) | {"pretrained_checkpoint": None}
        )
    if (number := root.name.removeprefix("iter_")).isdecimal() and root.name != number and root.is_dir():
        raise DirgeoError(
            f"--load {args.load} holds no checkpoint, because it is one. "
            f"Pass --load {shlex.quote(str(root.parent))} --ckpt-step {int(number)}."
        )
    # Loading from the folder that the job saves to is how it resumes itself, and is empty the first time.
    if finetune or not _is_same(args.save, root):
        raise DirgeoError(
            f"--load {args.load} holds no checkpoint. Give the folder that contains iter_*, or drop --load "
            "to start from random weights."
        )
    return None


def has_saved(root: Path, args: Namespace) -> bool:
    """Tell whether the run whose --save is `root` has a checkpoint, be it only a non-persistent one."""
    if tracked_folder(root):
        return True
    recent = _non_persistent(root, args)
    if recent and args.non_persistent_global_ckpt_dir:
        return _was_saved_to(saved_arguments(recent), root)
    return recent is not None


def start_notes(start: Start, args: Namespace) -> list[str]:
    """Say where the run starts, and warn if that is not where --load points."""
    notes = [f"start: {start}"]
    shared = args.non_persistent_global_ckpt_dir
    if shared and start.folder.parent == Path(shared):
        roots = [Path(root) for root in (args.load, args.save) if root]
        if not any(_was_saved_to(start.arguments, root) for root in roots):
            notes.append(
                f"WARNING: {start.folder} is from a run with another --save. Unless that run is this one, "
                "give each its own --non-persistent-global-ckpt-dir."
            )
    if not (start.finetune or args.ckpt_step or args.non_persistent_ckpt_type):
        recent = _tracked_if_sound(start.folder.parent / NON_PERSISTENT)
        if recent and iteration_of(recent) > iteration_of(start.folder):
            notes.append(
                f"WARNING: {recent} is later. To resume that, pass --non-persistent-ckpt-type global."
            )
    return notes


def check_save_folder(start: Start | None, edit: Edit, args: Namespace) -> list[str]:
    """Warn a run that will write over checkpoints that it does not continue. Refuse it if an edit is lost.

    This is the usual fault of a job that is queued again with the command of its first launch.
    """
    is_saving = args.save and "://" not in args.save and not (args.skip_train or args.ckpt_convert_format)
    if not is_saving or (latest := _tracked_if_sound(Path(args.save))) is None:
        return []
    is_resume = start is not None and not start.finetune
    is_own = is_resume and _is_same(args.load, args.save)
    if start and is_own and iteration_of(start.folder) >= iteration_of(latest):
        return []
    if is_resume and not is_own:
        held = recorded_edit(latest, read_run_config(latest), lambda: saved_arguments(latest))
        if held and not held.is_none and held.sites != edit.sites:
            raise DirgeoError(
                f"--save {args.save} holds a run with {held}, which this one, with {edit}, would overwrite. "
                "To resume that run, pass its folder as --load too. Otherwise choose another --save."
            )
    source = start.folder if start else "random weights"
    return [
        f"WARNING: --save holds {latest}, but this run starts from {source} and will write over it. "
        "To resume it, give that folder as --load, with no --finetune or --ckpt-step."
    ]


def _tracked_if_sound(root: Path) -> Path | None:
    """A folder that the run does not load must not stop it."""
    try:
        return tracked_folder(root)
    except (DirgeoError, OSError):
        return None


def _step_is_of_pretrained(root: Path, recent: Path | None, args: Namespace) -> bool:
    """A job that began at a --ckpt-step of --pretrained-checkpoint still has that flag when it resumes."""
    if not (args.pretrained_checkpoint and args.ckpt_step and _is_same(args.save, root)):
        return False
    latest = _choose(root, recent, None)
    return latest is not None and getattr(saved_arguments(latest), "ckpt_step", None) == args.ckpt_step


def _is_same(first: str | Path | None, second: str | Path | None) -> bool:
    return first is not None and second is not None and Path(first).resolve() == Path(second).resolve()


def _was_saved_to(arguments: Namespace | None, root: Path) -> bool:
    return _is_same(getattr(arguments, "save", None), root)


def _non_persistent(root: Path, args: Namespace) -> Path | None:
    if args.non_persistent_ckpt_type != "global":
        return None
    return tracked_folder(Path(args.non_persistent_global_ckpt_dir or root / NON_PERSISTENT))


def _choose(root: Path, recent: Path | None, step: int | None) -> Path | None:
    """Take the step that was asked for. Otherwise take the later checkpoint, as Megatron does."""
    if not step:
        if found := [folder for folder in (recent, tracked_folder(root)) if folder]:
            return max(found, key=iteration_of)
        _refuse_lost_tracker(root)
        return None
    folder = iteration_folder(root, step)
    if not folder.is_dir():
        if recent and iteration_of(recent) == step:
            return recent
        raise DirgeoError(f"--ckpt-step {step}: {folder} does not exist.")
    if (root / RELEASE).is_dir() and tracked_folder(root) == root / RELEASE:
        raise DirgeoError(
            f"Megatron would load {root / RELEASE}, which the tracker names, and not --ckpt-step {step}. "
            f"{how_to_track(root)}"
        )
    return folder


def _refuse_lost_tracker(root: Path) -> None:
    if saved_iterations(root) and not (root / UNSAVED_MARKER).exists():
        raise DirgeoError(
            f"{root} has checkpoints but no tracker, so Megatron would start again. {how_to_track(root)}"
        )


def _selectors(folder: Path, recent: Path | None, step: int | None, args: Namespace) -> dict[str, Any]:
    """Left to itself, Megatron prefers a later non-persistent checkpoint even to --ckpt-step.

    It would also take a checkpoint that a running job saved after this one was planned.
    """
    if args.non_persistent_ckpt_type == "local" and not step:
        return {"ckpt_step": None}  # only the ranks can find those, so they are checked once they are loaded
    kind = args.non_persistent_ckpt_type if folder == recent else None
    return {"ckpt_step": iteration_of(folder) or None, "non_persistent_ckpt_type": kind}


def _read(folder: Path, args: Namespace, finetune: bool, selectors: dict[str, Any]) -> Start:
    run_config = read_run_config(folder)
    try:
        state, counts = saved_state(folder), train_state_of(folder)
    except DirgeoError as error:
        raise DirgeoError(f"{error}\n{how_to_track(folder.parent, folder)}") from error
    arguments = arguments_in(state)
    step = int(state.get("iteration") or counts.get("step", 0))
    samples = int(counts.get("consumed_train_samples", getattr(arguments, "consumed_train_samples", 0)))
    after = 0 if finetune or folder.name == RELEASE else int(counts.get("step", step))
    if args.override_ckpt_iteration is not None:
        after = args.override_ckpt_iteration
    edit = recorded_edit(folder, run_config, lambda: arguments)
    if ramp := recorded_ramp(run_config, lambda: arguments):
        ramp = (ramp.ended_by(step) if edit == ramp.end else ramp).moved(after - step)
    origin = recorded_origin(run_config, lambda: arguments)
    return Start(folder, edit, finetune, run_config, origin, ramp, arguments, step, samples, after, selectors)


class FirstSaveMarker(Callback):
    """Marks --save until a save has finished, so that a job killed in its first save can start again."""

    def on_train_start(self, context: CallbackContext) -> None:
        if (root := self._root()) is None:
            return
        if tracked_folder(root) is not None:
            (root / UNSAVED_MARKER).unlink(missing_ok=True)
        elif not saved_iterations(root):
            (root / UNSAVED_MARKER).touch()

    def on_checkpoint_saved(self, context: CallbackContext) -> None:
        if (root := self._root()) is not None and tracked_folder(root) is not None:
            (root / UNSAVED_MARKER).unlink(missing_ok=True)

    def on_setup_start(self, context: CallbackContext) -> None:
        # A folder that cannot be made should stop the job now, not at its first save.
        if (root := self._root()) is not None:
            with explaining(f"--save {root}", "Choose a folder that can be written.", (OSError,)):
                root.mkdir(parents=True, exist_ok=True)

    @staticmethod
    def _root() -> Path | None:
        save = get_run_config().checkpoint.save
        return Path(save) if save and "://" not in save and torch.distributed.get_rank() == 0 else None
