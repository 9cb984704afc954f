"""Refuse a ramp or a schedule that the run cannot follow to its end."""

from argparse import Namespace
from collections.abc import Iterator

from ...errors import Refusal
from ...geometry.ramp import Ramp
from ..resume.changes import BATCH, Changes
from ..resume.edit_plan import RAMP, RAMP_OUT
from ..resume.start import Start


def schedule_rules(
    args: Namespace, start: Start | None, changes: Changes, ramp: Ramp | None, last_step: int | None
) -> Iterator[Refusal]:
    """`ramp` is the one under way. `last_step` is None while Megatron has not worked it out."""
    yield Refusal(
        args.train_iters and args.step_lr_rescale_schedule and BATCH & changes.differences.keys(),
        "--step-lr-rescale-schedule counts samples and --train-iters counts steps, so another batch size "
        "would move the one against the other",
        "Keep the batch size, or give the run's length and its schedule in samples (--train-samples)",
    )
    if not (ramp and last_step) or ramp.is_over_at(last_step) or args.skip_train:
        return
    # A run that has begun such a ramp under an earlier release may finish as it was planned.
    length = changes.differences.get("train_iters") or changes.differences.get("train_samples")
    is_saved = start is not None and start.ramp == ramp
    if is_saved and not (length and None not in length and length.new < length.old):
        return
    end = ramp.after + ramp.steps + 1
    remedy = f"Train for at least {end} steps"
    if not is_saved and last_step > ramp.after + 1:
        shorter = f"{RAMP_OUT} {ramp.after + 1} {last_step}" if args.dirgeo_ramp_out else None
        remedy += f", or pass {shorter or f'{RAMP} {last_step - ramp.after - 1}'}"
    yield Refusal(True, f"The run ends at step {last_step}, and its ramp goes {ramp}", remedy)
