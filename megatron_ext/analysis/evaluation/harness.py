"""Run one model through lm-evaluation-harness."""

import hashlib
import logging
import math
import os
import random
import statistics
from numbers import Real
from typing import Any

import numpy as np
import torch
from lm_eval.api.model import LM
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...errors import DirgeoError
from .results import Score
from .settings import Settings
from .suite import Suite

SEED = 1234
"""The harness's own default, so that few-shot examples are the ones that `lm_eval` picks."""


def seed_like_the_harness() -> None:
    random.seed(0)
    np.random.seed(SEED)
    torch.manual_seed(SEED)


def score_model(model: LM, suite: Suite, settings: Settings) -> dict[str, Score]:
    seed_like_the_harness()
    for task in suite.tasks.values():
        task.set_fewshot_seed(SEED)
    # The harness would fork a pool for its one chunk of resamples, and wait forever for a worker that
    # inherited our handler of SIGTERM and missed that signal.
    os.environ.setdefault("DISABLE_MULTIPROC", "1")
    try:
        # Not `simple_evaluate`, which asks the Hub about the model and loads the tasks anew for each one.
        results = evaluate(
            model,
            {"tasks": suite.tasks, "groups": {}},
            limit=settings.limit,
            bootstrap_iters=1000,
            confirm_run_unsafe_code=settings.confirm_run_unsafe_code,
        )
    except torch.OutOfMemoryError:
        raise DirgeoError(f"Out of memory at --batch-size {settings.batch_size}. Lower it.") from None
    return {name: _score(results, name, metric) for name, metric in suite.metrics.items()}


class CheckedAnswers:
    """Mixed into a backend of the harness, it refuses what that would score wrongly."""

    shown_as: str
    max_length: int

    def _loglikelihood_tokens(self, requests: list[Any], **options: Any) -> list[tuple[float, bool]]:
        for texts, _, answer in requests:
            if not 0 < len(answer) <= self.longest_answer():
                raise DirgeoError(
                    f"The answer {texts[1][:40]!r} has {len(answer)} tokens of its own, and "
                    f"{self.shown_as} scores 1 to {self.longest_answer()}. Change or drop that example."
                )
        scores = super()._loglikelihood_tokens(requests, **options)  # type: ignore[misc]
        # The harness would pick the first choice, and report what looks like chance.
        if any(math.isnan(score) for score, _ in scores):
            raise DirgeoError(f"{self.shown_as} gives NaN. Try --dtype float32, then check its weights.")
        return scores

    def longest_answer(self) -> int:
        return self.max_length


class TransformersBackend(CheckedAnswers, HFLM):
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, batch_size: int) -> None:
        self.shown_as = model.name_or_path
        # It warns twice that it was handed a loaded model.
        log = logging.getLogger(HFLM.__module__)
        level = log.level
        log.setLevel(logging.ERROR)
        try:
            super().__init__(
                model, "causal", tokenizer=tokenizer, batch_size=batch_size, softmax_dtype="float32"
            )
        finally:
            log.setLevel(level)


def _score(results: dict[str, Any], task: str, metric: str) -> Score:
    # Keys are "metric,filter". A task's first filter is its main one.
    numbers = {
        key: float(x) for key, x in results["results"][task].items() if "," in key and isinstance(x, Real)
    }
    key = next(key for key in numbers if key.startswith(f"{metric},"))
    chosen_filter = key.removeprefix(f"{metric},")
    samples = [sample for sample in results["samples"][task] if sample["filter"] == chosen_filter]
    examples = [
        float(sample[metric]) for sample in samples if isinstance(sample.get(metric), Real | np.bool_)
    ]
    is_mean = len(examples) == len(samples) and math.isclose(statistics.fmean(examples), numbers[key])
    stderr = numbers.get(f"{metric}_stderr,{chosen_filter}")
    if stderr is None and is_mean and len(examples) > 1:  # it gives none for a task's own mean, as in RULER
        stderr = statistics.stdev(examples) / math.sqrt(len(examples))
    digest = hashlib.sha256("".join(s["prompt_hash"] + s["target_hash"] for s in samples).encode())
    return Score(
        metric=metric,
        value=numbers[key],
        stderr=stderr,
        shots=results["n-shot"].get(task) or 0,
        count=len(samples),
        prompts=digest.hexdigest()[:16],
        all_metrics={key.removesuffix(",none"): x for key, x in numbers.items() if math.isfinite(x)},
        examples=examples if is_mean else None,
    )
