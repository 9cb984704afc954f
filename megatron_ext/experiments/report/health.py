"""Report what a decision needs besides the loss: how stable each arm's training was, and what it cost."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from ...analysis.report.page import Table
from ...run_record import GRADIENT_NORM, STEP_TIME, TRAINING_LOSS
from ..comparison.study import ArmResult
from ..runs import Run
from .tables import filled_table

WINDOW, SPIKE = 50, 7
"""A spike is a loss this many deviations above the median of the last `WINDOW` steps."""
_MAD_TO_DEVIATION = 1.4826


def count_spikes(run: Run) -> int | None:
    """Count the loss spikes. Consecutive high steps count once. Return None if too few steps were logged."""
    settled = run.settled
    losses = np.array([x for step, x in run.curves.get(TRAINING_LOSS, {}).items() if step > settled])
    if len(losses) <= WINDOW:
        return None
    before = np.lib.stride_tricks.sliding_window_view(losses[:-1], WINDOW)
    usual = np.median(before, axis=1)
    deviation = _MAD_TO_DEVIATION * np.median(np.abs(before - usual[:, None]), axis=1)
    is_high = ~(losses[WINDOW:] <= usual + SPIKE * deviation)  # a NaN is high
    return int(np.sum(is_high & ~np.r_[False, is_high[:-1]]))


def health_of(result: ArmResult) -> dict[str, Any]:
    """Measure the compared runs. The rate and the hours cover all the arm's runs."""
    runs, choice = list(result.runs.values()), result.contrast.choices[result.arm]
    # The first steps have large gradients in every run.
    curves = [list(run.curves.get(GRADIENT_NORM, {}).values()) for run in runs]
    norms = [norm for curve in curves for norm in curve[len(curve) // 10 :]]
    spikes = [count for run in runs if (count := count_spikes(run)) is not None]
    stable = [rate for rate, losses in choice.losses.items() if losses and rate not in choice.unstable]
    hours = [_device_hours(run) for run in result.arm.runs if STEP_TIME in run.curves]
    return {
        "median_gradient_norm": float(np.median(norms)) if norms else None,
        "largest_gradient_norm": float(np.max(norms)) if norms else None,
        "loss_spikes": fmean(spikes) if spikes else None,
        "highest_stable_rate": max(stable, default=None) or None,
        "diverged_runs": sum(run.has_diverged for run in result.arm.runs),
        "peak_memory": max((run.peak_memory for run in runs if run.peak_memory), default=None),
        "device_hours": sum(hours) if hours else None,
    }


def _device_hours(run: Run) -> float:
    steps = run.step - run.origin.step
    return fmean(run.curves[STEP_TIME].values()) * steps * run.settings.get("world_size", 1) / 3600


def health_table(results: Sequence[ArmResult]) -> Table:
    columns = {
        "median gradient norm": ("median_gradient_norm", ".3g", 1),
        "largest gradient norm": ("largest_gradient_norm", ".3g", 1),
        "loss spikes a run": ("loss_spikes", ".1f", 1),
        "diverged runs": ("diverged_runs", ".0f", 1),
        "highest rate that trained": ("highest_stable_rate", "g", 1),
        "peak memory, GiB": ("peak_memory", ".2f", 2**30),
        "device-hours": ("device_hours", ".3g", 1),
    }
    rows = []
    for result in results:
        health = health_of(result)
        cells = {
            title: "" if health[key] is None else f"{health[key] / unit:{style}}"
            for title, (key, style, unit) in columns.items()
        }
        rows.append({"arm": result.arm.label, **cells})
    spike = f" A spike is a training loss {SPIKE} deviations above the median of the last {WINDOW} steps."
    has_spikes = any(row["loss spikes a run"] for row in rows)
    caption = (
        f"Gradient norms leave out the first tenth of a run.{spike if has_spikes else ''} Peak memory is "
        "that of one rank. Device-hours count the training steps of all the arm's runs, on all ranks."
    )
    return filled_table(rows, caption)
