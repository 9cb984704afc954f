"""Find the checkpoint that a launch starts from, and read its recorded settings.

A --save folder belongs to one run. If it holds a checkpoint, the launch continues that run or is refused.
--load and --pretrained-checkpoint then only say where the run once began.
"""

import shlex
from argparse import Namespace
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...checkpoints.history import History, history_of, start_flags_in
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
from ...checkpoints.record import recorded_edit, recorded_ramp
from ...checkpoints.run_config import read_run_config
from ...errors import DirgeoError
from ...geometry.edit import Edit
from ...geometry.ramp import Ramp
from .save_folder import is_same_path, latest_checkpoint, local_path, recent_folders, writes_checkpoints


@dataclass(frozen=True)
class Start:
    folder: Path
    edit: Edit | None
    """None where stock Megatron saved the checkpoint."""
    finetune: bool
    history: History
    is_own: bool = False
    """Whether it is the latest checkpoint of the run that --save belongs to."""
    run_config: dict[str, Any] | None = None
    origin: Origin | None = None
    ramp: Ramp | None = None
    """In this run's numbering of the steps."""
    arguments: Namespace | None = None
    """The arguments of the launch that saved it."""
    step: int = 0
    """The step at which it was saved."""
    samples: int = 0
    """How many samples its run had read."""
    resumes_after: int = 0
    """The number that Megatron will use for that step. A fine-tune and a `release` count from 0."""
    schedule: dict[str, Any] = field(default_factory=dict)
    """The saved state of the learning rate's schedule."""
    repeats_flags: frozenset[str] = frozenset()
    """The typed flags that an earlier launch of the run has carried out, such as --no-load-optim."""

    @property
    def is_release(self) -> bool:
        return self.folder.name == RELEASE

    @property
    def weights_only(self) -> bool:
        """Whether the optimizer and the schedule start from the beginning."""
        return self.finetune or self.is_release

    @property
    def tokens(self) -> int:
        """How many tokens its run had trained on."""
        return self.history.tokens_at(self.samples, getattr(self.arguments, "seq_length", None) or 0)

    def __str__(self) -> str:
        if self.weights_only:
            anew = ", from the first sample" if self.finetune else ""
            return f"the weights of {self.folder}, with a new optimizer and schedule{anew}"
        renumbered = f", counted as step {self.resumes_after}" if self.resumes_after != self.step else ""
        return f"{self.folder}, saved at step {self.step}{renumbered}"


def find_start(args: Namespace) -> Start | None:
    """Return the checkpoint to load. Clear the flags in `args` that were meant for an earlier launch."""
    if any("://" in path for path in (args.load or "", args.pretrained_checkpoint or "")):
        raise DirgeoError(
            "dirgeo cannot load a checkpoint from object storage. Copy the checkpoint to a folder."
        )
    save = local_path(args.save)
    continues = save and (writes_checkpoints(args) or not (args.load or args.pretrained_checkpoint))
    if save and continues and (latest := latest_checkpoint(save, args)):
        return _continued(latest, args)
    return _begun(args)


def restart_point(args: Namespace) -> Start | None:
    """Return the latest checkpoint in --save, for a launch that starts again within its own process."""
    if (latest := latest_checkpoint(Path(args.save), args)) is None:
        return None
    return replace(_read(latest, Namespace(override_ckpt_iteration=None), finetune=False), is_own=True)


def _begun(args: Namespace) -> Start | None:
    """Return the checkpoint that a new run begins from. Refuse a silent fallback to random weights."""
    finetune = bool(args.finetune or args.freeze_all_layers)
    if args.load and (folder := _named(Path(args.load), args, finetune)):
        return _read(folder, args, finetune)
    if args.pretrained_checkpoint:
        root = Path(args.pretrained_checkpoint)
        if (folder := _named(root, args, finetune=True)) is None:
            raise _holds_no_checkpoint("--pretrained-checkpoint", root, "")
        return _read(folder, args, finetune=True)
    # A job resumes itself by loading from its --save folder, and that folder is empty the first time.
    if args.load and (finetune or args.ckpt_step or not is_same_path(args.save, args.load)):
        raise _holds_no_checkpoint("--load", Path(args.load), ", or drop --load to start from random weights")
    return None


def _holds_no_checkpoint(flag: str, root: Path, other_way: str) -> DirgeoError:
    if (number := root.name.removeprefix("iter_")).isdecimal() and root.name != number and root.is_dir():
        return DirgeoError(
            f"{flag} {root} is a single checkpoint, but the flag needs its parent folder. Pass {flag} "
            f"{shlex.quote(str(root.parent))} --ckpt-step {int(number)}."
        )
    return DirgeoError(f"{flag} {root} holds no checkpoint. Pass the folder that contains iter_*{other_way}.")


def _named(root: Path, args: Namespace, finetune: bool) -> Path | None:
    """Return the checkpoint that --ckpt-step picks in `root`, or else the latest."""
    if not args.ckpt_step or not (saved_iterations(root) or latest_checkpoint(root, args)):
        # A fine-tune takes a persistent checkpoint, unless the flags allow non-persistent ones.
        if finetune and args.non_persistent_ckpt_type is None and (kept := tracked_folder(root)):
            return kept
        return latest_checkpoint(root, args)
    folders = [iteration_folder(home, args.ckpt_step) for home in (root, *recent_folders(root, args))]
    if (folder := next((folder for folder in folders if folder.is_dir()), None)) is None:
        raise DirgeoError(f"--ckpt-step {args.ckpt_step}: {folders[0]} does not exist.")
    if (root / RELEASE).is_dir() and tracked_folder(root) == root / RELEASE:
        raise DirgeoError(
            f"Megatron would ignore --ckpt-step {args.ckpt_step}, because the tracker points at "
            f"{root / RELEASE}. {how_to_track(root)}"
        )
    return folder


