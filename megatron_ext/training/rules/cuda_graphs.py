"""Refuse the flags that Megatron accepts beside a CUDA graph, although the graph cannot follow them.

A capture fails if the host waits for the GPU, and the capture happens only some steps into the run. A replay
runs no Python. So if Python changes a number between steps, the graph silently keeps the captured value.
"""

from argparse import Namespace
from collections.abc import Iterator

from megatron.core import optimizer

from ...errors import Refusal
from ...settings.table import uses_cuda_graphs, value_name

EITHER = "Drop one of the two"


def graph_rules(args: Namespace) -> Iterator[Refusal]:
    """Yield the refusals for CUDA graphs. Call it after Megatron's validation translates the older flags."""
    yield Refusal(
        args.exit_signal_handler_for_training and (uses_cuda_graphs(args) or args.optimizer_cuda_graph),
        "--exit-signal-handler-for-training hangs under CUDA graphs: it destroys the process group while "
        "the graphs still use it",
        "Use --exit-signal-handler, which also saves a checkpoint",
    )
    if uses_cuda_graphs(args):
        yield from _shape_rules(args)
    if args.cuda_graph_impl == "full_iteration":
        yield from _whole_iteration_rules(args)
    if args.optimizer_cuda_graph:
        yield from _optimizer_rules(args)


def _shape_rules(args: Namespace) -> Iterator[Refusal]:
    """Refuse shapes that change with each batch: document lengths, and each expert's number of tokens."""
    kind, parts = args.cuda_graph_impl, set(map(value_name, args.cuda_graph_modules or ()))
    # Megatron's own graphs hold a whole layer, whichever of its two halves is asked for.
    holds_layers = not parts or (kind == "local" and parts <= {"attn", "mlp"})
    # Transformer Engine's graphs expect a row for each sample, and a packed micro-batch is one row.
    fits_packing = not (holds_layers or "attn" in parts) and (kind == "local" or args.micro_batch_size == 1)
    scheduler = args.sequence_packing_scheduler
    flags = {
        "--dataloader-inter-document-masking": args.dataloader_inter_document_masking and not scheduler,
        "--sft": args.sft and not scheduler,
        # For graphs of layers, the scheduler pads its batches to one shape.
        "--sequence-packing-scheduler": scheduler and kind == "full_iteration",
    }
    for flag, used in flags.items():
        fault = f"--cuda-graph-impl {kind} cannot handle the varying document lengths of {flag}"
        yield Refusal(used and not fits_packing, fault, EITHER)
    dispatcher = args.moe_token_dispatcher_type
    has_fixed_counts = dispatcher == "alltoall" and args.moe_pad_expert_input_to_capacity
    counts_on_host = not (has_fixed_counts or dispatcher == "flex" or args.moe_megakernel_backend)
    yield Refusal(
        args.num_experts and holds_layers and counts_on_host,
        f"--cuda-graph-impl {kind} cannot capture --moe-token-dispatcher-type {dispatcher}, which counts "
        "each expert's tokens on the host",
        "To keep the experts out of the graphs, pass --cuda-graph-impl transformer_engine "
        "--cuda-graph-modules attn",
    )


def _whole_iteration_rules(args: Namespace) -> Iterator[Refusal]:
    graph, by_layer = "--cuda-graph-impl full_iteration", "choose --cuda-graph-impl local"
    yield Refusal(
        args.fp16 and not args.loss_scale,
        f"{graph} would freeze the first loss scale of --fp16, so gradients would be wrong once the scale "
        "changes",
        f"Pass --bf16 or a constant --loss-scale, or {by_layer}",
    )
    yield Refusal(
        args.step_batch_size_schedule,
        f"{graph} would keep the number of micro-batches fixed, but --step-batch-size-schedule changes that "
        "number during the run",
        f"Use one batch size, or {by_layer}",
    )
    yield Refusal(
        args.timing_log_level > 0,
        f"{graph} cannot capture the timers of --timing-log-level {args.timing_log_level}",
        EITHER,
    )


def _optimizer_rules(args: Namespace) -> Iterator[Refusal]:
    graph = "--optimizer-cuda-graph"
    yield Refusal(
        args.optimizer != "adam" or args.optimizer_cpu_offload or optimizer.USING_PYTORCH_OPTIMIZER,
        f"{graph} needs the fused Adam optimizer on the GPU. With any other optimizer, every step would use "
        "the first learning rate",
        "Drop the flag, or use --optimizer adam with Transformer Engine and no --optimizer-cpu-offload",
    )
    yield Refusal(
        args.start_weight_decay != args.end_weight_decay,
        f"{graph} would freeze the first weight decay of --weight-decay-incr-style",
        EITHER,
    )
    yield Refusal(args.fp16, f"{graph} cannot capture the overflow check that --fp16 needs", "Pass --bf16")
    yield Refusal(args.log_num_zeros_in_grad, f"{graph} cannot capture --log-num-zeros-in-grad", EITHER)
