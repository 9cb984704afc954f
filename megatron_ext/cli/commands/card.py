"""Add scores, a licence or a base model to a model's card, in place.

The rest of the card stays as it is, so you can also edit it by hand.
"""

import argparse
from dataclasses import asdict
from pathlib import Path

from ...analysis.evaluation.results import Evaluation, Row
from ...errors import DirgeoError
from ...geometry.edit import Edit
from ..shared import console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="the folder of a model")
    add("--scores", type=Path, metavar="FILE", help="the file that `dirgeo eval --output` wrote")
    add(
        "--scored-as",
        metavar="NAME",
        help="the model's name in FILE. Needed if the model has moved and an earlier release wrote FILE",
    )
    add("--license", metavar="ID", help="the licence's name on the Hub, such as apache-2.0")
    add("--base-model", metavar="NAME", help="the model on the Hub that training started from")


def run(args: argparse.Namespace) -> None:
    entries = {key: value for key in ("license", "base_model") if (value := getattr(args, key))}
    if not (entries or args.scores):
        raise DirgeoError("There is nothing to add. Pass --scores, --license or --base-model.")

    from ...hf import read_config
    from ...hf.card import CARD, CardScore, amend_card

    edit, scores = read_config(args.model.absolute())[1], []
    if args.scores:
        scores = [
            CardScore(task, x.metric, x.value, x.stderr, x.shots, x.count, x.estimate.interval)
            for task, x in _row_of(args, edit).scores.items()
        ]
    header = amend_card(args.model, entries, scores)
    shown = {"card": args.model / CARD, **{key: header.get(key) for key in ("base_model", "license")}}
    if args.json:
        console.print_json({**shown, "scores": [asdict(score) for score in scores]})
    else:
        console.print_table(
            [*shown, "scores added"], [[*(x or "not stated" for x in shown.values()), len(scores)]]
        )


def _row_of(args: argparse.Namespace, edit: Edit) -> Row:
    """Find the model's scores by its digest, or by its name if an earlier release wrote the file."""
    from ...analysis.evaluation.digests import model_digest

    # A row with a step belongs to a run's checkpoint. A row with another edit belongs to a different model.
    own = [row for row in Evaluation.load(args.scores).rows if row.edit == edit and row.step is None]
    digest = model_digest(args.model) if any(row.model_digest for row in own) else None
    by_name, name = [row for row in own if not row.model_digest], Path(args.scored_as or args.model).resolve()
    for row in own:
        if row.model_digest == digest if row.model_digest else Path(row.model).resolve() == name:
            return row
    names = ", ".join(row.model for row in by_name)
    remedy = f"If it is one of {names}, say which with --scored-as" if names else "Run `dirgeo eval` on it"
    raise DirgeoError(
        f"{args.scores} has no scores for the current version of {args.model} with the edit {edit}. {remedy}."
    )
