"""Refuse a checkpoint whose weights or optimizer state do not fit this run's backend, layout or engine."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from megatron.core.dist_checkpointing import check_is_distributed_checkpoint

from ...checkpoints.run_config import is_megatrons_own
from ...errors import Refusal, listed, refuse_all
from .start import Start

CONVERT = "--ckpt-convert-format torch_dist --ckpt-convert-save DIR"
SAVE_AGAIN = (
    f"To convert it, repeat its original launch with {CONVERT} --dist-ckpt-optim-fully-reshardable. The "
    "converted run is DIR/torch_dist. Or pass --no-load-optim"
)


def check_checkpoint_fits(start: Start, args: Namespace, zero: bool) -> None:
    if args.moe_use_upcycling:
        fault = (
            "--moe-use-upcycling fails in this release of Megatron, which cannot build the dense model for it"
        )
        refuse_all([Refusal(True, fault, "Drop the flag, and start from a checkpoint that has experts")])
    if zero and not check_is_distributed_checkpoint(str(start.folder)):
        fault = f"--deepspeed reads torch_dist checkpoints, and {start.folder} is not one"
        refuse_all([Refusal(True, fault, f"Convert it first, without --deepspeed: {CONVERT}")])
    # Another tool's config, such as Megatron-Bridge's, has other keys.
    if start.run_config and is_megatrons_own(start.run_config):
        refuse_all(_refusals(start, start.run_config, args))


def optimizer_state_fits(start: Start, args: Namespace) -> bool:
    """Return whether the run's layout and engine allow it to load the saved optimizer state."""
    if not (start.run_config and is_megatrons_own(start.run_config)):
        return False
    loading = Namespace(**vars(args) | {"no_load_optim": None})
    return not listed(_refusals(start, start.run_config, loading))


def layout_note(args: Namespace, start: Start | None) -> list[str]:
    """Return a note for a run's first launch if its checkpoints will be tied to its layout."""
    if not args.save or (start and not start.finetune):
        return []
    tied = "resume only with the same tensor, pipeline and expert parallelism"
    if args.ckpt_format == "torch":
        return [f"checkpoints in --ckpt-format torch {tied}. torch_dist has no such limit"]
    is_flat = args.use_distributed_optimizer and not args.dist_ckpt_optim_fully_reshardable
    if is_flat and args.ckpt_format == "torch_dist" and not args.no_save_optim:
        return [f"this optimizer's state will {tied}. --dist-ckpt-optim-fully-reshardable removes that limit"]
    return []


def _layout(settings: dict[str, Any], experts: int | None) -> str:
    layout = "TP {tensor_model_parallel_size} × PP {pipeline_model_parallel_size}"
    if experts:
        layout += " × EP {expert_model_parallel_size} × expert TP {expert_tensor_parallel_size}"
    return layout.format(**settings)


def _refusals(start: Start, saved: dict[str, Any], args: Namespace) -> Iterator[Refusal]:
    model, optimizer, checkpoint = saved["model"]["transformer"], saved["optimizer"], saved["checkpoint"]
    folder, backend, form = start.folder, model["transformer_impl"], checkpoint["ckpt_format"]
    # Megatron would spread a GPT's layers over the pattern, so the edit's `layers` would select other layers.
    pattern = saved["model"].get("hybrid_layer_pattern")
    yield Refusal(
        bool(pattern) != bool(args.hybrid_layer_pattern),
        f"{folder} is from a run {'with' if pattern else 'without'} --hybrid-layer-pattern",
        f"Pass --hybrid-layer-pattern '{pattern}'" if pattern else "Drop the flag",
    )
    moves = backend != args.transformer_impl
    both = f"{folder} is from --transformer-impl {backend}, and this run uses {args.transformer_impl}"
    # The backends name their norms differently, and Megatron would leave them at their initial values.
    yield Refusal(
        moves and form != "torch_dist",
        f"{both}. Weights saved in --ckpt-format {form} cannot move to another backend",
        f"Convert the checkpoint in a run with the --transformer-impl that saved it: {CONVERT}",
    )
    before, now = _layout(model, model["num_moe_experts"]), _layout(vars(args), args.num_experts)
    yield Refusal(
        form == "torch" and before != now,
        f"{folder} was saved with {before}, but this run uses {now}. A checkpoint in --ckpt-format torch "
        "cannot be loaded with another layout",
        f"To convert the checkpoint, launch with its saved layout and add: {CONVERT}",
    )
    yield Refusal(
        form == "torch_dist" and args.ckpt_format == "torch" and not args.auto_detect_ckpt_format,
        f"{folder} is in the torch_dist format, and this run has --ckpt-format torch",
        "Drop that flag, or add --auto-detect-ckpt-format",
    )
    batch = saved["train"]["global_batch_size"]
    yield Refusal(
        args.phase_transition_iterations and not start.finetune and batch != args.global_batch_size,
        "With --phase-transition-iterations, the batch size must stay the same as the checkpoint's",
        f"Pass --global-batch-size {batch}, or drop the transitions",
    )
    is_skipped = start.finetune or args.no_load_optim or args.skip_train or start.is_release
    if is_skipped:
        return
    if not checkpoint["save_optim"]:
        yield Refusal(True, f"{folder} was saved with --no-save-optim", "Pass --no-load-optim")
        return
    yield Refusal(
        moves and optimizer["optimizer"] != "adam",
        f"{both}. Only Adam's state can move to another backend",
        "Pass --no-load-optim to continue from the weights only",
    )
    if optimizer["use_distributed_optimizer"]:
        # The state is in flat buffers, whose order depends on the backend. Megatron would load the other
        # backend's buffers without an error. It does notice another layout, but blames the wrong flag.
        is_flat = form == "torch" or not checkpoint["dist_ckpt_optim_fully_reshardable"]
        is_resharded = before != now and args.use_distributed_optimizer and form == "torch_dist"
        is_dropped = not args.use_distributed_optimizer
        faults = {
            f"{both}. The distributed optimizer saved its state in that backend's order": moves,
            f"{folder} has optimizer state for {before}, and this run is {now}": is_resharded,
            f"{folder} has optimizer state that only the distributed optimizer can read": is_dropped,
        }
        remedy = (
            SAVE_AGAIN
            if form == "torch_dist"
            else "Keep --use-distributed-optimizer, or pass --no-load-optim"
        )
        yield from (Refusal(is_flat and applies, fault, remedy) for fault, applies in faults.items())
        return
    yield Refusal(
        args.use_distributed_optimizer,
        f"{folder} has the state of ZeRO or of Megatron's plain optimizer, which the distributed optimizer "
        "cannot read",
        "Drop --use-distributed-optimizer, or pass --no-load-optim",
    )
    yield Refusal(
        (args.fp16 or args.bf16) and not (optimizer["fp16"] or optimizer["bf16"]),
        f"{folder} was trained in fp32, and has no master weights for a 16-bit run",
        "Train in fp32, or pass --no-load-optim",
    )
