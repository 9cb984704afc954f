"""Read a run from its folder: its edit, seed, settings, curves and scores, and how far it came."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import batched, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..analysis.curves import EVENT_FILES, logged_launches
from ..analysis.evaluation import Evaluation
from ..errors import DirgeoError
from ..geometry.edit import NONE, Edit
from ..geometry.ramp import Ramp
from ..run_record import (
    RECORD,
    STEP_TIME,
    TOKENS,
    TRAINING_LOSS,
    VALIDATION_LOSS,
    Curve,
    Ending,
    LaunchRecord,
    joined_curves,
    read_launches,
    surviving,
)
from ..settings.setting import Effect
from ..settings.table import SETTINGS
from .folder import CHECKPOINTS, PLAN, STOPPED_BY_NAN, TENSORBOARD, ZERO_SHOT, Entry, Plan
from .probes import ProbeResult

RISE = 1.1
"""A loss that ends above this multiple of its own best has diverged."""
# These say how a launch found its first weights, and so differ between a run's first launch and its resumes.
OF_THE_START = (
    *("load", "finetune", "pretrained_checkpoint", "ckpt_step", "no_load_optim", "no_load_rng"),
    *("use_checkpoint_args", "do_train", "do_valid", "do_test", "skipped_train_samples"),
)


@dataclass(frozen=True, eq=False)
class Run:
    """A run that has logged nothing has no settings, and a seed only if it was planned."""

    folder: Path
    edit: Edit
    """The one that it trains toward."""
    seed: int | None
    settings: dict[str, str] = field(default_factory=dict)
    """The arguments that can change a result, other than the edit and the seed."""
    curves: dict[str, Curve] = field(default_factory=dict)
    zero_shot: Evaluation | None = None
    ramp: Ramp | None = None
    start: int = 0
    """The step after which it branched from another run, or changed its edit."""
    start_tokens: float = 0
    last_step: int | None = None
    """The step at which it is meant to end."""
    first_losses: dict[str, float] = field(default_factory=dict)
    """Of the validation at `start`, if it began from trained weights."""
    ending: Ending | None = None
    cause: str = ""
    changes: list[str] = field(default_factory=list)
    """The settings that changed between two of its launches."""
    hardware: dict[str, Any] = field(default_factory=dict)
    parameters: int | None = None
    peak_memory: int | None = None
    flops_per_token: float | None = None
    probe: ProbeResult | None = None
    entry: Entry | None = None
    """What `dirgeo ab` planned for this folder."""
    is_planned_baseline: bool = False
    ignored: frozenset[str] = frozenset()
    """The settings that the user knows to make no difference."""

    @cached_property
    def rate(self) -> float:
        """The peak learning rate, or 0 if it is not known."""
        planned = self.entry and self.entry.rate
        return planned or float(self.settings.get("lr", "0").replace("None", "0"))

    @cached_property
    def validation_tags(self) -> set[str]:
        """With --multiple-validation-sets, each set's name follows the usual tag."""
        tags = (tag for tag in self.curves if tag.startswith(VALIDATION_LOSS))
        return {tag for tag in tags if not tag.endswith((" vs samples", " ppl"))}

    @property
    def has_trained(self) -> bool:
        return TRAINING_LOSS in self.curves

    @cached_property
    def step(self) -> int:
        """The last step that it has logged."""
        tags = {TRAINING_LOSS, *self.validation_tags} & self.curves.keys()
        return max((max(self.curves[tag]) for tag in tags), default=self.start)

    @cached_property
    def is_finished(self) -> bool:
        """Whether it has trained its last step and validated it. A log that names no last step counts."""
        if not self.has_trained or self.ending is Ending.FINISHED:
            return self.has_trained
        if any(self.step not in self.curves[tag] for tag in self.validation_tags):
            return False
        if self.settings.get("train_samples", "").isdecimal():
            planned = int(self.settings["train_samples"]) * int(self.settings["seq_length"])
            return self.tokens_at(self.step + 1) > planned and self._has_validated_if_asked
        return self.step >= (self.last_step or 0) and self._has_validated_if_asked

    @property
    def _has_validated_if_asked(self) -> bool:
        return bool(self.validation_tags) or self.settings.get("eval_iters", "0") == "0"

    @property
    def ramps_out(self) -> bool:
        """Whether it trains with an edit, and later takes it out."""
        return (
            self.ramp is not None and self.edit.is_none and (self.ramp.after > self.start or not self.start)
        )

    @property
    def settled(self) -> int:
        """The step after which the edit that it began with is fully in."""
        return self.ramp.after + self.ramp.steps if self.ramp and not self.ramps_out else self.start

    def _settled_losses(self, tag: str) -> list[float]:
        """A rise counts only once the edit is fully in, since a trained model's loss jumps as it enters."""
        return [x for step, x in self.curves.get(tag, {}).items() if step > self.settled and math.isfinite(x)]

    @cached_property
    def has_validation_risen(self) -> bool:
        return any(_has_risen(self._settled_losses(tag)) for tag in self.validation_tags)

    @cached_property
    def has_diverged(self) -> bool:
        curves = [self.curves[tag] for tag in {TRAINING_LOSS, *self.validation_tags} & self.curves.keys()]
        if self.ending is Ending.DIVERGED or any(not math.isfinite(curve[max(curve)]) for curve in curves):
            return True
        # By medians of twenty steps or more, since one batch says little.
        steps = self._settled_losses(TRAINING_LOSS)
        size = max(len(steps) // 10, 20)
        training = [statistics.median(x) for x in batched(steps[len(steps) % size :], size)]
        # While the training loss still falls, a rise in validation is overfitting.
        is_falling = len(training) > 1 and training[-1] < min(training[:-1])
        return _has_risen(training) or (self.has_validation_risen and not is_falling)

    @cached_property
    def _counted(self) -> tuple[np.ndarray, np.ndarray]:
        """Steps and their tokens, carried on far beyond both ends at the batch size there."""
        counts = dict(sorted(({self.start: self.start_tokens} | self.curves[TOKENS]).items()))
        (before, less), (last, most) = list(counts.items())[-2:]
        beyond = 10**9
        counts = {0: 0.0} | counts | {last + beyond: most + beyond * (most - less) / (last - before)}
        return np.array(list(counts), float), np.array(list(counts.values()), float)

    def tokens_at(self, step: Any) -> Any:
        """Count the tokens up to a step, or up to each of several."""
        return np.interp(step, *self._counted)

    def step_at(self, tokens: float) -> float:
        return float(np.interp(tokens, *self._counted[::-1]))

    def edit_at(self, step: float) -> Edit:
        return self.ramp.edit_at(math.floor(step)) if self.ramp else self.edit

    def progress(self) -> str:
        """Say how far it came, in words that follow its name."""
        if self.has_diverged:
            return "diverged"
        if not self.has_trained:
            return "has trained no step" if self.ending or self.settings else "is missing"
        if self.is_finished:
            return "is finished"
        return f"is unfinished, at step {self.step}" + (f" of {self.last_step}" if self.last_step else "")


def _has_risen(losses: Sequence[float]) -> bool:
    return bool(losses) and losses[-1] > RISE * min(losses)


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """A folder that is not a run stands for the runs directly inside it, and for all that it plans."""
    found: list[Path] = []
    for folder in folders:
        if not folder.is_dir():
            raise DirgeoError(f"{folder} is not a folder. Name the OUTPUT_DIR of each run.")
        inside = [folder] if _is_run(folder) else _runs_inside(folder)
        if not inside:
            raise DirgeoError(
                f"{folder} has no record and no TensorBoard log. Name a run that was trained with "
                f"--tensorboard-dir, or the folder that has it as {TENSORBOARD}/."
            )
        found += inside
    return _with_plans([read_run(x) for x in {folder.resolve(): folder for folder in found}.values()])


def _with_plans(runs: Sequence[Run]) -> list[Run]:
    """Give each run that lies in an A/B's folder what was planned for it."""
    plan_in = cache(Plan.read)

    def planned(run: Run) -> Run:
        plan = plan_in((folder := run.folder.absolute()).parent)
        if not (plan and (entry := plan.runs.get(folder.name))):
            return run
        seed = entry.seed if run.seed is None else run.seed
        return replace(run, seed=seed, entry=entry, is_planned_baseline=entry.arm == plan.baseline)

    return [planned(run) for run in runs]


def _runs_inside(folder: Path) -> list[Path]:
    plan = Plan.read(folder)
    planned = [folder / name for name in plan.runs] if plan else []
    others = (x for x in sorted(folder.iterdir()) if x not in planned and x.name != PLAN)
    return planned + [x for x in others if _is_run(x)]


def _is_run(folder: Path) -> bool:
    return bool(_records(folder) or _log_folder(folder))


def _records(folder: Path) -> list[Path]:
    homes = folder, folder / TENSORBOARD, folder / CHECKPOINTS
    return [home / RECORD for home in homes if (home / RECORD).is_dir()]


def _log_folder(folder: Path) -> Path | None:
    return next((f for f in (folder / TENSORBOARD, folder) if any(f.glob(EVENT_FILES))), None)


def launches_of(folder: Path) -> list[LaunchRecord]:
    """Return a run's launches, oldest first. Only those that kept no record are read from TensorBoard."""
    launches = [launch for record in _records(folder) for launch in read_launches(record)]
    if board := _log_folder(folder):
        launches += logged_launches(board, {launch.event_file for launch in launches})
    return sorted(launches, key=lambda launch: launch.time)


def read_run(folder: Path) -> Run:
    return run_from(folder, launches_of(folder))


def run_from(folder: Path, every: list[LaunchRecord]) -> Run:
    """Join a run's launches, which come oldest first."""
    launches, curves = surviving(every), joined_curves(every)
    ending, cause = _ending(folder, every, launches)
    if not launches or TOKENS not in curves:
        known = next((launch for launch in reversed(every) if "seed" in launch.arguments), None)
        if known is None:
            return Run(folder, Edit(NONE), None, ending=ending, cause=cause)
        launches, curves = [known], {}
    _refuse_mixed(folder, [launch for launch in every if launch.has_trained])
    first, last = launches[0], launches[-1]
    arguments = last.arguments | {
        name: first.arguments[name] for name in OF_THE_START if name in first.arguments
    }
    settings = {name: value for name, value in arguments.items() if _can_change_a_result(name)}
    # What matters about --load is only whether the run began from someone else's weights.
    is_own = first.arguments.get("load") == first.arguments.get("save")
    settings["load"] = "None" if is_own else first.arguments.get("load", "None")
    entered = [first, *(later for earlier, later in pairwise(launches) if earlier.edit != later.edit)][-1]
    # Only steps of the present edit, on the present hardware, say what it costs.
    moved = [later.start for earlier, later in pairwise(launches) if earlier.hardware != later.hardware]
    times = {step: x for step, x in curves.pop(STEP_TIME, {}).items() if step > max([entered.start, *moved])}
    curves |= {STEP_TIME: times} if times else {}
    return Run(
        folder,
        last.edit,
        int(last.arguments["seed"]),
        settings,
        curves,
        Evaluation.load(folder / ZERO_SHOT) if (folder / ZERO_SHOT).exists() else None,
        last.ramp or entered.ramp,
        entered.start,
        curves.get(TOKENS, {}).get(entered.start, entered.start_tokens),
        last.last_step,
        entered.first_losses,
        ending,
        cause,
        [*_changes(launches)],
        last.hardware,
        last.parameters,
        max((launch.peak_memory for launch in launches if launch.peak_memory), default=None),
        last.flops_per_token,
        ProbeResult.load(folder),
    )


def _ending(folder: Path, every: list[LaunchRecord], kept: list[LaunchRecord]) -> tuple[Ending | None, str]:
    """The latest word stands, but a launch that fails before its first step undoes no earlier result."""
    if (folder / STOPPED_BY_NAN).exists():
        return Ending.DIVERGED, "Megatron stopped it for a NaN."
    since = [launch for launch in every if not kept or launch.time >= kept[-1].time]
    final = [launch for launch in since if launch.ending in (Ending.FINISHED, Ending.DIVERGED)]
    latest = (final or since or [LaunchRecord(0)])[-1]
    return latest.ending, latest.cause


def _refuse_mixed(folder: Path, launches: Sequence[LaunchRecord]) -> None:
    for pair in pairwise(launches):
        earlier, later = ((launch.edit, launch.arguments["seed"]) for launch in pair)
        if earlier != later and pair[1].arguments.get("dirgeo_change_edit") != "True":
            mixed = "; ".join(f"{edit}, seed {seed}" for edit, seed in (earlier, later))
            raise DirgeoError(f"{folder} mixes the logs of several runs: {mixed}. Give each its own folder.")


def _changes(launches: Sequence[LaunchRecord]) -> Iterator[str]:
    for earlier, later in pairwise(launches):
        if earlier.edit != later.edit:
            yield f"the edit from {earlier.edit} to {later.edit} after step {later.start}"
        for name, new in later.arguments.items():
            old = earlier.arguments.get(name, new)
            if old != new and _can_change_a_result(name) and name not in OF_THE_START:
                yield f"{name} from {old} to {new} after step {later.start}"


def _can_change_a_result(name: str) -> bool:
    """Leave out the edit and the seed, which are what runs are meant to differ in."""
    if setting := SETTINGS.get(name):
        return name != "seed" and setting.effect is not Effect.BOOKKEEPING and not setting.ignored
    return not name.startswith(("_", "dirgeo_"))
