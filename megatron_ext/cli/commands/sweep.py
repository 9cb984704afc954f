"""Measure perplexity as the parallel or the perpendicular part is scaled at each site.

By default on the paper's grid. Run an interrupted sweep again, and it goes on where it stopped.
"""

import argparse
from dataclasses import fields

from ...analysis.sweep.grid import Grid
from ...geometry.edit import SCOPES
from ..shared import console
from ..shared.analysis_flags import add_analysis_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an unedited model: a folder, or a name on the Hub")
    add = parser.add_argument_group("grid", "One scale varies while the other stays at 1.").add_argument
    add("--site", dest="sites", nargs="+", choices=Grid.sites, help="each is swept alone (default all)")
    for flag, scales in ("--parallel-scales", Grid.parallel_scales), ("--perp-scales", Grid.perp_scales):
        add(flag, nargs="+", type=float, metavar="S", help=f"default {' '.join(f'{s:g}' for s in scales)}")
    add("--scope", choices=SCOPES, help=f"value sites: each head alone, or all as one (default {Grid.scope})")
    add("--layers", help=f'0-based indices and slices: "all", "-4:", "0,2,8:12" (default {Grid.layers})')
    add("--heads", help="the query heads that a value site edits, like --layers (default all)")
    add_analysis_flags(parser, max_tokens=500_000)


def run(args: argparse.Namespace) -> None:
    given = {field.name: value for field in fields(Grid) if (value := getattr(args, field.name)) is not None}
    given |= {
        name: tuple(dict.fromkeys(values)) for name, values in given.items() if isinstance(values, list)
    }
    grid = Grid(**given)
    edits = grid.edits()

    from ...analysis.sweep.findings import sweep_findings
    from ...analysis.sweep.measure import Journal, measure_sweep
    from ...hf.loading import check_editable
    from ..shared.analysis_setup import AnalysisRun

    check_editable(args.model, edits[-1])
    analysis = AnalysisRun(args)
    with analysis.passes() as passes:
        model = analysis.load()
        journal = Journal(
            analysis.output.with_name(f"{analysis.output.name}.progress.json"),
            model,
            analysis.text,
            args.overwrite,
        )
        if done := sum(edit in journal.losses for edit in edits):
            console.note(f"Resuming: {journal.path} has {done} of the {len(edits)} points.")
        else:
            console.note(f"{journal.path} keeps each point. If interrupted, repeat this command to go on.")
        points = measure_sweep(model, passes, edits, journal)
    analysis.finish(model, sweep_findings(grid, points))
    journal.path.unlink()
