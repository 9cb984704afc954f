"""Turn an A/B's design into runs and their flags, and refuse runs that do not match those in its folder."""

import secrets
import shlex
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

from ..checkpoints.locate import CHECKPOINTS, tracked_folder
from ..convert.to_megatron import FLAGS_FILE
from ..errors import DirgeoError, explaining
from ..geometry.edit import NONE
from ..redaction import redacted
from ..run_record import FLAG, RECORD, Ending
from ..settings.foreign import NEEDLESS, TRANSLATED
from .design import OF_THE_EDIT, PRETRAINED, RAMP, Design
from .flags import SITE, Flags, own_paths
from .folder import PLAN, TENSORBOARD, Plan, Reporting, RunEntry
from .reading import launches_of
from .rehearsal import Rehearsal

FIRST_SEED = 1234  # Megatron's default
VALIDATION_TOKENS, CHANGE = "--dirgeo-validation-tokens", "--dirgeo-change"
_STEPS_BETWEEN_SAVES = 1000
_SAVING = ("--save-interval", "--persistent-save-interval", "--non-persistent-save-interval")


class PlannedRun(NamedTuple):
    folder: Path
    flags: list[str]


class Experiment(Design):
    def plan(self, rehearsals: Mapping[str, Rehearsal] = {}) -> tuple[Plan, list[PlannedRun], list[str]]:
        """Return what `ab.json` should hold, this command's runs seed by seed, and notes. It writes nothing.

        More seeds, arms, rates, ramps and sizes can be added to a folder later.
        """
        trunk, notes = self.trunk, []
        plan = Plan(
            flags=redacted(list(self.flags)),
            trunk=trunk and str(trunk.root),
            sweeps=bool(self.rates),
            step=trunk and trunk.step,
            baseline=self.baseline,
            validation_tokens=max((x.validation_tokens or 0 for x in rehearsals.values()), default=0) or None,
        )
        stored = Plan.read(self.output)
        trained = {x.name for x in self.output.glob("*/") if _has_trained(x)} if stored else set()
        if stored and (changes := self._changes(stored, plan)):
            if trained:
                raise DirgeoError(
                    f"{self.output} holds runs with other flags: {'; '.join(changes)}.\n"
                    f"Choose another --output, or pass the flags that {self.output / PLAN} lists."
                )
            notes.append(
                "No run has trained yet, so the new flags replace the old ones. Cancel any queued job that "
                "has the old flags."
            )
            stored = None
        earlier = stored.runs if stored else {}
        if stored:
            # A queued job may still start. Deleting its folder takes it out of the plan.
            queued = {name for name, x in earlier.items() if x.is_queued and (self.output / name).is_dir()}
            plan.step, plan.runs = stored.step, {x: earlier[x] for x in earlier if x in trained | queued}
            if trained or queued:
                plan.validation_tokens = stored.validation_tokens
        entries = self._entries()
        for name, entry in entries.items():
            old = earlier.get(name)
            had = _own_flags(old or _unlisted(entry))
            if had == _own_flags(entry):
                old = old if (self.output / name).is_dir() else None
            elif name in trained:
                raise DirgeoError(
                    f"{self.output / name} was trained with {shlex.join(had)}, but this command would train "
                    f"that run with {shlex.join(_own_flags(entry))}. Use another name for the new arm or "
                    "size."
                )
            else:
                if old and old.is_queued:
                    notes.append(
                        f"The flags of {name} have changed. Cancel any queued job that has the old flags."
                    )
                old = None
            plan.runs[name] = _completed(entry, old, rehearsals.get(name, Rehearsal()))
        runs = [self.run_of(name, plan) for name in entries]
        for run in runs:
            if (plan.step or 0) >= (last := Flags(run.flags).number("--train-iters")) > 0:
                raise DirgeoError(no_step_left(plan.step or 0, last))
        return plan, runs, notes

    def open(
        self, rehearsals: Mapping[str, Rehearsal], reporting: Reporting, are_queued: bool = False
    ) -> tuple[list[PlannedRun], list[str]]:
        """Store the plan, make a folder for each run, and return this command's runs and the notes."""
        plan, runs, notes = self.plan(rehearsals)
        plan.reporting = reporting
        for name in (run.folder.name for run in runs if are_queued):
            plan.runs[name] = replace(plan.runs[name], is_queued=True)
        plan.write(self.output)
        for run in runs:
            run.folder.mkdir(exist_ok=True)
        return runs, notes

    def _changes(self, stored: Plan, wanted: Plan) -> list[str]:
        old, new = Flags(redacted(stored.flags)), Flags(wanted.flags)
        changes = [
            f"{old.shown(flag)} is now {new.shown(flag)}"
            for flag in dict.fromkeys([*old.names(), *new.names()])
            if old.values(flag) != new.values(flag)
        ]
        is_other_step = self.trunk and self.trunk.is_step_named and stored.step != wanted.step
        if stored.trunk != wanted.trunk or is_other_step:
            changes.append("--branch-from differs")
        if stored.sweeps != wanted.sweeps:
            changes.append("--lr was added or dropped")
        return changes

    def _entries(self) -> dict[str, RunEntry]:
        with explaining("--seed takes a whole number", kinds=(ValueError,)):
            first = int(Flags(self.flags).value("--seed") or FIRST_SEED)
        rates: list[float | None] = [*self.rates] or [None]
        entries: dict[str, RunEntry] = {}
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
            entry = RunEntry(
                arm=arm.name,
                arm_flags=arm.flags,
                seed=seed,
                rate=rate,
                ramp_steps=ramp,
                is_named=arm.is_named,
                key=secrets.token_hex(4),
                size=size,
                size_flags=flags,
            )
            name = "-".join(str(part) for part in parts if part)
            if (other := entries.setdefault(name, entry)).arm != arm.name:
                raise DirgeoError(
                    f"The arms {other.arm} and {arm.name} would share the folder {name}. Rename one."
                )
        return entries

    def run_of(self, name: str, plan: Plan) -> PlannedRun:
        folder, trunk, entry, step = self.output.absolute() / name, self.trunk, plan.runs[name], plan.step
        is_branch = bool(trunk and step)
        arm = Flags(entry.arm_flags)
        given = Flags([*self._flags_of_import(), *self.flags, *entry.size_flags, *arm.without(SITE)])
        own = {
            "--seed": entry.seed,
            "--lr": entry.rate,
            RAMP: entry.ramp_steps or None,
            VALIDATION_TOKENS: None if VALIDATION_TOKENS in given else plan.validation_tokens,
            "--save": folder / CHECKPOINTS,
            "--load": trunk.root if trunk and is_branch else folder / CHECKPOINTS,
            "--ckpt-step": step or None,
            PRETRAINED: trunk.root if trunk and not is_branch else None,
            "--tensorboard-dir": folder / TENSORBOARD,
            FLAG: folder / RECORD,
            "--wandb-exp-name": (title := given.value("--wandb-exp-name")) and f"{title}-{name}",
            **_saving(given, step or 0),
            **own_paths(given, folder, f"{name}-{entry.key}"),
        }
        pairs = [str(word) for pair in own.items() if pair[1] is not None for word in pair]
        switches = ["--log-timers-to-tensorboard", *(["--dirgeo-change-edit"] if is_branch else [])]
        if trunk or PRETRAINED in given:
            switches += [CHANGE, *_changes_to_declare(arm)]
        return PlannedRun(folder, [*given.words, *pairs, *switches, SITE, *(arm.values(SITE) or [NONE])])

    def _flags_of_import(self) -> list[str]:
        """Return the model's flags from an import, so the user passes only the data and the schedule."""
        if not (self.trunk and not self.trunk.step and (path := self.trunk.root / FLAGS_FILE).exists()):
            return []
        return Flags(shlex.split(path.read_text("utf-8-sig"))).without(PRETRAINED, *OF_THE_EDIT)


