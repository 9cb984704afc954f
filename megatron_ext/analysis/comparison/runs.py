"""Read a run's edit, seed, settings, curves and scores from its folder."""

import ast
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched, pairwise
from pathlib import Path

from ...checkpoints.record import ARGUMENT, RAMP_KEY
from ...errors import DirgeoError
from ...geometry.edit import NONE, Edit
from ...geometry.ramp import Ramp
from ...settings.setting import Effect
from ...settings.table import SETTINGS
from ..curves import EVENT_FILES, TRAINING_LOSS, VALIDATION_LOSS, Curve, LaunchLog, read_log
from ..evaluation import Evaluation

TENSORBOARD, CHECKPOINTS, EXPORT, ZERO_SHOT = "tensorboard", "checkpoints", "hf", "zero-shot.json"
STOPPED_BY_NAN = "stopped-by-nan"
"""A file that `dirgeo ab` leaves in a run that Megatron ended for that reason."""
STEP_TIME = "iteration-time"
RISE = 1.1
"""A loss that ends above this multiple of its own best has diverged."""

# In an event, the byte 0x15 follows the end of a scalar's tag.
_TAGS = rb"lm loss(?:\x15| validation)|batch-size\x15|iteration-time|dirgeo/"
# These say how a launch found its first weights, and so differ between a run's first launch and its resumes.
_OF_THE_START = (
    *("load", "finetune", "pretrained_checkpoint", "ckpt_step", "no_load_optim", "no_load_rng"),
    *("use_checkpoint_args", "do_train", "do_valid", "do_test", "skipped_train_samples"),
)


@dataclass(frozen=True)
class Run:
    folder: Path
    edit: Edit
    seed: int
    settings: dict[str, str]
    """The arguments that can change a result, other than the edit and the seed."""
    curves: dict[str, Curve]
    zero_shot: Evaluation | None
    ramp_steps: int = 0
    start: int = 0
    """The step after which it branched from another run."""
    changes: list[str] = field(default_factory=list)
    """The settings that changed between two of its launches."""

    @property
    def rate(self) -> float:
        """The peak learning rate."""
        return float(self.settings.get("lr", "0").replace("None", "0"))

    @property
    def validation_tags(self) -> set[str]:
        """With --multiple-validation-sets, each set's name follows the usual tag."""
        tags = (tag for tag in self.curves if tag.startswith(VALIDATION_LOSS))
        return {tag for tag in tags if not tag.endswith((" vs samples", " ppl"))}

    @cached_property
    def has_diverged(self) -> bool:
        training = list(self.curves[TRAINING_LOSS].values())
        # By medians of twenty steps or more, since one batch says little.
        tenths = [statistics.median(x) for x in batched(training[::-1], max(len(training) // 10, 20))][::-1]
        curves = [tenths, *(list(self.curves[tag].values()) for tag in self.validation_tags)]
        rose = any(not math.isfinite(curve[-1]) or curve[-1] > RISE * min(curve) for curve in curves)
        return rose or (self.folder / STOPPED_BY_NAN).exists()

    def tokens_at(self, step: float) -> float:
        """Count the tokens up to a step. The batch size can change, and is logged for only some steps."""
        samples, last = 0.0, 0
        for logged, size in self.curves["batch-size"].items():
            samples += size * (min(logged, step) - last)
            if (last := logged) >= step:
                break
        return (samples + size * max(step - last, 0)) * int(self.settings["seq_length"])


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """A folder that is not a run stands for the runs directly inside it."""
    found: list[Path] = []
    for folder in folders:
        if not folder.is_dir():
            raise DirgeoError(f"{folder} is not a folder. Name the OUTPUT_DIR of each run.")
        inside = [folder] if _log_folder(folder) else [f for f in sorted(folder.iterdir()) if _log_folder(f)]
        if not inside:
            raise DirgeoError(
                f"{folder} has no TensorBoard log. Name a run that was trained with --tensorboard-dir, "
                f"or the folder that has it as {TENSORBOARD}/."
            )
        found += inside
    return [_read_run(folder) for folder in {folder.resolve(): folder for folder in found}.values()]


def has_trained(folder: Path) -> bool:
    """Tell whether a run has logged a training step."""
    return bool(read_log(folder / TENSORBOARD, rb"lm loss\x15")[1])


def _log_folder(folder: Path) -> Path | None:
    return next((f for f in (folder / TENSORBOARD, folder) if any(f.glob(EVENT_FILES))), None)


def _read_run(folder: Path) -> Run:
    curves, all_launches = read_log(_log_folder(folder) or folder, _TAGS)
    if not (all_launches and "batch-size" in curves):
        raise DirgeoError(f"{folder} has logged no Megatron training step. Leave it out until it has.")
    identities = [(*_edit(launch.arguments), int(launch.arguments["seed"])) for launch in all_launches]
    for (earlier, later), launch in zip(pairwise(identities), all_launches[1:], strict=True):
        if earlier != later and launch.arguments.get("dirgeo_change_edit") != "True":
            mixed = "; ".join(f"{edit}, seed {seed}" for edit, _, seed in (earlier, later))
            raise DirgeoError(f"{folder} mixes the logs of several runs: {mixed}. Give each its own folder.")
    edit, ramp_steps, seed = identities[-1]
    launches = [launch for launch in all_launches if not launch.is_abandoned]
    first = launches[0].arguments
    arguments = launches[-1].arguments | {name: first[name] for name in _OF_THE_START if name in first}
    settings = {name: value for name, value in arguments.items() if _can_change_a_result(name)}
    # What matters about --load is only whether the run began from someone else's weights.
    settings["load"] = first.get("load", "None") if first.get("load") != first.get("save") else "None"
    scores = Evaluation.load(folder / ZERO_SHOT) if (folder / ZERO_SHOT).exists() else None
    return Run(
        folder, edit, seed, settings, curves, scores, ramp_steps, launches[0].start, [*_changes(launches)]
    )


def _changes(launches: Sequence[LaunchLog]) -> Iterator[str]:
    for earlier, later in pairwise(launches):
        if (old_edit := _edit(earlier.arguments)[0]) != (new_edit := _edit(later.arguments)[0]):
            yield f"the edit from {old_edit} to {new_edit} after step {later.start}"
        for name, new in later.arguments.items():
            old = earlier.arguments.get(name, new)
            if old != new and _can_change_a_result(name) and name not in _OF_THE_START:
                yield f"{name} from {old} to {new} after step {later.start}"


def _can_change_a_result(name: str) -> bool:
    """Leave out the edit and the seed, which are what runs are meant to differ in."""
    if setting := SETTINGS.get(name):
        return name != "seed" and setting.effect is not Effect.BOOKKEEPING and not setting.ignored
    return not name.startswith(("_", "dirgeo_"))


def _edit(arguments: dict[str, str]) -> tuple[Edit, int]:
    """Return the edit that a launch trains toward, and its ramp's length. Megatron's own script logs none."""
    if stored := ast.literal_eval(arguments.get(RAMP_KEY, "None")):
        ramp = Ramp.from_dict(stored)
        return ramp.end, ramp.steps
    return Edit.from_dict(ast.literal_eval(arguments[ARGUMENT])) if ARGUMENT in arguments else Edit(NONE), 0
