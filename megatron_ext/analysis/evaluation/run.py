"""Score several models, each under several edits, on the same examples."""

import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, redirect_stdout
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from lm_eval.api.model import LM
from transformers import PreTrainedTokenizerBase

from ...errors import DirgeoError
from ...geometry.edit import NONE, Edit
from ...hf import apply_edit, load_model, load_tokenizer, read_config
from ...hf.loading import check_editable, check_weights
from ...precision import true_fp32
from ...versions import version_of
from .harness import TransformersBackend, score_model, seed_like_the_harness
from .preflight import build_requests, check_requests_fit, without_end_token
from .results import Evaluation, Row
from .settings import VLLM, Settings
from .suite import load_suite


@true_fp32()
def evaluate_models(
    models: Sequence[str | Path],
    tasks: Sequence[str | Path] = ("paper-six",),
    edits: Sequence[Edit] = (Edit(NONE),),
    settings: Settings | None = None,
    report: Callable[[str], None] = lambda message: None,
) -> Evaluation:
    """Score each model under each edit. The edit `none` leaves a model as it was saved.

    Args:
        models: folders or Hub names, stock or edited.
        tasks: presets, harness tasks, and `.yaml` or `.jsonl` files.
        report: is told what begins next. The harness draws its own progress bars on standard error.
    """
    settings = settings or Settings()
    if not models or not edits:
        raise DirgeoError("There is nothing to score. Name a model, and `none` if it needs no edit.")
    tokenizers = [_check_model(name, edits) for name in models]
    if settings.backend == VLLM:
        _check_vllm(models, edits)
    rows: list[Row] = []
    with redirect_stdout(sys.stderr):  # the harness prints
        report("Loading the tasks")
        seed_like_the_harness()
        suite = load_suite(tasks, settings, tokenizers[0])
        if str(settings.ruler_length) in suite.metrics.values():
            _check_context(models, settings.ruler_length)
        requests = build_requests(suite, settings)
        for name, tokenizer in zip(models, tokenizers, strict=True):
            check_requests_fit(requests, name, tokenizer)
        for name, tokenizer in zip(models, tokenizers, strict=True):
            with closing(_backends(name, tokenizer, edits, settings)) as backends:
                for edit in edits:
                    shown = read_config(name)[1] if edit.is_none else edit
                    report(f"Scoring {len(rows) + 1} of {len(models) * len(edits)}: {name}, edit {shown}")
                    backend, dtype = next(backends)
                    rows.append(Row(str(name), shown, dtype, score_model(backend, suite, settings)))
                    del backend  # before the next model is loaded
    stored = {"tasks": list(map(str, tasks)), **asdict(settings), "lm_eval": version_of("lm_eval")}
    return Evaluation(rows, suite.averages(rows[0].scores), stored)


def _backends(
    name: str | Path, tokenizer: PreTrainedTokenizerBase, edits: Sequence[Edit], settings: Settings
) -> Generator[tuple[LM, str], None, None]:
    """Yield the harness's form of the model under each edit, and its dtype."""
    if settings.backend == VLLM:
        from .vllm_backend import served

        for edit in edits:
            with served(name, edit, settings) as backend:
                backend.tokenizer = without_end_token(backend.tokenizer, name)
                yield backend, backend.dtype_name
        return
    model = load_model(name, settings.dtype, settings.device)
    for edit in edits:
        with apply_edit(model, edit):
            yield (
                TransformersBackend(model, tokenizer, settings.batch_size),
                str(model.dtype).removeprefix("torch."),
            )


def _check_vllm(models: Sequence[str | Path], edits: Sequence[Edit]) -> None:
    for edit in (*edits, *(read_config(name)[1] for name in models)):
        if edit.is_for_analysis_only:
            raise DirgeoError(f"vLLM cannot run the edit {edit}, which is for analysis. Drop --backend vllm.")
    if not find_spec("vllm"):
        raise DirgeoError(
            "--backend vllm needs vLLM in dirgeo's environment. It pins torch, so make one for the two: "
            "docs/how-to/serving.md says how."
        )


def _check_model(name: str | Path, edits: Sequence[Edit]) -> PreTrainedTokenizerBase:
    """Find what is wrong with the last model before hours go into the first."""
    for edit in edits:
        if not edit.is_none:
            check_editable(name, edit)
    tokenizer, rows = load_tokenizer(name), read_config(name)[0].get_text_config().vocab_size
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    # Other added tokens are refused only where a task uses them.
    if max(tokenizer.vocab_size - 1, start or 0, *tokenizer.encode("")) >= rows:
        raise DirgeoError(
            f"The tokenizer of {name} has {len(tokenizer)} tokens and the model has {rows}. "
            "Save the tokenizer that it was trained with into it."
        )
    if start is None:
        raise DirgeoError(
            f"The tokenizer of {name} has no end token. Set eos_token in tokenizer_config.json."
        )
    check_weights(name)
    return without_end_token(tokenizer, name)


def _check_context(models: Sequence[str | Path], length: int) -> None:
    """The harness would cut the prompts short, needle and all."""
    for name in models:
        context = getattr(read_config(name)[0].get_text_config(), "max_position_embeddings", length)
        if context < length:
            raise DirgeoError(f"RULER needs {length} tokens of context and {name} has {context}. Drop it.")
