"""Turn an A/B's design into runs and their flags. A folder never takes runs that its own would not match."""

import secrets
import shlex
from collections.abc import Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import product
from pathlib import Path
from typing import NamedTuple

from ..checkpoints.locate import tracked_folder
from ..convert.to_megatron import FLAGS_FILE
from ..errors import DirgeoError, explaining
from ..geometry.edit import NONE
from ..run_record import FLAG, RECORD, Ending
from .design import OF_THE_EDIT, PRETRAINED, RAMP, Design
from .flags import SITE, Flags, own_paths
from .folder import CHECKPOINTS, PLAN, TENSORBOARD, Entry, Plan
from .reading import launches_of

FIRST_SEED = 1234  # Megatron's default
_STEPS_WORTH_SAVING = 1000
_SAVING = ("--save-interval", "--persistent-save-interval", "--non-persistent-save-interval")


class PlannedRun(NamedTuple):
    folder: Path
    flags: list[str]

    def tokens(self, first_step: int = 0) -> int | None:
        """Count the tokens that it trains on, if its flags alone tell."""
        flags = Flags(self.flags)
        names = "--seq-length", "--global-batch-size", "--train-iters", "--train-samples"
        length, batch, steps, samples = (
            int(x) if (x := flags.value(name) or "").isdecimal() else 0 for name in names
        )
        if "--step-batch-size-schedule" in flags or "--rampup-batch-size" in flags:
            batch = 0
        return (length * ((samples or steps * batch) - first_step * batch)) or None


class Experiment(Design):
    def plan(self) -> tuple[Plan, list[PlannedRun], list[str]]:
        """Return what `ab.json` should hold, the runs seed by seed, and notes. It writes nothing.

        More seeds, arms, rates and ramps can be added to a folder later.
        """
        trunk, notes = self.trunk, []
        plan = Plan(
            list(self.flags), trunk and str(trunk.root), bool(self.rates), trunk and trunk.step, self.baseline
        )
        stored = Plan.read(self.output)
        trained = {x.name for x in self.output.glob("*/") if _has_trained(x)} if stored else set()
        if stored and (changes := self._changes(stored, plan)):
            if trained:
                raise DirgeoError(
                    f"{self.output} holds runs with other flags: {'; '.join(changes)}.\n"
                    f"Choose another --output, or give the flags that {self.output / PLAN} lists."
                )
            notes.append(
                "No run has trained, so the new flags replace the old. Cancel any job that still has those."
            )
            stored = None
        if stored:
            plan = replace(
                plan, step=stored.step, runs={x: stored.runs[x] for x in stored.runs if x in trained}
            )
        entries = self._entries()
        for name, entry in entries.items():
            old = stored.runs.get(name) if stored else None
            # A run of 0.1.0 is in no list, and has only the sites that its folder is named after.
            had = _own_flags(old) if old else [SITE, *entry.arm.split("+")]
            is_same = had == _own_flags(entry)
            if name in trained and not is_same:
                raise DirgeoError(
                    f"{self.output / name} was trained with {shlex.join(had)}, and would now have "
                    f"{shlex.join(_own_flags(entry))}. Give the new arm or size another name."
                )
            keeps_key = old and is_same and (self.output / name).is_dir()
            plan.runs[name] = replace(entry, key=old.key) if old and keeps_key else entry
        runs = [self._run(name, plan.runs[name], plan.step) for name in entries]
        return (
            plan,
            runs,
            [*notes, *dict.fromkeys(x for run in runs for x in _about_length(run, plan.step or 0))],
        )

    def open(self) -> tuple[list[PlannedRun], list[str]]:
        """Store the plan, make a folder for each run, and return the runs and the notes."""
        plan, runs, notes = self.plan()
        plan.write(self.output)
        for run in runs:
            run.folder.mkdir(exist_ok=True)
        return runs, notes

    def _changes(self, stored: Plan, wanted: Plan) -> list[str]:
        old, new = stored.flags, wanted.flags
        changes = [
            # With the word before, which is a changed value's flag.
            f"{shlex.join(old[max(i - 1, 0) : j])} is now {shlex.join(new[max(k - 1, 0) : m])}"
            for kind, i, j, k, m in SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
            if kind != "equal"
        ]
        is_other_step = self.trunk and self.trunk.is_step_named and stored.step != wanted.step
        changes += ["--branch-from differs"] * bool(stored.trunk != wanted.trunk or is_other_step)
        return changes + ["--lr was added or dropped"] * (stored.sweeps != wanted.sweeps)

    def _entries(self) -> dict[str, Entry]:
        with explaining("--seed takes a whole number", kinds=(ValueError,)):
            first = int(Flags(self.flags).value("--seed") or FIRST_SEED)
        rates: list[float | None] = [*self.rates] or [None]
        entries: dict[str, Entry] = {}
        sizes: list[tuple[str | None, list[str]]] = [*self.sizes] or [(None, [])]
        seeds = range(first, first + self.seeds)
        for (size, flags), seed, rate, arm, ramp in product(sizes, seeds, rates, self.arms, self.ramp_steps):
            ramp = 0 if arm.sites == [NONE] else ramp
            parts = (
                size,
                arm.name,
                rate and f"lr{rate!r}",
                ramp and f"ramp{ramp}",
                seed != first and f"seed{seed}",
            )
            entry = Entry(
                arm.name, arm.flags, seed, rate, ramp, arm.is_named, secrets.token_hex(4), size, flags
            )
            name = "-".join(str(part) for part in parts if part)
            if (other := entries.setdefault(name, entry)).arm != arm.name:
                raise DirgeoError(
                    f"The arms {other.arm} and {arm.name} would share the folder {name}. Rename one."
                )
        return entries

    def _run(self, name: str, entry: Entry, step: int | None) -> PlannedRun:
        folder, trunk = self.output.absolute() / name, self.trunk
        is_branch = bool(trunk and step)
        arm = Flags(entry.arm_flags)
        given = Flags([*self._flags_of_import(), *self.flags, *entry.size_flags, *arm.without(SITE)])
        own = {
            "--seed": entry.seed,
            "--lr": entry.rate,
            RAMP: entry.ramp_steps or None,
            "--save": folder / CHECKPOINTS,
            "--load": trunk.root if trunk and is_branch else folder / CHECKPOINTS,
            "--ckpt-step": step or None,
            PRETRAINED: trunk.root if trunk and not is_branch else None,
            "--tensorboard-dir": folder / TENSORBOARD,
            FLAG: folder / RECORD,
            "--wandb-exp-name": (title := given.value("--wandb-exp-name")) and f"{title}-{name}",
            **own_paths(given, folder, f"{name}-{entry.key}"),
        }
        pairs = [str(word) for pair in own.items() if pair[1] is not None for word in pair]
        switches = ["--log-timers-to-tensorboard", *["--dirgeo-change-edit"] * is_branch]
        return PlannedRun(folder, [*given.words, *pairs, *switches, SITE, *(arm.values(SITE) or [NONE])])

    def _flags_of_import(self) -> list[str]:
        """An import lists its model's flags, so the user gives only the data and the schedule."""
        if not (self.trunk and not self.trunk.step and (path := self.trunk.root / FLAGS_FILE).exists()):
            return []
        return Flags(shlex.split(path.read_text("utf-8-sig"))).without(PRETRAINED, *OF_THE_EDIT)


