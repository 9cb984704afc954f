"""Run one model through lm-evaluation-harness."""

import hashlib
import math
import os
import random
import statistics
from contextlib import AbstractContextManager
from numbers import Real
from typing import Any

import numpy as np
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.evaluator import evaluate
from tqdm import tqdm

from ...compat.patching import patched
from ...errors import DirgeoError, summarize
from .results import Score
from .settings import Settings
from .shots import keep_answers_out_of_shots
from .suite import Suite

SEED = 1234
"""The harness's own default, so that few-shot examples are the ones that `lm_eval` picks."""


def seed_like_the_harness() -> None:
    random.seed(0)
    np.random.seed(SEED)
    torch.manual_seed(SEED)


def no_progress_bars() -> AbstractContextManager[None]:
    """Hide tqdm's bars. The harness draws nine for each model, and has no switch for most of them."""
    create = tqdm.__init__
    return patched(tqdm, __init__=lambda *args, **options: create(*args, **options | {"disable": True}))


def build_requests(suite: Suite, settings: Settings) -> list[Instance]:
    """Build every prompt, once for all models."""
    for name, task in suite.tasks.items():
        if getattr(task, "MULTIMODAL", False):
            raise DirgeoError(f"{name} needs images or sound. Take it out of --tasks.")
        task.set_fewshot_seed(SEED)
        keep_answers_out_of_shots(task)
        try:
            task.build_all_requests(limit=settings.limit)
        except Exception as error:  # a task is arbitrary code and data
            remedy = "Lower --num-fewshot" if task.config.num_fewshot else "Check its definition"
            raise DirgeoError(
                f"Cannot build the prompts of {name}: {summarize(error)}\n"
                f"{remedy}, or take it out of --tasks."
            ) from error
        task.build_all_requests = lambda **options: None  # the harness would build them again for each model
    return [request for task in suite.tasks.values() for request in task.instances]


def score_model(model: LM, suite: Suite, settings: Settings) -> dict[str, Score]:
    """Score the requests that `build_requests` made."""
    seed_like_the_harness()
    for task in suite.tasks.values():
        for request in task.instances:
            request.resps, request.filtered_resps = [], {}
    # The harness would fork a pool for its single chunk of resamples. A worker inherits our SIGTERM handler
    # and can miss that signal. The harness would then wait for it forever.
    os.environ.setdefault("DISABLE_MULTIPROC", "1")
    try:
        # Not `simple_evaluate`, which asks the Hub about the model and reloads the tasks for each model.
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
    if stderr is None and is_mean and len(examples) > 1:  # none is reported for a custom mean, as in RULER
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
