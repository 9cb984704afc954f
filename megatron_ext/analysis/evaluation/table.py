"""Format an evaluation as the rows of one table."""

from .results import Estimate, Evaluation, margin_of

COLUMNS = ("task", "metric", "model", "edit", "score", "difference")


def table_rows(evaluation: Evaluation) -> list[tuple[str, ...]]:
    """A line for each task and model. Fractions are in percent, and ± is the confidence interval."""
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
            lines.append((*heading, model, " + ".join(row.edit.sites), value, difference))
    return lines


def _cell(estimate: Estimate, percent: bool, sign: str) -> str:
    scale, digits = (100, 2) if percent else (1, 3)
    value = f"{scale * estimate.value:{sign}z.{digits}f}"
    return value if estimate.stderr is None else f"{value} ± {scale * margin_of(estimate.stderr):.{digits}f}"