def _own_flags(entry: Entry) -> list[str]:
    """Return the flags of a run's size and arm, alike whether --sites or --arm asked for them."""
    arm = Flags(entry.arm_flags)
    return [*entry.size_flags, *arm.without(SITE), SITE, *(arm.values(SITE) or [NONE])]


def _has_trained(folder: Path) -> bool:
    """A run that diverged in its first step has a result too."""
    results = (x.has_trained or x.ending is Ending.DIVERGED for x in launches_of(folder))
    return tracked_folder(folder / CHECKPOINTS) is not None or any(results)


def _about_length(run: PlannedRun, first_step: int) -> Iterator[str]:
    """Refuse a branch that has no step left. Warn of a long run with no saves, or a ramp that cannot end."""
    flags = Flags(run.flags)
    last, ramp = flags.value("--train-iters") or "", flags.value(RAMP) or ""
    is_long = int(last) - first_step > _STEPS_WORTH_SAVING if last.isdecimal() else "--train-samples" in flags
    if is_long and not any(x in flags for x in _SAVING):
        yield "Warning: a run saves only at its end, so an interruption would lose it. Add --save-interval."
    if not last.isdecimal():
        return
    if first_step >= int(last) > 0:
        raise DirgeoError(no_step_left(first_step, int(last)))
    if ramp.isdecimal() and int(ramp) >= (left := int(last) - first_step):
        yield (
            f"Warning: a ramp of {ramp} steps does not end in the {left} that are left, "
            "so its arm will get no verdict."
        )


def no_step_left(step: int, last: int) -> str:
    return (
        f"No step is left to train: the checkpoint is at step {step}, "
        f"and the run ends at step {last}. Branch "
        "from an earlier iter_* folder, or raise --train-iters (or --train-samples) and add "
        "--override-opt-param-scheduler."
    )
