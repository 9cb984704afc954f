"""Score models with lm-evaluation-harness, side by side.

Prints each score with its 95% interval, the mean, and the paired difference from the first model. Given the
folders of runs, it scores each of their checkpoints, and plots the scores against tokens.
"""

import argparse
import json
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from ...analysis.evaluation.settings import BACKENDS, PRESETS, RULER_LENGTHS, VLLM, Settings, paper_table
from ...analysis.evaluation.table import COLUMNS, table_rows
from ...errors import DirgeoError
from ...files import check_output_file, staged_file
from ...geometry.edit import NONE, Edit
from ..shared import console
from ..shared.model_flags import (
    add_device_flags,
    add_frozen_edit_flags,
    device_and_dtype,
    given_frozen_edit_flags,
)
from ..shared.progress import ProgressDisplay


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", metavar="MODEL", nargs="+", help="folders or Hub names of models, or folders of runs")
    about_tasks = f"{', '.join(PRESETS)}, ruler, any harness task, .yaml and .jsonl files (default paper-six)"
    add("--tasks", metavar="TASK", nargs="+", help=about_tasks)
    add("--include-path", metavar="DIR", help="a folder of YAML tasks, which override the harness's by name")
    add("--answer-cue", metavar="TEXT", help='a line to put after each query of a .jsonl file: "Answer:"')
    add("--num-fewshot", metavar="N", type=int, help="default: the preset's or the task's own")
    add("--metric", help="report this one where a task has it (default: acc_norm, then acc)")
    add("--ruler-length", type=int, choices=RULER_LENGTHS, default=Settings.ruler_length, help="in tokens")
    add("--limit", metavar="N", type=int, help="score only the first N examples of each task")
    add("--confirm-run-unsafe-code", action="store_true", help="allow tasks that run the model's code")
    add("--batch-size", metavar="N", type=int, default=Settings.batch_size, help="default %(default)s")
    add_device_flags(parser)
    add("--backend", choices=BACKENDS, default=Settings.backend, help="default %(default)s")
    about_vllm = """arguments of vLLM's engine, such as '{"tensor_parallel_size": 8}'"""
    add("--vllm-args", metavar="JSON", type=_json, help=about_vllm)
    add(
        "--output",
        metavar="FILE",
        type=Path,
        help="also save the result as JSON, and beside it the plot of runs",
    )
    add("--overwrite", action="store_true", help="replace FILE if it exists")
    add("--with-baseline", action="store_true", help="with --site, score each model unedited first")
    add(
        "--paper-table",
        action="store_true",
        help="score none, residual-attn, value-full, value-exclude-self and drop-diagonal; "
        "by default with --scope joint --layers 1: --tasks paper-seven",
    )
    add_frozen_edit_flags(parser)


def run(args: argparse.Namespace) -> None:
    edits = _edits(args)
    if args.output:
        _check_output(args.output, args.overwrite)
    if args.backend == VLLM and args.device:
        raise DirgeoError("vLLM chooses its own devices. Drop --device, and set CUDA_VISIBLE_DEVICES.")
    device, dtype = device_and_dtype(args)
    given: dict[str, Any] = vars(args) | {"device": device, "dtype": dtype}
    settings = Settings(**{field.name: given[field.name] for field in fields(Settings)})

    from ...analysis.evaluation.run import evaluate_models
    from ...experiments.scores import checkpoints_of, score_checkpoints

    are_runs = any(map(checkpoints_of, args.models))
    plot = args.output and args.output.with_suffix(".png")
    if are_runs:
        if not all(edit.is_none for edit in edits):
            raise DirgeoError(
                "A run is scored with its own edit. Drop --site and --paper-table, or export it first."
            )
        if plot and plot == args.output:
            raise DirgeoError("The plot goes beside --output, and ends in .png. Name a .json file.")
        if plot:
            check_output_file(plot, args.overwrite)
        evaluation = score_checkpoints(args.models, _tasks(args), settings, console.note)
    else:
        with ProgressDisplay() as display:
            progress = partial(display.stage, "Scoring")
            evaluation = evaluate_models(args.models, _tasks(args), edits, settings, display.note, progress)
    if args.json:
        console.print_json(evaluation.to_dict())
    else:
        console.print_table(COLUMNS, table_rows(evaluation))
        against = "the first run at the same step" if are_runs else "the first line"
        print(
            "Accuracies are in percent, with the 95% confidence interval in brackets. "
            f"Differences are from {against}, paired."
        )
        if args.limit:
            print(f"Only the first {args.limit} examples of each task were scored.")
        for edit in dict.fromkeys(row.edit for row in evaluation.rows if not row.edit.is_none):
            print(f"Edit: {edit}")
    if args.output:
        evaluation.save(args.output, args.overwrite)
    if are_runs and plot:
        from ...analysis.evaluation.figure import scores_figure
        from ...analysis.report.plots import figure_bytes

        with staged_file(plot, args.overwrite) as draft:
            draft.write_bytes(figure_bytes(scores_figure(evaluation), "png"))
        console.note(f"Wrote {plot}")
    elif are_runs:
        console.note("--output FILE.json also plots the scores against tokens.")


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not JSON: {error}") from None


def _edits(args: argparse.Namespace) -> list[Edit]:
    given = given_frozen_edit_flags(args)
    if args.paper_table:
        if args.site or args.heads:
            raise DirgeoError("--paper-table chooses its own sites, on all heads. Drop --site and --heads.")
        return paper_table(**given)
    if not args.site:
        if given or args.with_baseline:
            raise DirgeoError("The edit flags need --site or --paper-table. Add one, or drop them.")
        return [Edit(NONE)]
    return [Edit(NONE), Edit(**given)] if args.with_baseline else [Edit(**given)]


def _tasks(args: argparse.Namespace) -> list[str]:
    """Commas separate tasks too, as they do for `lm_eval`."""
    words = args.tasks or ["paper-seven" if args.paper_table else "paper-six"]
    return [name for word in words for name in ([word] if Path(word).exists() else word.split(",")) if name]


def _check_output(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise DirgeoError(f"--output {path} is a folder. Name a file, such as {path / 'scores.json'}.")
    check_output_file(path, overwrite)
