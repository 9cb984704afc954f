"""Score models with lm-evaluation-harness, side by side.

Prints each score with its 95% interval, the mean, and the paired difference from the first model. If you pass
the folders of runs, it scores each of their checkpoints, and plots the scores against tokens.
"""

import argparse
import json
from contextlib import nullcontext
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from ...analysis.evaluation import Evaluation
from ...analysis.evaluation.settings import BACKENDS, PRESETS, RULER_LENGTHS, VLLM, Settings, paper_table
from ...analysis.evaluation.table import COLUMNS, summary_line, table_rows
from ...errors import DirgeoError
from ...files import check_output_file, sole_writer, staged_file
from ...geometry.edit import NONE, Edit
from ...settings.setting import flag_of
from ..shared import console
from ..shared.model_flags import (
    add_device_flags,
    add_frozen_edit_flags,
    device_and_dtype,
    given_frozen_edit_flags,
)
from ..shared.progress import ProgressDisplay

_RUN_FLAGS = ("follow", "tensorboard", "wandb", "no_verify", "ignore_setting")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", metavar="MODEL", nargs="+", help="folders or Hub names of models, or folders of runs")
    about_tasks = f"{', '.join(PRESETS)}, ruler, any harness task, .yaml and .jsonl files (default paper-six)"
    add("--tasks", metavar="TASK", nargs="+", help=about_tasks)
    add(
        "--include-path",
        metavar="DIR",
        help="a folder of YAML tasks. They replace harness tasks of the same name",
    )
    add("--answer-cue", metavar="TEXT", help='a line to put after each query of a .jsonl file: "Answer:"')
    add("--num-fewshot", metavar="N", type=int, help="default: the number that the preset or the task sets")
    add("--metric", help="the metric to report, for the tasks that have it (default: acc_norm, then acc)")
    add("--ruler-length", type=int, choices=RULER_LENGTHS, default=Settings.ruler_length, help="in tokens")
    add("--limit", metavar="N", type=int, help="score only the first N examples of each task")
    add(
        "--confirm-run-unsafe-code",
        action="store_true",
        help="allow tasks that run code that the model writes",
    )
    add("--batch-size", metavar="N", type=int, default=Settings.batch_size, help="default %(default)s")
    add_device_flags(parser)
    add("--backend", choices=BACKENDS, default=Settings.backend, help="default %(default)s")
    about_vllm = """arguments of vLLM's engine, such as '{"tensor_parallel_size": 8}'"""
    add("--vllm-args", metavar="JSON", type=_json, help=about_vllm)
    add(
        "--output",
        metavar="FILE",
        type=Path,
        help="also save the result as JSON. For training runs, a plot is saved next to it",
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
    about_runs = "A checkpoint is not scored again if its scores are already in --output."
    add = parser.add_argument_group("runs", about_runs).add_argument
    add("--follow", action="store_true", help="wait for more checkpoints, until the runs have ended")
    add("--tensorboard", action="store_true", help="also write the scores beside each run's TensorBoard log")
    add("--wandb", action="store_true", help="also send the scores to each run's project in Weights & Biases")
    add("--no-verify", action="store_true", help="do not compare a run's first export with Megatron")
    add("--ignore-setting", nargs="+", action="extend", metavar="NAME", help="as for `dirgeo export`")


def run(args: argparse.Namespace) -> None:
    edits = _edits(args)
    if args.output and args.output.is_dir():
        raise DirgeoError(
            f"--output {args.output} is a folder. Pass a file, such as {args.output / 'scores.json'}."
        )
    if args.output:
        check_output_file(args.output, overwrite=True)  # the code below decides if the file may exist
    if args.backend == VLLM and args.device:
        raise DirgeoError("vLLM chooses its own devices. Drop --device, and set CUDA_VISIBLE_DEVICES.")
    device, dtype = device_and_dtype(args)
    given: dict[str, Any] = vars(args) | {"device": device, "dtype": dtype}
    settings = Settings(**{field.name: given[field.name] for field in fields(Settings)})
    if not _are_runs(args):
        _score_models(args, edits, settings)
    elif not (args.site or args.paper_table):
        _score_runs(args, settings)
    else:
        raise DirgeoError(
            "A training run can be scored only with the edit that it was trained with. Drop --site and "
            "--paper-table, or export the run and score the export."
        )


def _are_runs(args: argparse.Namespace) -> bool:
    """Return whether the arguments are training runs. With --follow, a run may have no checkpoint yet."""
    models = [name for name in args.models if Path(name, "config.json").exists()]
    if len(models) < len(args.models):  # else the import would be wasted
        from ...experiments.checkpoint_scores import checkpoints_of

        models = models if args.follow else [name for name in args.models if not checkpoints_of(name)]
    if models and len(models) < len(args.models):
        raise DirgeoError(
            f"{models[0]} holds no checkpoints, so it cannot be scored together with the training runs that "
            "you passed. Check its name, or score it in a separate command."
        )
    for flag in _RUN_FLAGS if models else ():
        if getattr(args, flag):
            raise DirgeoError(
                f"{flag_of(flag)} applies only to the folder of a run, and {models[0]} is not one. Drop the "
                "flag."
            )
    return not models


def _score_models(args: argparse.Namespace, edits: list[Edit], settings: Settings) -> None:
    if args.output:
        check_output_file(args.output, args.overwrite)

    from ...analysis.evaluation.run import evaluate_models
    from ...hf import read_config

    for model in args.models if args.site and edits[-1].is_none else ():
        if not (own := read_config(model)[1]).is_none:
            raise DirgeoError(
                f"{model} was saved with the edit {own}, and --site none does not remove it. Drop --site "
                "to score the model with that edit."
            )
    with ProgressDisplay() as display:
        progress = partial(display.stage, "Scoring")
        evaluation = evaluate_models(args.models, _tasks(args), edits, settings, display.note, progress)
    _print(evaluation, args, "the first line")
    if args.output:
        evaluation.save(args.output, args.overwrite)


def _score_runs(args: argparse.Namespace, settings: Settings) -> None:
    output: Path | None = args.output
    stored = output if output and output.exists() and not args.overwrite else None
    if output and output.suffix == ".png":
        raise DirgeoError(
            "--output names the file of scores, so it cannot end in .png. Pass a .json file. A plot is saved "
            "beside it, with the ending .png."
        )
    if output:
        check_output_file(output.with_suffix(".png"), args.overwrite or stored is not None)

    from ...experiments import score_boards
    from ...experiments.checkpoint_scores import CheckpointScores, SavedRun

    for run in filter(None, map(SavedRun.read, args.models if args.wandb else ())):
        score_boards.check_wandb(run)
    chosen = [getattr(score_boards, name) for name in ("tensorboard", "wandb") if getattr(args, name)]
    with (
        sole_writer(output) if output else nullcontext(),
        CheckpointScores(
            args.models, _tasks(args), settings, stored, not args.no_verify, args.ignore_setting or ()
        ) as scores,
        score_boards.Boards(chosen, console.note) as boards,
        ProgressDisplay() as display,
    ):

        def keep() -> None:
            if output:
                scores.evaluation.save(output, overwrite=True)
            boards.send(scores.evaluation, scores.runs)

        while True:
            for row in scores.update(lambda text, done: display.show("runs", text, min(done, 0.999))):
                keep()
                console.note(f"Scored {row.model} at step {row.step}: {summary_line(scores.evaluation, row)}")
            if scores.runs:
                keep()
                _plot(scores.evaluation, output)
            if scores.have_ended or not args.follow:
                break
            console.note("Waiting for the next checkpoint. Ctrl-C stops.")
            display.show("runs", "Waiting for the next checkpoint", None, milestone=0)
            scores.wait_for_more()
    _print(scores.evaluation, args, "the first run at the same step")
    console.note(
        f"Wrote {output} and {output.with_suffix('.png')}. Repeat this command to add later checkpoints."
        if output
        else "To save these scores and plot them over training, add --output FILE.json."
    )


def _plot(evaluation: Evaluation, output: Path | None) -> None:
    if output:
        from ...analysis.evaluation.figure import scores_figure
        from ...analysis.report.plots import figure_bytes

        with staged_file(output.with_suffix(".png"), overwrite=True) as draft:
            draft.write_bytes(figure_bytes(scores_figure(evaluation), "png"))


def _print(evaluation: Evaluation, args: argparse.Namespace, baseline: str) -> None:
    if args.json:
        console.print_json(evaluation.to_dict())
        return
    console.print_table(COLUMNS, table_rows(evaluation))
    print(
        "Accuracies are in percent, with the 95% confidence interval in brackets. Each difference is from "
        f"{baseline}, on the same examples."
    )
    if args.limit:
        print(f"Only the first {args.limit} examples of each task were scored.")
    for edit in dict.fromkeys(row.edit for row in evaluation.rows if not row.edit.is_none):
        print(f"Edit: {edit}")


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
            raise DirgeoError("The edit flags need --site or --paper-table. Add one, or drop the edit flags.")
        return [Edit(NONE)]
    edit = Edit(**given)
    if args.with_baseline and edit.is_none:
        raise DirgeoError(
            "--site none with --with-baseline would score each model twice in the same way. Choose another "
            "site, or drop both flags."
        )
    return [Edit(NONE), edit] if args.with_baseline else [edit]


def _tasks(args: argparse.Namespace) -> list[str]:
    """Return the tasks to score. Commas also separate tasks, as they do for `lm_eval`."""
    words = args.tasks or ["paper-seven" if args.paper_table else "paper-six"]
    return [name for word in words for name in ([word] if Path(word).exists() else word.split(",")) if name]
