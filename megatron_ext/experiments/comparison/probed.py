"""Compare the arms' probes: the loss by position in the context, and what rounding the weights adds to it."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from ...analysis.report.page import Block, Picture, Table
from ...analysis.report.plots import GREY, panels, paper_style
from ..probes import BITS, GROUP, ProbeResult
from ..runs import Run
from .figures import arm_legend, arm_styles
from .paired import Paired
from .study import ArmResult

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


def probe_blocks(results: Sequence[ArmResult]) -> list[Block]:
    if not any(map(_positions, results)):
        return []
    rows = []
    for result in results:
        losses = [f"{x.mean:.4f}" if (x := _mean(result, measure)) else "" for measure in _WEIGHTS.values()]
        changes = [
            x.shown("+.4f") if (x := _change(result, measure)) else "" for measure in _WEIGHTS.values()
        ]
        rows.append([result.arm.label, *losses, *changes])
    caption = (
        "The loss on the text of --probe, and each arm's change from its baseline. The layers' weights are "
        f"rounded to the nearest value, with a scale for every {GROUP} and no calibration."
    )
    columns = ["arm", *(f"loss, {x}" for x in _WEIGHTS), *(f"change, {x}" for x in _WEIGHTS)]
    return [Table(columns, rows, caption), _picture(results)]


def _picture(results: Sequence[ArmResult]) -> Picture:
    with paper_style():
        figure, (losses, changes) = panels(2, height=2.6, sharex=True)
        changes.axhline(0, color=GREY, linewidth=0.8)
        for result, style in zip(results, arm_styles(results), strict=True):
            for axes, summary in ((losses, _mean), (changes, _change)):
                found = {end: x for end in _positions(result) if (x := summary(result, partial(_at, end)))}
                axes.plot(list(found), [x.mean for x in found.values()], **style)
            low, high = ([x.mean + side * (x.margin or 0) for x in found.values()] for side in (-1, 1))
            changes.fill_between(list(found), low, high, color=style["color"], alpha=0.12, linewidth=0)
        ends = sorted({end for result in results for end in _positions(result)})
        for axes, label in ((losses, "Loss"), (changes, "Loss minus the baseline's")):
            axes.set(xscale="log", xlabel="Position in the context", ylabel=label)
            axes.set_xticks(ends[:: len(ends) // 9 + 1], map(str, ends[:: len(ends) // 9 + 1]))
            axes.minorticks_off()
        arm_legend(figure, losses)
    return Picture(
        figure,
        "Each point is the mean over the positions since the one before. Bands are intervals over seeds.",
    )
