"""Plan an A/B: its arms, its runs and their flags. A folder never takes runs that its own would not match."""

import math
import re
import secrets
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import NamedTuple

from ..checkpoints.locate import RELEASE, iteration_of, tracked_folder
from ..convert.to_megatron import FLAGS_FILE
from ..edit_flags import FLAGS as EDIT_FLAGS
from ..errors import DirgeoError, explaining
from ..geometry.edit import NONE, TRAINING_SITES, Edit
from ..run_record import FLAG, RECORD, Ending
from .flags import OWN_FLAGS, PREBUILT_INDEX, SITE, WRITTEN_FILES, WRITTEN_FOLDERS, Flags
from .folder import CHECKPOINTS, PLAN, TENSORBOARD, Entry, Plan
from .runs import launches_of

FIRST_SEED = 1234  # Megatron's default
RAMP, PRETRAINED = "--dirgeo-ramp-steps", "--pretrained-checkpoint"
_EDIT_FLAGS = [f"--dirgeo-{flag}" for flag in EDIT_FLAGS.values()]
_NAME = re.compile(r"\w[\w+-]{0,99}")  # no dot, so that it is never the name of the report's files


class PlannedArm(NamedTuple):
    name: str
    flags: list[str]
    is_named: bool

    @classmethod
    def of_sites(cls, sites: str) -> "PlannedArm":
        """Read a value of --sites, whose several sites are joined by +."""
        return cls(sites, [SITE, *sites.split("+")], False)

    @classmethod
    def parse(cls, text: str) -> "PlannedArm":
        return cls(*named_flags(text, "--arm", "qk-norm='--qk-layernorm'"), True)

    @property
    def sites(self) -> list[str]:
        return Flags(self.flags).values(SITE) or [NONE]


def named_flags(text: str, option: str, example: str) -> tuple[str, list[str]]:
    """Read NAME='FLAGS'."""
    name, equals, flags = text.partition("=")
    with explaining(f"The flags of {option} {name} are split as a shell would", kinds=(ValueError,)):
        words = shlex.split(flags)
    if not (equals and _NAME.fullmatch(name) and (not words or words[0].startswith("--"))):
        raise DirgeoError(
            f"{option} {text} is not NAME='FLAGS', as in {option} {example}. A name has letters, digits, "
            "_, + and -, and the flags may be empty."
        )
    return name, words


class Trunk(NamedTuple):
    """What the runs branch from. An import is at step 0, and has only weights."""

    root: Path
    step: int
    is_step_named: bool = False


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


