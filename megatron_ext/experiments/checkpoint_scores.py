"""Score each checkpoint of some runs once. The runs may still be training."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

from .. import log
from ..analysis.evaluation import Evaluation, Settings
from ..analysis.evaluation.digests import checkpoint_digest
from ..analysis.evaluation.results import Row
from ..analysis.evaluation.run import Scorer
from ..checkpoints.history import history_of
from ..checkpoints.locate import (
    iteration_folder,
    iteration_of,
    save_folder,
    saved_iterations,
    step_of,
    tokens_of,
    tracked_folder,
)
from ..checkpoints.metadata import check_shards, saved_arguments
from ..convert import Verifier, export_checkpoint
from ..errors import DirgeoError
from ..matching.tokenizer import ASSETS, find_tokenizer
from ..quiet import quiet_transformers
from ..redaction import redacted
from .folder import EXPORT

SECONDS_BETWEEN_LOOKS = 10


def checkpoints_of(name: str | Path) -> list[Path]:
    """List the finished checkpoints of a run's folder or its --save folder. Anything else has none."""
    root = save_folder(Path(name))
    if Path(name, "config.json").exists() or (latest := tracked_folder(root)) is None:
        return []
    return [iteration_folder(root, step) for step in saved_iterations(root) if step <= iteration_of(latest)]


@dataclass(frozen=True)
class SavedRun:
    """A run as it is at one moment."""

    name: str
    id: str
    checkpoints: list[Path]
    arguments: dict[str, Any]
    """The arguments of its last checkpoint."""
    step: int

    @classmethod
    def read(cls, name: str) -> "SavedRun | None":
        if not (folders := checkpoints_of(name)):
            return None
        arguments = saved_arguments(folders[-1])
        run_id = history_of(folders[-1], arguments).run
        return cls(name, run_id, folders, vars(arguments) if arguments else {}, step_of(folders[-1]))

    @property
    def has_ended(self) -> bool:
        return self.step >= (self.arguments.get("train_iters") or float("inf"))


