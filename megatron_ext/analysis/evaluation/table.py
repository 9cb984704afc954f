"""Format an evaluation as the rows of one table."""

from ...geometry.edit import Edit
from .results import MEAN, Estimate, Evaluation, Row

COLUMNS = ("task", "metric", "model", "edit", "score", "difference")


def table_rows(evaluation: Evaluation) -> list[tuple[str, ...]]:
    """A line for each task and model. Fractions are in percent, with the confidence interval in brackets."""
    first = evaluation.rows[0]
    lines: list[tuple[str, ...]] = []
    for name in evaluation.names:
        if len(evaluation.averages.get(name, ())) == 1:
            continue  # it would repeat its one task
        score = first.scores.get(name)
        percent = score is None or score.is_fraction
        metric = "" if score is None else score.metric + (f", {score.shots}-shot" if score.shots else "")
        for row in evaluation.rows:
            value = _cell(evaluation.score(row, name), percent, "")
            baseline = evaluation.baseline_of(row)
            difference = _cell(evaluation.difference(row, name, baseline), percent, "+") if baseline else ""
            model = row.model if row.step is None else f"{row.model}, step {row.step} ({row.tokens:,} tokens)"
            heading = (name, metric) if row is first else ("", "")
            lines.append((*heading, model, _edit_label(row.edit), value, difference))
    return lines


def summary_line(evaluation: Evaluation, row: Row) -> str:
    """Format a row's mean, or each of its scores if they have no mean."""
    percent = (
        {MEAN: True} if MEAN in evaluation.averages else {x: s.is_fraction for x, s in row.scores.items()}
    )
    return ", ".join(f"{name} {_cell(evaluation.score(row, name), percent[name], '')}" for name in percent)


def _edit_label(edit: Edit) -> str:
    """List the edit's sites. Add its scales if they differ from full removal, as in the middle of a ramp."""
    parts = [" + ".join(edit.sites)]
    if not edit.is_none and edit.parallel_scale != 0:
        parts.append(f"parallel scale {edit.parallel_scale:.3g}")
    if not edit.is_none and edit.perp_scale != 1:
        parts.append(f"perp scale {edit.perp_scale:.3g}")
    return ", ".join(parts)


def _cell(estimate: Estimate, percent: bool, sign: str) -> str:
    scale, digits = (100, 2) if percent else (1, 3)
    value, *ends = (f"{scale * x:{sign}z.{digits}f}" for x in (estimate.value, *(estimate.interval or ())))
    return f"{value} ({ends[0]} to {ends[1]})" if ends else value
