"""Add this launch to the history that its checkpoints will hold, and choose its run in Weights & Biases."""

import re
import secrets
from argparse import Namespace
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ...checkpoints.history import Ancestor, Change, History
from ...digests import digest_of
from ...redaction import redacted
from ...settings.definition import Difference, Part
from .start import Start

_RECORDED = (Part.MODEL, Part.TOKENIZER, Part.DATA, Part.OPTIMIZATION)


def history_of_launch(
    *,
    run: str,
    launch: str,
    start: Start | None,
    samples: int,
    differences: Iterable[Difference],
    start_flags: Mapping[str, Any],
    wandb: tuple[str | None, str | None] | None,
) -> History:
    """Return the history with this launch added. `samples` is Megatron's sample count at the start."""
    if start is None:
        return History(run, launch, start_flags=start_flags, wandb=wandb)
    before = start.history
    parent = [Ancestor(before.run, start.step, start.weights_only)] if run != before.run else []
    changes = [
        Change(start.resumes_after, name, redacted(old), redacted(new))
        for name, part, old, new in differences
        if part in _RECORDED
    ]
    return History(
        run,
        launch,
        resumed=None if start.weights_only else before.launch,
        ancestors=(*before.ancestors, *parent),
        changes=(*(() if start.finetune else before.changes), *changes),
        tokens_before=0 if start.finetune else start.tokens,
        samples_before=samples,
        start_flags=start_flags,
        wandb=wandb,
    )


def choose_wandb_run(args: Namespace, start: Start | None) -> tuple[str | None, str | None] | None:
    """Set --wandb-run-id. Return the id that the flags ask for, and the one that was chosen.

    Megatron derives the id from --wandb-exp-name alone. So a branch or a second seed would log into the
    first run, and Weights & Biases would drop every step that it has already seen.
    """
    before = start.history.wandb if start else None
    if not args.wandb_project:
        return before if start and start.is_own else None
    asked = args.wandb_run_id or _id_of_name(args.wandb_exp_name)
    if start and start.is_own and (before is None or before[0] == asked):
        chosen = before[1] if before else asked  # an earlier release left the id to Megatron
    elif args.wandb_run_id and asked not in _ids_of(start):
        chosen = asked
    else:
        # This id stays the same if the run stops before its first save, when no checkpoint holds it yet.
        own = digest_of(str(Path(args.save).resolve())) if args.save else secrets.token_hex(8)
        chosen = "-".join(filter(None, [asked, own[:8]]))
    args.wandb_run_id = chosen
    return asked, chosen


def _ids_of(start: Start | None) -> tuple[str | None, ...]:
    if start is None:
        return ()
    return start.history.wandb or (getattr(start.arguments, "wandb_run_id", None),)


def _id_of_name(name: str | None) -> str | None:
    """Turn a name into an id. The id is part of a URL, so some characters must be replaced."""
    return re.sub(r"[/\\#?%:]", "-", name) if name else None
