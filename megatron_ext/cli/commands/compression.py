"""Split each layer's compression error into its parallel and perpendicular parts, and rank the models.

Compares compressed checkpoints that you already have. With --make, it also compresses the baseline with the
paper's four methods.
"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from ...analysis.compression.methods import METHODS
from ...errors import DirgeoError
from ...files import MODEL, check_output_folder
from ..shared import console
from ..shared.analysis_flags import add_analysis_flags, positive
from ..shared.text_flags import read_options

if TYPE_CHECKING:
    from ...analysis.compression.candidates import Calibration
    from ..shared.analysis_setup import AnalysisRun


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="BASELINE", help="a folder or a name on the Hub, stock or edited")
    parser.add_argument("checkpoints", metavar="COMPRESSED", nargs="*", help="compressed copies of BASELINE")
    add = parser.add_argument_group("making compressed models").add_argument
    add(
        "--make",
        nargs="*",
        choices=METHODS,
        help="the methods to apply; all four if you list none. AWQ needs dirgeo[compress]",
    )
    add(
        "--calibration",
        nargs="+",
        metavar="FILE",
        help="the calibration text, in the formats of --input (default: C4, from the Hub)",
    )
    add("--calibration-windows", metavar="N", type=positive, default=128, help="default %(default)s")
    add(
        "--keep-models",
        metavar="DIR",
        type=Path,
        help="save each compressed model as DIR/METHOD, in the stock format",
    )
    add_analysis_flags(parser, max_tokens=65_536)


def run(args: argparse.Namespace) -> None:
    methods = [] if args.make is None else list(dict.fromkeys(args.make or METHODS))
    if not methods and not args.checkpoints:
        raise DirgeoError("There is nothing to compare. Pass compressed checkpoints, or add --make.")
    if not methods and (args.calibration or args.keep_models):
        raise DirgeoError("--calibration and --keep-models need --make. Add --make, or drop those flags.")

    from ...analysis.compression.candidates import Maker, check_candidates, load_like
    from ...analysis.compression.findings import compression_findings
    from ...analysis.compression.scores import score
    from ..shared.analysis_setup import AnalysisRun

    check_candidates(args.model, args.checkpoints, methods)
    analysis = AnalysisRun(args)
    _check_kept_models(args, analysis.output, methods)
    calibration = _calibration(args, analysis) if methods else None
    with analysis.passes() as passes:
        baseline = analysis.load()
        maker = Maker(args.model, baseline, analysis.reader.tokenizer, passes)
        described = {method: maker.describe(method) for method in methods}
        perplexity = passes.perplexity(baseline, "baseline: perplexity")
        scores = [
            score(name, None, baseline, load_like(baseline, name), passes)
            for name in dict.fromkeys(args.checkpoints)
        ]
        for method, description in described.items():
            assert calibration is not None
            console.note(f"Making {method}: {description}.")
            model = maker.make(method, calibration.windows)
            if args.keep_models:
                maker.save(model, args.keep_models / method, args.overwrite)
            scores.append(score(method, description, baseline, model, passes))
            del model  # otherwise three models would be in memory while the next one is loaded
    analysis.finish(baseline, compression_findings(perplexity, scores, calibration))


def _check_kept_models(args: argparse.Namespace, output: Path, methods: list[str]) -> None:
    if not args.keep_models:
        return
    if args.keep_models.resolve().is_relative_to(output.resolve()):
        raise DirgeoError(
            f"--keep-models is inside the report's folder, {output}. Keep the models in a folder outside it."
        )
    for folder in (args.keep_models / method for method in methods):
        check_output_folder(folder, args.overwrite, MODEL, [args.model, *args.checkpoints])


def _calibration(args: argparse.Namespace, analysis: "AnalysisRun") -> "Calibration":
    from ...analysis.compression.candidates import Calibration
    from ...analysis.text import Corpus, c4
    from ...data.documents import Documents

    options = read_options(args, args.json_keys, None)
    corpus = Corpus.of(Documents(args.calibration, options)) if args.calibration else c4()
    windows = analysis.reader.packed(corpus, args.calibration_windows)
    analysis.note_skipped(corpus)
    if len(windows) < args.calibration_windows:
        console.note(
            f"{corpus.name} has enough text for only {len(windows)} of the {args.calibration_windows} "
            "calibration windows."
        )
    return Calibration(corpus.name, windows)