def _continued(latest: Path, args: Namespace) -> Start:
    """Check that the flags ask for the run that saved `latest`."""
    names_other = bool(args.load) and not is_same_path(args.load, args.save)
    if latest.name == RELEASE and is_same_path(
        args.load or args.pretrained_checkpoint or args.save, args.save
    ):
        # An imported model, which is trained in its own folder.
        return _read(
            latest, args, finetune=bool(args.finetune or (args.pretrained_checkpoint and not args.load))
        )
    saved, typed = arguments_in(_state_of(latest)[0]), start_flags_in(vars(args))
    history = history_of(latest, saved)
    if fault := _other_origin(history, saved, args, names_other):
        raise DirgeoError(
            f"--save {args.save} already holds a different run, which was not started with `{fault}`. Give "
            f"each run its own --save. To continue the run that is there, drop `{fault}`."
        )
    done = {name for name in typed if names_other or history.start_flags.get(name) == typed[name]}
    if args.pretrained_checkpoint and history.ancestors and args.ckpt_step == history.ancestors[-1].step:
        done.add("ckpt_step")
    vars(args).update(dict.fromkeys(done & {"finetune", "ckpt_step", "override_ckpt_iteration"}))
    args.finetune = bool(args.finetune)
    _refuse_going_back(latest, args)
    return replace(_read(latest, args, finetune=False), is_own=True, repeats_flags=frozenset(done))


def _other_origin(
    history: History, saved: Namespace | None, args: Namespace, names_other: bool
) -> str | None:
    """Return the flags, if any, that point at a checkpoint from which the run did not begin."""
    flag, root = ("--load", args.load) if names_other else ("--pretrained-checkpoint", None)
    if not (names_other and _run_in(Path(args.load))) and args.pretrained_checkpoint:
        flag, root = "--pretrained-checkpoint", args.pretrained_checkpoint
    if root is None or is_same_path(root, args.save):
        return None
    source, parent = _run_in(Path(root)), history.ancestors[-1] if history.ancestors else None
    is_pretrained = flag != "--load"
    if parent and source and (parent.weights_only or not is_pretrained):
        is_origin = (
            source == parent.run
            and args.ckpt_step in (None, parent.step, history.start_flags.get("ckpt_step"))
            and (parent.weights_only or not args.finetune)
        )
    elif parent and not source:  # it has been moved or deleted since
        is_origin = True
    else:
        is_origin = source in [each.run for each in history.ancestors] or _had_path(
            history, saved, root, args
        )
    if is_origin:
        return None
    step = f" --ckpt-step {args.ckpt_step}" if args.ckpt_step else ""
    return f"{flag} {root}{step}{' --finetune' if args.finetune else ''}"


def _had_path(history: History, saved: Namespace | None, root: str, args: Namespace) -> bool:
    """Return whether the run began from `root`. Earlier releases recorded only a path, or nothing."""
    trunk = getattr(saved, "dirgeo_trunk", None)
    paths = trunk, getattr(saved, "load", None), getattr(saved, "pretrained_checkpoint", None)
    if any(is_same_path(path, root) for path in paths):
        return True
    is_moved_branch = args.dirgeo_change_edit and not (trunk and Path(trunk).exists())
    return history.launch is None and (is_moved_branch or is_same_path(args.load, args.save))


def _run_in(root: Path) -> str | None:
    """Return the id of the run whose checkpoints `root` holds. A folder that is not loaded may be damaged."""
    try:
        folder = latest_checkpoint(root)
        return history_of(folder, saved_arguments(folder)).run if folder else None
    except (DirgeoError, OSError):
        return None


def _refuse_going_back(latest: Path, args: Namespace) -> None:
    """Refuse the flags that would move the step count back, and so overwrite the later checkpoints."""
    step, rewound = iteration_of(latest), args.override_ckpt_iteration
    given = {
        "--finetune": args.finetune,
        f"--ckpt-step {args.ckpt_step}": args.ckpt_step and args.ckpt_step != step,
        f"--override-ckpt-iteration {rewound}": rewound is not None and rewound < step,
    }
    if flags := " and ".join(flag for flag, goes_back in given.items() if goes_back):
        raise DirgeoError(
            f"With {flags}, this launch would overwrite later steps of the run in --save {args.save}, which "
            f"has reached step {step}. Drop {flags} to continue that run. To start a new run from it, "
            f"pass --load {shlex.quote(args.save)} and choose another --save."
        )


def _state_of(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        return saved_state(folder), train_state_of(folder)
    except DirgeoError as error:
        raise DirgeoError(f"{error}\n{how_to_track(folder.parent, folder)}") from error


def _read(folder: Path, args: Namespace, finetune: bool) -> Start:
    run_config, (state, counts) = read_run_config(folder), _state_of(folder)
    arguments = arguments_in(state)
    step = int(state.get("iteration") or counts.get("step", 0))
    after = 0 if finetune or folder.name == RELEASE else int(counts.get("step", step))
    if args.override_ckpt_iteration is not None:
        after = args.override_ckpt_iteration
    edit = recorded_edit(folder, run_config, lambda: arguments)
    if ramp := recorded_ramp(run_config, lambda: arguments):
        ramp = (ramp.ended_by(step) if edit == ramp.end else ramp).moved(after - step)
    return Start(
        folder,
        edit,
        finetune,
        history_of(folder, arguments),
        run_config=run_config,
        origin=recorded_origin(run_config, lambda: arguments),
        ramp=ramp,
        arguments=arguments,
        step=step,
        samples=int(counts.get("consumed_train_samples", getattr(arguments, "consumed_train_samples", 0))),
        resumes_after=after,
        schedule=state.get("opt_param_scheduler") or {},
    )
