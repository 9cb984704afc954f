"""Read a run's edit, seed, settings, curves and scores from its folder."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...checkpoints.record import ARGUMENT
from ...errors import DirgeoError
from ...geometry.edit import NONE, Edit
from ...settings.setting import Effect
from ...settings.table import SETTINGS
from ..curves import EVENT_FILES, TRAINING_LOSS, Curve, read_log
from ..evaluation import Evaluation

TENSORBOARD, CHECKPOINTS, EXPORT, ZERO_SHOT = "tensorboard", "checkpoints", "hf", "zero-shot.json"


@dataclass(frozen=True)
class Run:
    folder: Path
    edit: Edit
    seed: int
    settings: dict[str, str]
    """The arguments that can change a result, other than the edit and the seed."""
    curves: dict[str, Curve]
    zero_shot: Evaluation | None

    def tokens_at(self, step: float) -> float:
        """The batch size can change during a run, and is logged for only some steps."""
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


def _log_folder(folder: Path) -> Path | None:
    return next((f for f in (folder / TENSORBOARD, folder) if any(f.glob(EVENT_FILES))), None)


def _read_run(folder: Path) -> Run:
    curves, launches = read_log(_log_folder(folder) or folder)
    if not (launches and TRAINING_LOSS in curves and "batch-size" in curves):
        raise DirgeoError(f"{folder} has logged no Megatron training step. Leave it out until it has.")
    identities = {(_edit(launch), int(launch["seed"])) for launch in launches}
    if len(identities) > 1:
        mixed = "; ".join(sorted(f"{edit}, seed {seed}" for edit, seed in identities))
        raise DirgeoError(f"{folder} mixes the logs of several runs: {mixed}. Give each its own folder.")
    ((edit, seed),) = identities
    settings = {name: value for name, value in launches[-1].items() if _can_change_a_result(name)}
    # What matters about --load is only whether the run began from someone else's weights.
    first = launches[0]
    settings["load"] = first.get("load", "None") if first.get("load") != first.get("save") else "None"
    scores = folder / ZERO_SHOT
    return Run(folder, edit, seed, settings, curves, Evaluation.load(scores) if scores.exists() else None)


def _can_change_a_result(name: str) -> bool:
    """Leave out the edit and the seed, which are what runs are meant to differ in."""
    if setting := SETTINGS.get(name):
        return name != "seed" and setting.effect is not Effect.BOOKKEEPING and not setting.ignored
    return not name.startswith(("_", "dirgeo_"))


def _edit(arguments: dict[str, str]) -> Edit:
    """Megatron's own script logs no edit, and has none."""
    return Edit.from_dict(ast.literal_eval(arguments[ARGUMENT])) if ARGUMENT in arguments else Edit(NONE)
