"""Plot the scores of runs' checkpoints against their tokens, with one line for each run."""

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from ..report.plots import drawable, legend_above, panels, paper_style, series_style
from .results import Evaluation

_MOST_COLUMNS = 3


def scores_figure(evaluation: Evaluation) -> Figure:
    """Draw a panel for each task and average. Bars are the confidence interval."""
    names = [name for name in evaluation.names if len(evaluation.averages.get(name, ())) != 1]
    columns = min(len(names), _MOST_COLUMNS)
    with paper_style():
        figure, grid = panels(columns, rows=-(-len(names) // columns))
        for axes, name in zip(grid, names, strict=False):
            score = evaluation.rows[0].scores.get(name)
            scale, unit = (100, "%") if score is None or score.is_fraction else (1, score.metric)
            for index, run in enumerate(dict.fromkeys(row.model for row in evaluation.rows)):
                rows = [row for row in evaluation.rows if row.model == run]
                estimates = [evaluation.score(row, name) for row in rows]
                values = [scale * x.value for x in estimates]
                errors = [
                    [scale * abs(x.interval[end] - x.value) if x.interval else 0 for x in estimates]
                    for end in (0, 1)
                ]
                label = drawable(f" {run}")  # matplotlib would hide a name that begins with an underscore
                axes.errorbar(
                    [row.tokens or 0 for row in rows],
                    values,
                    errors,
                    label=label,
                    elinewidth=0.6,
                    **series_style(index),
                )
            axes.set(title=drawable(name), xlabel="Tokens", ylabel=unit)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        for axes in grid[len(names) :]:
            axes.set_visible(False)
        legend_above(figure, grid[0], columns=2)
    return figure