@dataclass(frozen=True)
class Experiment:
    output: Path
    arms: Sequence[PlannedArm]
    flags: Sequence[str]
    seeds: int = 3
    rates: Sequence[float] = ()
    branch_from: Path | None = None
    ramp_steps: Sequence[int] = (0,)
    sizes: Sequence[tuple[str, list[str]]] = ()
    """Each one's name and flags."""

    def __post_init__(self) -> None:
        for mistake in self._mistakes():
            raise DirgeoError(mistake)

    def _mistakes(self) -> Iterator[str]:
        shared = Flags(self.flags)
        for arm in self.arms:
            if Edit(arm.sites).is_for_analysis_only:
                yield f"{'+'.join(arm.sites)} cannot be trained. Choose from {', '.join(TRAINING_SITES)}."
            details = [x for x in _EDIT_FLAGS if x in Flags(arm.flags) and x != SITE]
            if details and arm.sites == [NONE]:
                yield (
                    f"--arm {arm.name} has {details[0]} and no site, "
                    f"so it would edit nothing. Add {SITE} to it."
                )
        if len({arm.name if arm.is_named else Edit(arm.sites) for arm in self.arms}) < max(len(self.arms), 2):
            yield "An A/B needs two or more different arms, such as --sites none value-full, or --arm twice."
        if self.seeds < 1 or min(self.ramp_steps) < 0 or not all(0 < rate < math.inf for rate in self.rates):
            yield "--seeds and --lr must be above 0, and --ramp-steps 0 or more."
        if not self.flags:
            yield "The runs need Megatron's flags. Give them last, after a -- of its own."
        if SITE in shared:
            yield f"dirgeo ab sets {SITE} itself. Name the arms with --sites or --arm."
        if RAMP in shared:
            yield f"dirgeo ab sets {RAMP} itself. Pass --ramp-steps before the --."
        owners = [*(("--arm", x.name, x.flags) for x in self.arms), *(("--size", *x) for x in self.sizes)]
        if len(dict(self.sizes)) < len(self.sizes):
            yield "Two of --size have one name. Give each its own."
        if self.sizes and self.branch_from:
            yield "A checkpoint has one size. Drop --size or --branch-from."
        yield from (
            f"--size {name} has {SITE}. Give that to an arm." for name, x in self.sizes if SITE in Flags(x)
        )
        for flags in (shared, *(Flags(words) for *_, words in owners)):
            yield from (f"dirgeo ab sets {x} itself. {OWN_FLAGS[x]}." for x in OWN_FLAGS if x in flags)
        taken = {"--seed": "--seeds"} | ({"--lr": "--lr"} if self.rates else {})
        taken |= {RAMP: "--ramp-steps"} if any(self.ramp_steps) else {}
        for (option, name, words), flag in product(owners, taken):
            if flag in Flags(words):
                yield f"{option} {name} has {flag}, which dirgeo ab's {taken[flag]} sets for all. Drop it."
        if self.trunk and self.trunk.step and self.rates:
            yield "A branch keeps the schedule of its checkpoint. Drop --lr or --branch-from."
        if self.trunk and PRETRAINED in shared:
            yield f"--branch-from and {PRETRAINED} both name the first weights. Drop one."
        if any(self.ramp_steps) and not (self.trunk or PRETRAINED in shared):
            yield "--ramp-steps starts from a checkpoint's edit. Pass --branch-from, or drop it."

    @cached_property
    def trunk(self) -> Trunk | None:
        if self.branch_from is None:
            return None
        given = self.branch_from.resolve()
        root = given / CHECKPOINTS if (given / CHECKPOINTS).is_dir() else given
        if root.name.startswith("iter_") and root.is_dir():
            return Trunk(root.parent, iteration_of(root), True)
        if root.name == RELEASE and tracked_folder(root.parent) == root:
            root = root.parent
        if (folder := tracked_folder(root)) is None:
            raise DirgeoError(
                f"--branch-from {self.branch_from} holds no checkpoint. Give a run's --save folder, or what "
                "`dirgeo import` wrote."
            )
        return Trunk(root, 0 if folder.name == RELEASE else iteration_of(folder))

    @property
    def baseline(self) -> str:
        """The first arm. Among --sites alone, `none` wherever it stands."""
        by_sites = not any(arm.is_named for arm in self.arms)
        return NONE if by_sites and any(arm.name == NONE for arm in self.arms) else self.arms[0].name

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
            **_own_paths(given, folder, f"{name}-{entry.key}"),
        }
        pairs = [str(word) for pair in own.items() if pair[1] is not None for word in pair]
        switches = ["--log-timers-to-tensorboard", *["--dirgeo-change-edit"] * is_branch]
        return PlannedRun(folder, [*given.words, *pairs, *switches, SITE, *(arm.values(SITE) or [NONE])])

    def _flags_of_import(self) -> list[str]:
        """An import lists its model's flags, so the user gives only the data and the schedule."""
        if not (self.trunk and not self.trunk.step and (path := self.trunk.root / FLAGS_FILE).exists()):
            return []
        return Flags(shlex.split(path.read_text("utf-8-sig"))).without(PRETRAINED, *_EDIT_FLAGS)


def _own_flags(entry: Entry) -> list[str]:
    """Return the flags of a run's size and arm, alike whether --sites or --arm asked for them."""
    arm = Flags(entry.arm_flags)
    return [*entry.size_flags, *arm.without(SITE), SITE, *(arm.values(SITE) or [NONE])]


def _own_paths(given: Flags, folder: Path, unique: str) -> dict[str, Path]:
    paths = {flag: Path(value, unique) for flag in WRITTEN_FOLDERS if (value := given.value(flag))}
    for flag in WRITTEN_FILES:
        if value := given.value(flag):
            paths[flag] = Path(value).parent / f"{unique}-{Path(value).name}"
    if "--record-memory-history" in given:  # it writes to the current folder by default
        paths.setdefault("--memory-snapshot-path", folder / "snapshot.pickle")
    if any(flag in given for flag in PREBUILT_INDEX):
        paths.pop("--data-cache-path", None)
        return paths
    return {"--data-cache-path": folder / "data-cache"} | paths


def _has_trained(folder: Path) -> bool:
    """A run that diverged in its first step has a result too."""
    results = (x.has_trained or x.ending is Ending.DIVERGED for x in launches_of(folder))
    return tracked_folder(folder / CHECKPOINTS) is not None or any(results)


def _about_length(run: PlannedRun, first_step: int) -> Iterator[str]:
    """Refuse a branch that has no step left, and warn of a ramp that cannot end."""
    flags = Flags(run.flags)
    last, ramp = flags.value("--train-iters") or "", flags.value(RAMP) or ""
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
