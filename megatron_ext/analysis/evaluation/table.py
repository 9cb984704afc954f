"""Format an evaluation as the rows of one table."""

from ...geometry.edit import Edit
from .results import Estimate, Evaluation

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


def _edit_label(edit: Edit) -> str:
    """Name the sites, and the scale where it is not full removal, as in the middle of a ramp."""
    sites = " + ".join(edit.sites)
    return (
        sites
        if edit.is_none or not edit.parallel_scale
        else f"{sites}, parallel scale {edit.parallel_scale:.3g}"
    )


def _cell(estimate: Estimate, percent: bool, sign: str) -> str:
    scale, digits = (100, 2) if percent else (1, 3)
    value, *ends = (f"{scale * x:{sign}z.{digits}f}" for x in (estimate.value, *(estimate.interval or ())))
    return f"{value} ({ends[0]} to {ends[1]})" if ends else value
