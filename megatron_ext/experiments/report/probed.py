"""Compare the arms' probes: the loss by position in the context, and what rounding the weights adds to it."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from ...analysis.report.page import Block, Picture
from ...analysis.report.plots import panels
from ..comparison.paired import Paired
from ..comparison.study import ArmResult
from ..probes import BITS, GROUP, ProbeResult
from ..runs import Run
from .figures import Styles, arm_legend, draw_differences
from .numbers import with_margin
from .tables import filled_table

type Measure = Callable[[ProbeResult], float | None]


def _mean(result: ArmResult, measure: Measure) -> Paired | None:
    values = {seed: measure(run.probe) if run.probe else None for seed, run in result.runs.items()}
    return Paired.if_complete(values)


def _change(result: ArmResult, measure: Measure) -> Paired | None:
    def difference(run: Run, base: Run) -> float | None:
        if not (run.probe and base.probe and run.probe.text == base.probe.text):
            return None
        own, baseline = measure(run.probe), measure(base.probe)
        return None if own is None or baseline is None else own - baseline

    return result.against.over_pairs(difference) if result.against else None


def _rounded(bits: int, probe: ProbeResult) -> float:
    return probe.by_bits[str(bits)]


def _at(end: int, probe: ProbeResult) -> float | None:
    return probe.by_position.get(str(end))


_WEIGHTS: dict[str, Measure] = {"exact": lambda probe: probe.loss} | {
    f"{x}-bit": partial(_rounded, x) for x in BITS
}


def _positions(result: ArmResult) -> list[int]:
    return sorted({int(end) for run in result.runs.values() if run.probe for end in run.probe.by_position})


def probe_data(result: ArmResult) -> dict[str, Any] | None:
    def stored(measure: Measure) -> dict[str, Any]:
        loss, change = _mean(result, measure), _change(result, measure)
        return {"loss": loss and asdict(loss), "difference": change and asdict(change)}

    if not _positions(result):
        return None
    return {
        "by_weights": {name: stored(measure) for name, measure in _WEIGHTS.items()},
        "by_position": {end: stored(partial(_at, end)) for end in _positions(result)},
    }


def probe_blocks(results: Sequence[ArmResult], styles: Styles) -> list[Block]:
    """Return the table and the figure of the probes. Call it inside `paper_style`."""
    if not (results := [result for result in results if _mean(result, _WEIGHTS["exact"])]):
        return []
    rows = []
    for result in results:
        row = {"arm": result.arm.label}
        for name, measure in _WEIGHTS.items():
            row[f"loss, {name}"] = f"{x.mean:.4f}" if (x := _mean(result, measure)) else ""
        for name, measure in _WEIGHTS.items():
            row[f"change, {name}"] = with_margin(x, "+.4f") if (x := _change(result, measure)) else ""
        rows.append(row)
    caption = (
        "The loss on the text of --probe, and each arm's change from its baseline. For the quantized "
        f"losses, the layers' weights are rounded to the nearest level, with one scale for every {GROUP} "
        "weights and no calibration."
    )
    return [filled_table(rows, caption), _picture(results, styles)]


def _picture(results: Sequence[ArmResult], styles: Styles) -> Picture:
    def by_position(result: ArmResult, summary: Callable[..., Paired | None]) -> dict[int, Paired]:
        return {end: x for end in _positions(result) if (x := summary(result, partial(_at, end)))}

    changes = {result.arm: found for result in results if (found := by_position(result, _change))}
    figure, grid = panels(2 if changes else 1, height=2.6, sharex=True)
    for result in results:
        losses = by_position(result, _mean)
        grid[0].plot(list(losses), [x.mean for x in losses.values()], **styles.of(result.arm))
    for arm, found in changes.items():
        draw_differences(grid[1], found, styles.of(arm))
    ends = sorted({end for result in results for end in _positions(result)})
    for axes, label in zip(grid, ("Loss", "Loss minus the baseline's"), strict=False):
        axes.set(xscale="log", xlabel="Position in the context", ylabel=label)
        axes.set_xticks(ends[:: len(ends) // 9 + 1], map(str, ends[:: len(ends) // 9 + 1]))
        axes.minorticks_off()
    arm_legend(figure, grid[0])
    caption = (
        "Each point averages the token positions between it and the previous point. The bands are "
        "confidence intervals over seeds."
    )
    return Picture(figure, caption)