class CheckpointScores:
    """A context manager that holds the scores of some runs, and brings them up to date."""

    def __init__(
        self,
        names: Sequence[str],
        tasks: Sequence[str],
        settings: Settings,
        stored: Path | None = None,
        verify: bool = True,
        ignore_settings: Sequence[str] = (),
    ) -> None:
        """`stored` is a file with earlier scores of these runs, which are kept."""
        self._names, self._tasks, self._settings = list(dict.fromkeys(names)), tasks, settings
        self._stored, self._verify, self._ignored = stored, verify, ignore_settings
        self._earlier = Evaluation.load(stored).rows if stored else []
        self._rows: dict[str, dict[int, Row]] = {name: {} for name in self._names}
        self._scorer: Scorer | None = None
        self._exit = ExitStack()
        self._verifier = cache(lambda: self._exit.enter_context(Verifier()))
        self.runs: list[SavedRun] = []
        """The runs that had a checkpoint at the last update."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._exit.close()

    @property
    def evaluation(self) -> Evaluation:
        rows = [by_step[step] for by_step in self._rows.values() for step in sorted(by_step)]
        if not (self._scorer and rows):
            raise DirgeoError(f"{self._names[0]} has no checkpoint that can be read. Pass another run.")
        return self._scorer.evaluation_of(rows)

    @property
    def have_ended(self) -> bool:
        return len(self.runs) == len(self._names) and all(run.has_ended for run in self.runs)

    def wait_for_more(self) -> None:
        known = {run.name: run.checkpoints[-1:] for run in self.runs}
        while all(checkpoints_of(name)[-1:] == known.get(name, []) for name in self._names):
            time.sleep(SECONDS_BETWEEN_LOOKS)

    def update(self, show: Callable[[str, float], None]) -> Iterator[Row]:
        """Score each checkpoint that has no scores yet, and yield its row. `show` gets a text and a share."""
        self.runs = list(filter(None, map(SavedRun.read, self._names)))
        if not self.runs:
            return
        tokenizers = [_tokenizer_of(run) for run in self.runs]
        if self._scorer is None:
            self._scorer = Scorer(self._tasks, self._settings, tokenizers[0])
            self._take_earlier_rows(self._scorer)
        pending = [(run, *unscored) for run in self.runs for unscored in self._unscored(run)]
        for done, (run, folder, digest) in enumerate(pending):
            text = f"Scoring {done + 1} of {len(pending)}: {run.name} at step {iteration_of(folder)}"
            progress = partial(_show_share, show, text, done, len(pending))
            progress(0)
            try:
                row = replace(self._score(self._scorer, run, folder, progress), model_digest=digest)
            except (DirgeoError, OSError):
                if folder.exists():
                    raise
                log.warn(f"{folder} was deleted before it could be scored.")
                continue
            self._rows[run.name][row.step or 0] = row
            yield row

    def _take_earlier_rows(self, scorer: Scorer) -> None:
        """Reuse the stored scores.

        Refuse the file if any score would be lost, since its checkpoint may have been deleted.
        """
        remedy = "choose another --output, or pass --overwrite to score everything again."
        for row in self._earlier:
            if row.run_id is None:
                fault = f"{self._stored} does not hold the scores of a run, or an earlier release wrote it"
                raise DirgeoError(f"{fault}. So {remedy}")
            if row.tasks_digest != scorer.digest:
                fault = f"The tasks or the settings have changed since {self._stored} was written"
                raise DirgeoError(f"{fault}. Use the earlier tasks and settings, {remedy}")
            runs = [run for run in self.runs if run.id == row.run_id]
            if not runs:
                fault = f"{self._stored} has scores of another run, which was in {row.model}"
                raise DirgeoError(f"{fault}. Pass that run too, {remedy}")
            # A copy of a run has its id, and a run that has moved has another name.
            run = next((run for run in runs if redacted(run.name) == row.model), runs[0])
            self._rows[run.name][row.step or 0] = replace(row, model=redacted(run.name))

    def _unscored(self, run: SavedRun) -> Iterator[tuple[Path, str]]:
        """Yield each checkpoint that needs scores, with its digest. Drop the rows that are no longer true."""
        rows = self._rows[run.name]
        for step in [step for step, row in rows.items() if row.run_id != run.id or step > run.step]:
            del rows[step]
        for folder in run.checkpoints:
            try:
                check_shards(folder)
                step, digest = step_of(folder), checkpoint_digest(folder)
            except (
                DirgeoError,
                FileNotFoundError,
            ) as error:  # its save was cut short, or it is being deleted
                log.warn(f"{folder} is not scored. {error}")
                continue
            if step not in rows or rows[step].model_digest != digest:
                rows.pop(step, None)
                yield folder, digest

    def _score(self, scorer: Scorer, run: SavedRun, folder: Path, progress: Callable[[float], None]) -> Row:
        step, tokens = step_of(folder), tokens_of(folder)
        # All of a run's checkpoints are converted in the same way, so only the first is verified.
        verify = self._verify and not self._rows[run.name] and self._verifier()
        # Beside the run, since a machine's temporary folder seldom has room for a model.
        scratch = folder.parent if os.access(folder.parent, os.W_OK) else None
        with tempfile.TemporaryDirectory(prefix=".export-", dir=scratch) as out, quiet_transformers():
            export_checkpoint(folder, Path(out, EXPORT), verify=verify, ignore_settings=self._ignored)
            (row,) = scorer.evaluate([Path(out, EXPORT)], progress).rows
        return replace(row, model=redacted(run.name), run_id=run.id, step=step, tokens=tokens)


def _show_share(show: Callable[[str, float], None], text: str, done: int, count: int, share: float) -> None:
    show(text, (done + share) / count)


def _tokenizer_of(run: SavedRun) -> Any:
    try:
        tokenizer = find_tokenizer(run.arguments, run.checkpoints[-1] / ASSETS)
        fault = f"{run.name} was trained with NullTokenizer, which cannot tokenize the text of a task."
    except DirgeoError as error:
        tokenizer, fault = None, f"{run.name}: {str(error).splitlines()[0]}"
    if tokenizer is None:
        raise DirgeoError(f"{fault} Run `dirgeo export --tokenizer` on a checkpoint, and score the export.")
    return tokenizer
