"""Score several models, each under several edits, on the same examples."""

import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lm_eval.models.utils import resolve_max_length
from transformers import PreTrainedTokenizerBase

from ...errors import DirgeoError
from ...geometry.edit import NONE, Edit
from ...hf import apply_edit, load_model, load_tokenizer, read_config
from ...hf.as_trained import TextEncoder, trained_context, training_record
from ...hf.loading import check_editable, check_weights
from ...hf.runtimes import has_experts_without_silu
from ...precision import true_fp32
from ...redaction import redacted
from ...versions import version_of
from .digests import model_digest, suite_digest
from .harness import build_requests, no_progress_bars, score_model, seed_like_the_harness
from .preflight import check_requests_fit
from .results import Evaluation, Row
from .settings import VLLM, Settings
from .suite import load_suite
from .transformers_backend import TransformersBackend

type Report = Callable[[str], None]
type Progress = Callable[[float], None]


def _ignore(news: object) -> None:
    pass


@true_fp32()
def evaluate_models(
    models: Sequence[str | Path],
    tasks: Sequence[str | Path] = ("paper-six",),
    edits: Sequence[Edit] = (Edit(NONE),),
    settings: Settings | None = None,
    report: Report = _ignore,
    progress: Progress = _ignore,
) -> Evaluation:
    """Score each model under each edit. The edit `none` leaves a model as it was saved.

    Args:
        models: folders or Hub names, stock or edited.
        tasks: presets, harness tasks, and `.yaml` or `.jsonl` files.
        edits: what to apply to each model while it is scored.
        settings: the other options of `dirgeo eval`.
        report: is called with a message before each stage.
        progress: is called with the fraction of all scoring that is done.

    Raises:
        DirgeoError: if a model cannot be read, or cannot score a task. This is found before any scoring.
    """
    settings = settings or Settings()
    checked = _check_models(models, edits, settings)
    report("Loading the tasks")
    return Scorer(tasks, settings, checked[0].encoder.tokenizer)._evaluate(checked, edits, report, progress)


def tasks_digest(
    tasks: Sequence[str | Path], settings: Settings, tokenizer: PreTrainedTokenizerBase, context: int
) -> str:
    """Return `Scorer.digest`. Refuse tasks that a model with this tokenizer and context cannot score."""
    scorer = Scorer(tasks, settings, tokenizer)
    scorer.check(tokenizer, context, "The model")
    return scorer.digest


@dataclass(frozen=True)
class _Model:
    name: str | Path
    config: Any
    edit: Edit
    encoder: TextEncoder
    context: int


class Scorer:
    """Holds tasks with their prompts built, and scores any number of models on them."""

    def __init__(
        self, tasks: Sequence[str | Path], settings: Settings, tokenizer: PreTrainedTokenizerBase
    ) -> None:
        """Load the tasks. `tokenizer` measures the prompts of synthetic tasks, such as RULER."""
        self._names, self._settings = list(map(str, tasks)), settings
        with redirect_stdout(sys.stderr), no_progress_bars():  # the harness prints
            seed_like_the_harness()
            self._suite = load_suite(tasks, settings, tokenizer)
            self._requests = build_requests(self._suite, settings)
        self.digest = suite_digest(self._suite, settings)
        """A digest of everything that affects the scores: data, prompts, shots, metrics and precision."""

    def check(
        self, tokenizer: PreTrainedTokenizerBase, context: int, name: str | Path, rows: int | None = None
    ) -> None:
        """Refuse a model that cannot score the tasks. `rows` is the size of its embedding, if known."""
        length = self._settings.ruler_length
        # The prompts would be truncated, and could lose the needle.
        if str(length) in self._suite.metrics.values() and context < length:
            raise DirgeoError(
                f"RULER needs {length} tokens of context and {name} has {context}. Lower --ruler-length, or "
                "remove ruler from --tasks."
            )
        check_requests_fit(self._requests, name, tokenizer, context, rows)

    @true_fp32()
    def evaluate(self, models: Sequence[str | Path], progress: Progress = _ignore) -> Evaluation:
        """Score each model as it was saved."""
        edits = [Edit(NONE)]
        return self._evaluate(_check_models(models, edits, self._settings), edits, _ignore, progress)

    def evaluation_of(self, rows: list[Row]) -> Evaluation:
        """Put together rows that were scored on these tasks."""
        settings = {"tasks": self._names, **asdict(self._settings), "lm_eval": version_of("lm_eval")}
        return Evaluation(rows, self._suite.averages(rows[0].scores), redacted(settings))

    def _evaluate(
        self, models: Sequence[_Model], edits: Sequence[Edit], report: Report, progress: Progress
    ) -> Evaluation:
        for model in models:
            embedding_rows = model.config.get_text_config().vocab_size
            self.check(model.encoder.tokenizer, model.context, model.name, embedding_rows)
        rows: list[Row] = []
        count, done = len(models) * len(edits), 0.0
        total = count * sum(request.repeats or 1 for request in self._requests)

        def advance(requests: float) -> None:
            nonlocal done
            done += requests
            progress(min(done / total, 1))

        for model in models:
            digest = model_digest(model.name)
            with self._quiet_harness(), closing(_backends(model, edits, self._settings)) as backends:
                for edit in edits:
                    shown = model.edit if edit.is_none else edit
                    report(f"Scoring {len(rows) + 1} of {count}: {model.name}, edit {shown}")
                    backend, dtype = next(backends)
                    backend.advance = advance
                    row = Row(
                        model=redacted(str(model.name)),
                        edit=shown,
                        dtype=dtype,
                        scores=score_model(backend, self._suite, self._settings),
                        exported_step=training_record(model.config).get("step"),
                        context=backend.max_length,
                        model_digest=digest,
                        tasks_digest=self.digest,
                    )
                    rows.append(row)
                    del backend  # before the next model is loaded
        return self.evaluation_of(rows)

    @contextmanager
    def _quiet_harness(self) -> Iterator[None]:
        with ExitStack() as stack:
            # The harness prints, and draws a bar for each of its stages. Only vLLM's bars are worth showing.
            stack.enter_context(redirect_stdout(sys.stderr))
            if self._settings.backend != VLLM:
                stack.enter_context(no_progress_bars())
            yield


