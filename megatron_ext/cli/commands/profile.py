"""Measure how much of each update is parallel, by layer and by head.

Also draws one head's attention map on a prompt. Next to the map, it shows each edit as an equivalent change
to the map's diagonal.
"""

import argparse

from ...geometry.edit import SCOPES, VALUE_FULL, Edit
from ..shared.analysis_flags import add_analysis_flags

_OPENING_TOKENS = 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a name on the Hub, stock or edited")
    add = parser.add_argument_group("attention map").add_argument
    add(
        "--prompt",
        help="the text for the attention map (default: the start of the input). If there is no input, "
        "the prompt "
        "is profiled too",
    )
    add("--layer", metavar="N", type=int, help="0-based (default: the middle one)")
    add(
        "--head",
        metavar="N",
        type=int,
        help="0-based (default: the one that exclude-self changes most)",
    )
    add(
        "--parallel-scale",
        metavar="S",
        type=float,
        default=0.0,
        help="the parallel scale of the edits shown (default 0)",
    )
    add("--scope", choices=SCOPES, default="head", help="the scope of the edits shown (default %(default)s)")
    add_analysis_flags(parser, max_tokens=65_536)


def run(args: argparse.Namespace) -> None:
    scale = Edit(VALUE_FULL, args.parallel_scale).parallel_scale

    from ...analysis.profile.diagonal import Probe, diagonal_view, locate, read_prompt
    from ...analysis.profile.findings import profile_findings
    from ...analysis.profile.measure import measure_profile
    from ...analysis.text import Corpus
    from ..shared.analysis_setup import AnalysisRun

    analysis = AnalysisRun(args, None if args.prompt is None else Corpus("the prompt", [args.prompt]))
    if args.prompt is None:
        ids = next(inputs for inputs, _ in analysis.text.windows if len(inputs) > 1)[
            :_OPENING_TOKENS
        ].tolist()
    else:
        ids = read_prompt(analysis.reader, args.prompt)
    tokens = [analysis.reader.tokenizer.decode([token]) for token in ids]
    probe = Probe(ids, tokens, *locate(analysis.config, args.layer, args.head), scale, args.scope)
    with analysis.passes() as passes:
        model = analysis.load()
        findings = profile_findings(measure_profile(model, passes), diagonal_view(model, probe))
    analysis.finish(model, findings)