def _changes_to_declare(arm: Flags) -> list[str]:
    """List what a run is meant to change from its starting checkpoint: the seed, and its arm's flags."""
    foreign = {key.split()[0] for key in (*TRANSLATED, *NEEDLESS)}
    own = (name for name in arm.names() if name not in {*foreign, *OF_THE_EDIT, CHANGE})
    return ["seed", *(name.removeprefix("--") for name in own)]


def _unlisted(entry: RunEntry) -> RunEntry:
    """Return the entry for a run that `ab.json` does not list.

    Release 0.1.0 kept no list of runs, and had only arms of --sites.
    """
    return entry if entry.size else replace(entry, arm_flags=[SITE, *entry.arm.split("+")])


def _completed(entry: RunEntry, old: RunEntry | None, rehearsal: Rehearsal) -> RunEntry:
    """Complete a requested run's entry with what was stored about it, and with what its rehearsal found."""
    old = old or entry
    return replace(
        entry,
        key=old.key,
        is_queued=old.is_queued,
        tokens=rehearsal.tokens or old.tokens,
        flops_per_token=rehearsal.flops_per_token or old.flops_per_token,
    )


def _own_flags(entry: RunEntry) -> list[str]:
    """Return the flags of a run's size and arm, in the same form for --sites and for --arm."""
    arm = Flags(entry.arm_flags)
    return [*entry.size_flags, *arm.without(SITE), SITE, *(arm.values(SITE) or [NONE])]


def _has_trained(folder: Path) -> bool:
    """Return whether a run has a result. A run that diverged in its first step counts too."""
    results = (x.has_trained or x.ending is Ending.DIVERGED for x in launches_of(folder))
    return tracked_folder(folder / CHECKPOINTS) is not None or any(results)


def _saving(given: Flags, first_step: int) -> dict[str, int]:
    """Return flags that make a long run keep its latest checkpoint, unless the user set a save interval.

    Without them, an interruption would lose the run.
    """
    last = given.number("--train-iters")
    if any(flag in given for flag in _SAVING) or 0 < last <= first_step + _STEPS_BETWEEN_SAVES:
        return {}
    return {"--save-interval": _STEPS_BETWEEN_SAVES, "--save-retain-interval": _STEPS_BETWEEN_SAVES * 10**6}


def no_step_left(step: int, last: int) -> str:
    return (
        f"No step is left to train: the checkpoint is at step {step}, "
        f"and the run ends at step {last}. Branch "
        "from an earlier iter_* folder, or raise --train-iters (or --train-samples) and add "
        "--override-opt-param-scheduler."
    )