def _backends(model: _Model, edits: Sequence[Edit], settings: Settings) -> Generator[tuple[Any, str]]:
    """Yield the harness's form of the model under each edit, and its dtype."""
    if settings.backend == VLLM:
        from .vllm_backend import served

        for edit in edits:
            with served(model.name, edit, model.encoder, model.context, settings) as backend:
                yield backend, backend.dtype_name
        return
    loaded = load_model(model.name, settings.dtype, settings.device)
    for edit in edits:
        with apply_edit(loaded, edit):
            dtype = str(loaded.dtype).removeprefix("torch.")
            yield TransformersBackend(loaded, model.encoder, model.context, settings.batch_size), dtype


def _check_models(names: Sequence[str | Path], edits: Sequence[Edit], settings: Settings) -> list[_Model]:
    """Check all models before any is scored, so that a fault in the last one does not waste hours."""
    if not names or not edits:
        raise DirgeoError(
            "There is nothing to score. Pass at least one model and one site. The site `none` scores a "
            "model as it was saved."
        )
    models = [_check_model(name, edits) for name in names]
    if settings.backend == VLLM:
        _check_vllm(models, edits)
    return models


def _check_vllm(models: Sequence[_Model], edits: Sequence[Edit]) -> None:
    for model in models:
        if has_experts_without_silu(model.config):
            raise DirgeoError(
                f"vLLM would run the experts of {model.name} with SiLU, but this model uses a different "
                "activation function. Drop --backend vllm."
            )
    for edit in (*edits, *(model.edit for model in models)):
        if edit.is_for_analysis_only:
            raise DirgeoError(f"vLLM cannot run the edit {edit}, which is for analysis. Drop --backend vllm.")
    if not find_spec("vllm"):
        raise DirgeoError(
            "--backend vllm needs vLLM in dirgeo's environment. vLLM pins torch, so install both in a "
            "separate environment, as docs/how-to/serving.md describes."
        )


def _check_model(name: str | Path, edits: Sequence[Edit]) -> _Model:
    for edit in edits:
        if not edit.is_none:
            check_editable(name, edit)
    config, own_edit = read_config(name)
    tokenizer, rows = load_tokenizer(name), config.get_text_config().vocab_size
    encoder = TextEncoder(tokenizer)
    if encoder.end is None:
        raise DirgeoError(
            f"The tokenizer of {name} has no end token. Set eos_token in tokenizer_config.json."
        )
    # Other added tokens are refused only where a task uses them.
    if max(tokenizer.vocab_size - 1, encoder.end, *encoder.start) >= rows:
        raise DirgeoError(
            f"The tokenizer of {name} has {len(tokenizer)} tokens and the model has {rows}. Save the "
            "tokenizer that the model was trained with into the model's folder."
        )
    check_weights(name)
    context = trained_context(config) or resolve_max_length(config, tokenizer)
    return _Model(name, config, own_edit, encoder, context)
