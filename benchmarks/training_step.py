"""Time a whole Megatron layer and a training step at each site, beside `none`.

The launch script builds one model and its optimizer. Every variant's layers share those weights, and take
turns in Megatron's own `train_step`.
"""

import argparse
import contextlib
import itertools
import math
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from megatron_ext import Edit
from megatron_ext.training import main as launch

from . import timing

COMMON = """
--dirgeo-site none --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
--attention-dropout 0 --hidden-dropout 0 --lr 1e-5 --lr-decay-style constant --train-iters 1000
--eval-iters 0 --eval-interval 1000 --mock-data --tokenizer-type NullTokenizer --num-workers 0
--attention-backend fused --max-position-embeddings 2048
"""
_LARGE = "--seq-length 2048 --vocab-size 50304 --global-batch-size 16 --bf16"
SHAPES = {
    "tiny": "--num-layers 2 --hidden-size 128 --num-attention-heads 2 --seq-length 64 --vocab-size 128 "
    "--micro-batch-size 2 --global-batch-size 4 --bf16",
    # A small vocabulary, so that the output layer does not dilute the cost.
    "cpu": "--num-layers 4 --hidden-size 384 --num-attention-heads 6 --seq-length 512 --vocab-size 1024 "
    "--micro-batch-size 4 --global-batch-size 4",
    # The recipe's micro-batch where it fits in 80 GB beside an unsharded optimizer. With a small one, the GPU
    # waits for the host, and the time says little about the kernels.
    "1.4B": f"--num-layers 24 --hidden-size 2048 --num-attention-heads 16 --micro-batch-size 4 {_LARGE}",
    "2.7B": f"--num-layers 32 --hidden-size 2560 --num-attention-heads 20 --micro-batch-size 2 {_LARGE}",
}
EDITS = {
    "none": Edit("none"),
    "value-full": Edit("value-full"),
    "value-exclude-self": Edit("value-exclude-self"),
    "value-exclude-self, joint": Edit("value-exclude-self", scope="joint"),
    "residual-attn": Edit("residual-attn"),
    "residual-mlp": Edit("residual-mlp"),
}
LAYER, STEP = "one layer", "training step"


def main() -> None:
    parser = timing.argument_parser(__doc__, rounds=15)
    parser.add_argument("--shape", choices=SHAPES, help="default: cpu, or both large ones on a GPU")
    options = parser.parse_args()
    if options.shape is None and options.device == "cuda":
        for shape in ("1.4B", "2.7B"):  # Megatron starts once a process
            subprocess.run([sys.executable, "-m", __spec__.name, *sys.argv[1:], "--shape", shape], check=True)
        return
    if options.device == "cpu" and torch.cuda.is_available():
        parser.error("Megatron uses any GPU that it sees. Set CUDA_VISIBLE_DEVICES= to time the CPU.")
    shape = options.shape or "cpu"
    flags = flags_of(shape)
    cases = measure(flags, options, [LAYER, STEP], with_stock=options.device == "cpu")
    timing.report(f"training-step-{shape}", cases, {"flags": " ".join(flags)}, options)


def flags_of(shape: str) -> list[str]:
    return [*COMMON.split(), *SHAPES[shape].split()]


def measure(
    flags: list[str],
    options: argparse.Namespace,
    names: Sequence[str],
    deadline: float = math.inf,
    with_stock: bool = False,
) -> dict[str, dict[str, timing.Timing]]:
    """Launch Megatron, and compare the edits in each of the named cases, `LAYER` and `STEP`."""
    from megatron_ext.compat import prepare_megatron

    prepare_megatron()
    from megatron.training.callbacks import Callback

    cases: dict[str, dict[str, timing.Timing]] = {}

    class Measure(Callback):
        def on_train_start(self, context: Any) -> None:
            variants = _variants(context.model[0], with_stock)
            for name in names:
                timed = {LAYER: _layer_call, STEP: _step_call}[name]
                calls = {variant: timed(context, layers) for variant, layers in variants.items()}
                cases[name] = timing.compare(name, calls, options, deadline)
            sys.exit()

    sys.argv[1:] = flags
    with open(os.devnull, "w") as quiet, contextlib.redirect_stdout(quiet):  # noqa: PTH123
        try:
            launch([Measure()])
        except SystemExit as stop:
            if stop.code:
                raise
    return cases


def _variants(wrapped: torch.nn.Module, with_stock: bool) -> dict[str, torch.nn.ModuleList]:
    from megatron.core.transformer.transformer_block import TransformerBlock
    from megatron.core.utils import unwrap_model
    from megatron.training import get_run_config
    from megatron.training.models.gpt import default_layer_spec

    from megatron_ext.mcore import add_edit

    model, stock = unwrap_model(wrapped), default_layer_spec(get_run_config().model, None)
    specs = {name: add_edit(stock, edit) for name, edit in EDITS.items()}
    if with_stock:
        specs["Megatron's local attention"] = stock
    variants = {}
    for name, spec in specs.items():
        variants[name] = TransformerBlock(model.config, spec, pg_collection=model.pg_collection).layers
        for path, parameter in model.decoder.layers.named_parameters():
            owner, _, attribute = path.rpartition(".")
            setattr(variants[name].get_submodule(owner), attribute, parameter)
    return variants


def _layer_call(context: Any, layers: torch.nn.ModuleList) -> Callable[[], None]:
    from megatron.core.utils import unwrap_model
    from megatron.training import get_args

    args, model = get_args(), unwrap_model(context.model[0])
    shape = args.seq_length, args.micro_batch_size, args.hidden_size
    stream, incoming = torch.randn(2, *shape, dtype=args.params_dtype).cuda()
    rotary = model.rotary_pos_emb(args.seq_length)

    def call() -> None:
        output, _ = layers[0](stream.detach().requires_grad_(), attention_mask=None, rotary_pos_emb=rotary)
        output.backward(incoming)

    return call


def _step_call(context: Any, layers: torch.nn.ModuleList) -> Callable[[], None]:
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.rerun_state_machine import RerunDataIterator
    from megatron.core.utils import unwrap_model
    from megatron.training import get_args, get_run_config
    from megatron.training.losses import build_loss_func
    from megatron.training.training import train_step

    from megatron_ext.training.step.forward import ForwardStep

    args, model = get_args(), unwrap_model(context.model[0])
    tokens, labels = torch.randint(args.vocab_size, (2, args.micro_batch_size, args.seq_length))
    positions = torch.arange(args.seq_length).repeat(args.micro_batch_size, 1)
    batch = {
        "tokens": tokens,
        "labels": labels,
        "loss_mask": torch.ones(tokens.shape),
        "position_ids": positions,
    }
    forward, data = ForwardStep(build_loss_func(get_run_config())), RerunDataIterator(itertools.repeat(batch))

    def call() -> None:
        model.decoder.layers = layers
        training = context.model, context.optimizer, context.scheduler
        train_step(forward, data, *training, model.config, get_forward_backward_func(), iteration=0)

    return call


if __name__ == "__main__":
    main()
