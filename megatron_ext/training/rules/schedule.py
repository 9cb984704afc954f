"""Refuse a ramp or a schedule that the run cannot follow to its end."""

from argparse import Namespace
from collections.abc import Iterator

from ...errors import Refusal
from ...geometry.ramp import Ramp
from ..resume.changes import BATCH, CHANGE, Changes
from ..resume.edit_plan import RAMP, RAMP_OUT
from ..resume.start import Start


def schedule_rules(
    args: Namespace, start: Start | None, changes: Changes, ramp: Ramp | None, last_step: int | None
) -> Iterator[Refusal]:
    """`ramp` is the ramp in progress. `last_step` is None until Megatron has computed it."""
    yield Refusal(
        args.train_iters and args.step_lr_rescale_schedule and BATCH & changes.differences.keys(),
        "--step-lr-rescale-schedule counts samples, but --train-iters counts steps. A new batch size would "
        "therefore shift the schedule relative to the run's length",
        "Keep the batch size, or give the run's length and its schedule in samples (--train-samples)",
    )
    yield from _second_warmup(args, start, changes)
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


def _second_warmup(args: Namespace, start: Start | None, changes: Changes) -> Iterator[Refusal]:
    """Refuse a longer run that would be back in its warm-up, because the warm-up is a share of the run."""
    unit, share = "iters" if args.train_iters else "samples", args.lr_warmup_fraction
    length = changes.differences.get(f"train_{unit}")
    if not (start and length and length.old and length.new and share) or getattr(args, f"lr_decay_{unit}"):
        return
    done = start.step if args.train_iters else getattr(start.arguments, "consumed_train_samples", 0)
    is_asked = {length.name, "lr_warmup_fraction"} & changes.flags.declared
    is_chosen = args.override_opt_param_scheduler or args.use_checkpoint_opt_param_scheduler
    warmup = round(share * length.old)
    yield Refusal(
        warmup <= done < share * length.new and not (is_asked or is_chosen or args.skip_train),
        f"The run is now longer, so --lr-warmup-fraction {share} would put it back in its warm-up, with a "
        "lower learning rate",
        "To keep the original warm-up, lower that fraction and declare the change. To do both, add: "
        f"--lr-warmup-fraction {share * length.old / length.new:.12g} {CHANGE} lr-warmup-fraction",
    )
