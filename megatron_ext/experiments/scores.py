"""Export runs and score them: their last checkpoints for a comparison, or all of them for a curve."""

import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stderr
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from ..analysis.evaluation import Evaluation, Settings
from ..analysis.evaluation.run import evaluate_models
from ..analysis.text import Corpus, Reader
from ..checkpoints.locate import (
    iteration_folder,
    iteration_of,
    saved_iterations,
    step_of,
    tokens_of,
    tracked_folder,
)
from ..convert import Verifier, export_checkpoint
from ..data.documents import Documents
from ..errors import DirgeoError
from ..hf import load_model, load_tokenizer, read_config
from ..hf.folder import has_tokenizer
from ..quiet import quiet_transformers
from .folder import CHECKPOINTS, EXPORT, ZERO_SHOT
from .probes import MOST_TOKENS, digest_of, probe_model
from .runs import Run

type Report = Callable[[str], None]


def score_runs(
    runs: Sequence[Run], tasks: Sequence[str], text: Path | None, settings: Settings, report: Report
) -> None:
    """Give each run its export, its scores and its probe, unless it has them. Progress goes to its log."""
    with ExitStack() as stack:
        verifier = cache(lambda: stack.enter_context(Verifier()))
        stack.enter_context(quiet_transformers())
        for run in runs:
            folder, model = run.folder, run.folder / EXPORT
            lacks_scores = tasks and not _has_scores(folder, tasks)
            is_probed = (
                text and run.probe and model.exists() and run.probe.text == digest_of(_windows(run, text))
            )
            if not (lacks_scores or (text and not is_probed)):
                continue
            with (folder / "score.log").open("w") as log, redirect_stderr(log):
                export = export_checkpoint(folder / CHECKPOINTS, model, verify=verifier(), overwrite=True)
                if lacks_scores:
                    evaluate_models([model], tasks, settings=settings).save(
                        folder / ZERO_SHOT, overwrite=True
                    )
                if text and not is_probed:
                    loaded = load_model(model, settings.dtype, settings.device)
                    probe_model(loaded, _windows(run, text)).save(folder)
            assert export.agreement
            report(f"{folder.name}: scored; logits within {export.agreement.difference:.0e} of Megatron's")


def _windows(run: Run, text: Path) -> torch.Tensor:
    model, context = run.folder / EXPORT, int(run.settings["seq_length"])
    reader = Reader(load_tokenizer(model), read_config(model)[0], context)
    return reader.packed(Corpus.of(Documents([text])), max(MOST_TOKENS // context, 1))


def _has_scores(folder: Path, tasks: Sequence[str]) -> bool:
    return (folder / ZERO_SHOT).exists() and Evaluation.load(folder / ZERO_SHOT).settings["tasks"] == list(
        tasks
    )


def checkpoints_of(name: str | Path) -> list[Path]:
    """List the finished checkpoints of a run's folder or its --save folder. Anything else has none."""
    root = Path(name, CHECKPOINTS) if Path(name, CHECKPOINTS).is_dir() else Path(name)
    if Path(name, "config.json").exists() or (latest := tracked_folder(root)) is None:
        return []
    return [iteration_folder(root, step) for step in saved_iterations(root) if step <= iteration_of(latest)]


def score_checkpoints(
    runs: Sequence[str], tasks: Sequence[str], settings: Settings, report: Report
) -> Evaluation:
    """Score every checkpoint of each run. Only one export is on the disk at a time."""
    checkpoints = {run: checkpoints_of(run) for run in runs}
    for run in (run for run in runs if not checkpoints[run]):
        raise DirgeoError(f"{run} is not a run with checkpoints, as the others are. Score it on its own.")
    rows = []
    with Verifier() as verifier:
        for run, folders in checkpoints.items():
            for folder in folders:
                report(f"Scoring {run} at step {step_of(folder)}")
                # Beside the run, since a machine's temporary folder seldom has room for a model.
                scratch = folder.parent if os.access(folder.parent, os.W_OK) else None
                with tempfile.TemporaryDirectory(prefix=".export-", dir=scratch) as out:
                    # All of a run's checkpoints are converted alike, so the first one stands for them.
                    export_checkpoint(folder, Path(out, EXPORT), verify=folder == folders[0] and verifier)
                    if not has_tokenizer(Path(out, EXPORT)):
                        raise DirgeoError(
                            f"{run} was trained with a null tokenizer, so it cannot read a task's text. "
                            "Run `dirgeo export --tokenizer` on a checkpoint, and score that."
                        )
                    evaluation = evaluate_models([Path(out, EXPORT)], tasks, settings=settings)
                step, tokens = step_of(folder), tokens_of(folder)
                rows.append(replace(evaluation.rows[0], model=run, step=step, tokens=tokens))
    return replace(evaluation, rows=rows)
