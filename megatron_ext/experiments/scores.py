"""Export the runs of an A/B and score them. Before they train, check that this will be possible."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, redirect_stderr
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..analysis.evaluation import Settings
from ..checkpoints.locate import CHECKPOINTS
from ..errors import DirgeoError
from .folder import EXPORT, ZERO_SHOT
from .probes import MOST_TOKENS, digest_of, probe_model
from .rehearsal import Rehearsal
from .runs import Run
from .stored_scores import CHECKPOINT, TASK_FILES, file_digests, weights_digest

if TYPE_CHECKING:
    import torch

    from ..analysis.evaluation.run import Scorer

type Report = Callable[[str], None]


@dataclass
class Scoring:
    """What to measure on each run's export. transformers and the harness are imported only if needed."""

    tasks: Sequence[str] = ()
    probe: Path | None = None
    settings: Settings = field(default_factory=Settings)
    _scorer: "Scorer | None" = None

    @property
    def is_wanted(self) -> bool:
        return bool(self.tasks or self.probe)

    def scorer(self, tokenizer: Any) -> "Scorer":
        """Load the tasks, once for all runs."""
        from ..analysis.evaluation.run import Scorer

        self._scorer = self._scorer or Scorer(self.tasks, self.settings, tokenizer)
        return self._scorer


def check_scoring(runs: Iterable[Rehearsal], scoring: Scoring) -> list[str]:
    """Return what would keep runs from being scored."""
    kinds = {(str(run.tokenizer), run.context): run for run in runs if scoring.is_wanted}
    problems = []
    for run, check in product(kinds.values(), (_check_tasks, _check_probe)):
        try:
            if (tokenizer := _tokenizer_of(run.tokenizer)) and run.context:
                check(scoring, tokenizer, run.context)
        except DirgeoError as error:
            problems.append(str(error))
    return list(dict.fromkeys(problems))


def _tokenizer_of(settings: Mapping[str, str | None]) -> Any:
    """Return the tokenizer that the export will have, or None if the settings do not specify one."""
    from ..matching.tokenizer import NULL, find_tokenizer

    if settings["tokenizer_type"] == NULL:
        raise DirgeoError(
            "--tasks and --probe need to tokenize text, and NullTokenizer cannot do that. Train with a "
            "real tokenizer."
        )
    try:
        return settings["tokenizer_type"] and find_tokenizer(settings, None)
    except DirgeoError as error:
        cause = str(error).partition("\n")[0]
        raise DirgeoError(
            f"To run --tasks or --probe, dirgeo must export each model and its tokenizer. {cause}"
        ) from error


def _check_tasks(scoring: Scoring, tokenizer: Any, context: int) -> None:
    if scoring.tasks:
        scoring.scorer(tokenizer).check(tokenizer, context, "The model")


def _check_probe(scoring: Scoring, tokenizer: Any, context: int) -> None:
    if scoring.probe:
        _windows(scoring.probe, tokenizer, context)


def _windows(text: Path, tokenizer: Any, context: int) -> "torch.Tensor":
    from transformers import PreTrainedConfig

    from ..analysis.text import Corpus, Reader
    from ..data.documents import Documents
    from ..tokenizer import vocabulary_size

    reader = Reader(tokenizer, PreTrainedConfig(vocab_size=vocabulary_size(tokenizer)), context)
    try:
        return reader.packed(Corpus.of(Documents([text])), max(MOST_TOKENS // context, 1))
    except DirgeoError as error:  # it may advise --context, which `dirgeo ab` does not have
        raise DirgeoError(f"--probe: {str(error).replace(', or lower --context', '')}") from error


def score_runs(runs: Sequence[Run], scoring: Scoring, report: Report) -> None:
    """Give each run its export, its scores and its probe, unless it has them. Progress goes to its log.

    Stored results are kept only if both the checkpoint and the task or text are still the same.
    """
    from ..convert import Verifier, export_checkpoint
    from ..hf import load_model, load_tokenizer
    from ..quiet import quiet_transformers

    with ExitStack() as stack:
        verifier = cache(lambda: stack.enter_context(Verifier()))
        stack.enter_context(quiet_transformers())
        for run in runs:
            folder, model, weights = run.folder, run.folder / EXPORT, weights_digest(run.folder)
            needs_scores, needs_probe = _what_is_missing(run, scoring, weights)
            if not (needs_scores or needs_probe):
                continue
            with (folder / "score.log").open("w") as log, redirect_stderr(log):
                if weights:  # otherwise the checkpoints have been deleted, and only the export is left
                    export_checkpoint(folder / CHECKPOINTS, model, verify=verifier(), overwrite=True)
                tokenizer = load_tokenizer(model)
                if needs_scores:
                    scores = scoring.scorer(tokenizer).evaluate([model])
                    scores.settings.update({CHECKPOINT: weights, TASK_FILES: file_digests(scoring.tasks)})
                    scores.save(folder / ZERO_SHOT, overwrite=True)
                if needs_probe and scoring.probe:
                    windows = _windows(scoring.probe, tokenizer, run.settings["seq_length"])
                    loaded = load_model(model, scoring.settings.dtype, scoring.settings.device)
                    replace(probe_model(loaded, windows), checkpoint=weights).save(folder)
            report(f"{folder.name}: scored")


def _what_is_missing(run: Run, scoring: Scoring, weights: str | None) -> tuple[bool, bool]:
    """Return whether a run needs scores, and whether it needs a probe."""
    from ..hf import load_tokenizer

    if not (run.folder / EXPORT).exists():
        return bool(weights and scoring.tasks), bool(weights and scoring.probe)
    tokenizer, scores, probe = load_tokenizer(run.folder / EXPORT), run.zero_shot, run.probe
    has_scores = not scoring.tasks or (
        scores
        and scores.rows[0].tasks_digest == scoring.scorer(tokenizer).digest
        and (not weights or scores.settings.get(CHECKPOINT) == weights)
    )
    has_probe = not scoring.probe or (
        probe
        and probe.text == digest_of(_windows(scoring.probe, tokenizer, run.settings["seq_length"]))
        and (not weights or probe.checkpoint == weights)
    )
    return not has_scores, not has_probe
