"""Measure perplexity as the parallel or the perpendicular part is scaled at each site.

By default, it uses the paper's grid. With --by-head, it shows which heads an edit harms. To resume an
interrupted sweep, run the same command again.
"""

import argparse
from dataclasses import fields, replace

from ...analysis.sweep.grid import Grid, edit_by_head
from ...errors import DirgeoError
from ...geometry.edit import SCOPES
from ..shared import console
from ..shared.analysis_flags import add_analysis_flags

_TOKENS, _TOKENS_BY_HEAD = 500_000, 16_384


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an unedited model: a folder, or a name on the Hub")
    add = parser.add_argument_group("grid", "One scale varies while the other stays at 1.").add_argument
    add("--site", dest="sites", nargs="+", choices=Grid.sites, help="each is swept alone (default all)")
    for flag, scales in ("--parallel-scales", Grid.parallel_scales), ("--perp-scales", Grid.perp_scales):
        add(flag, nargs="+", type=float, metavar="S", help=f"default {' '.join(f'{s:g}' for s in scales)}")
    add("--scope", choices=SCOPES, help=f"value sites: each head alone, or all as one (default {Grid.scope})")
    add("--layers", help=f'0-based indices and slices: "all", "-4:", "0,2,8:12" (default {Grid.layers})')
    add("--heads", help="the query heads that a value site edits, like --layers (default all)")
    add = parser.add_argument_group("map by head").add_argument
    add(
        "--by-head",
        action="store_true",
        help="edit one head of one layer at a time; by default with --site value-full --parallel-scales 0 "
        f"--layers all --max-tokens {_TOKENS_BY_HEAD}",
    )
    add(
        "--held-out",
        nargs="+",
        metavar="FILE",
        help="separate text, used to measure the loss when all heads except the worst are edited",
    )
    add_analysis_flags(parser, max_tokens=_TOKENS)
    parser.set_defaults(max_tokens=None)


def run(args: argparse.Namespace) -> None:
    given = {field.name: value for field in fields(Grid) if (value := getattr(args, field.name)) is not None}
    given |= {
        name: tuple(dict.fromkeys(values)) for name, values in given.items() if isinstance(values, list)
    }
    if args.held_out and not args.by_head:
        raise DirgeoError("--held-out works only with --by-head. Add --by-head, or drop --held-out.")
    edits = [edit_by_head(**given)] if args.by_head else Grid(**given).edits()
    args.max_tokens = args.max_tokens or (_TOKENS_BY_HEAD if args.by_head else _TOKENS)

    from ...analysis.sweep.findings import sweep_findings
    from ...analysis.sweep.head_findings import head_findings
    from ...analysis.sweep.heads import map_heads, without_worst_heads
    from ...analysis.sweep.measure import Journal, measure_sweep
    from ...hf.carried.layers import check_edit
    from ...hf.layers import points_of
    from ...hf.loading import check_editable
    from ..shared.analysis_setup import AnalysisRun

    check_editable(args.model, edits[-1])
    analysis = AnalysisRun(args)
    held_out = analysis.other_text(args.held_out) if args.held_out else None
    with analysis.passes() as passes:
        model = analysis.load()
        for edit in edits:
            check_edit(model.config, edit, points_of(model))
        progress_file = analysis.output.with_name(f"{analysis.output.name}.progress.json")
        journal = Journal(progress_file, model, analysis.text, args.overwrite)
        if journal.losses:
            console.note(f"Resuming: {journal.path} has {len(journal.losses)} points.")
        else:
            console.note(
                f"Each result is saved in {journal.path}. If interrupted, repeat this command to resume."
            )
        if args.by_head:
            found = map_heads(model, passes, edits[0], journal)
            together = without_worst_heads(model, replace(passes, text=held_out or passes.text), found)
            findings = head_findings(found, together, held_out.name if held_out else None)
        else:
            findings = sweep_findings(Grid(**given), measure_sweep(model, passes, edits, journal))
    analysis.finish(model, findings)
    journal.path.unlink()
