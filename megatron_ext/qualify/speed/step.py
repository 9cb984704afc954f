"""Make the calls that time a Megatron layer and a training step, under each edit and in stock Megatron.

The launch script builds one model and its optimizer. Every variant's layers share those weights, and take
turns in Megatron's own `train_step`.
"""

import contextlib
import copy
import itertools
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ...compat import prepare_megatron
from ...geometry.edit import Edit
from ...training import main as launch
from .timing import Call

COMMON = """
--dirgeo-site none --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
--attention-dropout 0 --hidden-dropout 0 --lr 1e-5 --lr-decay-style constant --train-iters 1000
--eval-iters 0 --eval-interval 1000 --mock-data --tokenizer-type NullTokenizer --num-workers 0
--dirgeo-qkv-path plain --attention-backend fused --max-position-embeddings 8192
"""
_LARGE = "--seq-length 2048 --vocab-size 50304 --global-batch-size 16 --bf16"
_GROUPS_OF_4 = "--num-attention-heads 32 --group-query-attention --num-query-groups 8"
# A quarter of Llama 3 8B's layers and of its vocabulary, so that the output layer keeps its share of a step.
_8B = (
    f"--num-layers 8 --hidden-size 4096 --ffn-hidden-size 14336 {_GROUPS_OF_4} --seq-length 8192 "
    "--vocab-size 32000 --micro-batch-size 1 --global-batch-size 4 --bf16"
)
_1_4B = f"--num-layers 24 --hidden-size 2048 --num-attention-heads 16 {_LARGE}"
SHAPES = {
    "tiny": "--num-layers 2 --hidden-size 128 --num-attention-heads 2 --seq-length 64 --vocab-size 128 "
    "--micro-batch-size 2 --global-batch-size 4 --bf16",
    # A small vocabulary, so that the output layer does not dilute the cost.
    "cpu": "--num-layers 4 --hidden-size 384 --num-attention-heads 6 --seq-length 512 --vocab-size 1024 "
    "--micro-batch-size 4 --global-batch-size 4",
    # The recipe's micro-batch where it fits in 80 GB beside an unsharded optimizer. With a small one, the GPU
    # waits for the host, and the time says little about the kernels.
    "1.4B": f"{_1_4B} --micro-batch-size 4",
    "2.7B": f"--num-layers 32 --hidden-size 2560 --num-attention-heads 20 --micro-batch-size 2 {_LARGE}",
    "1.4B-one-sequence": f"{_1_4B} --micro-batch-size 1",
    "8B-layers": _8B,
    "8B-layers-qk-norm": f"{_8B} --qk-layernorm",
}
EDITS = {
    "none": Edit("none"),
    "value-full": Edit("value-full"),
    "value-exclude-self": Edit("value-exclude-self"),
    "value-exclude-self, joint": Edit("value-exclude-self", scope="joint"),
    "residual-attn": Edit("residual-attn"),
    "residual-mlp": Edit("residual-mlp"),
}


class Variant(NamedTuple):
    edit: str
    path: str | None
    """How q, k and v reach attention, as a value of `--dirgeo-qkv-path`. None in stock Megatron's layers."""

    def __str__(self) -> str:
        return f"{self.edit}, {self.path} path" if self.path else "stock Megatron"


STOCK = Variant("none", None)
MEGATRONS_FUSED_QKV = Variant("none", "megatron-fused")
EVERY_EDIT = (STOCK, *(Variant(name, path) for path in ("plain", "fused") for name in EDITS))


def flags_of(shape: str) -> list[str]:
    return [*COMMON.split(), *SHAPES[shape].split()]


def with_model[Outcome](flags: list[str], measure: Callable[[Any], Outcome]) -> Outcome:
    """Launch Megatron, give its callback's context to `measure` before step 1, and return the result."""
    prepare_megatron()
    from megatron.training.callbacks import Callback

    outcomes = []

    class Measure(Callback):
        def on_train_start(self, context: Any) -> None:
            outcomes.append(measure(context))
            sys.exit()

    sys.argv[1:] = flags
    with open(os.devnull, "w") as quiet, contextlib.redirect_stdout(quiet):  # noqa: PTH123
        try:
            launch([Measure()])
        except SystemExit as stop:
            if stop.code:
                raise
    return outcomes[0]


def variants(context: Any, wanted: Iterable[Variant] = EVERY_EDIT) -> dict[Variant, torch.nn.ModuleList]:
    """The layers of each wanted variant whose path can run here."""
    from megatron.core.transformer.transformer_block import TransformerBlock
    from megatron.core.utils import unwrap_model
    from megatron.training import get_run_config
    from megatron.training.models.gpt import default_layer_spec

    from ...mcore import add_edit
    from ...mcore.qkv.paths import FUSED, MEGATRON_FUSED, obstacle

    model, stock = unwrap_model(context.model[0]), default_layer_spec(get_run_config().model, None)
    built = {}
    for variant in wanted:
        if variant.path and obstacle(model.config, variant.path):
            continue
        config, spec = model.config, stock
        if variant.path == MEGATRON_FUSED:
            config = copy.copy(config)
            config.fused_single_qkv_rope = True
        if variant not in (STOCK, MEGATRONS_FUSED_QKV):
            spec = add_edit(stock, EDITS[variant.edit], fused_qkv=variant.path == FUSED)
        built[variant] = TransformerBlock(config, spec, pg_collection=model.pg_collection).layers
        for path, parameter in model.decoder.layers.named_parameters():
            owner, _, attribute = path.rpartition(".")
            setattr(built[variant].get_submodule(owner), attribute, parameter)
    return built


def step_flops() -> float:
    """Return the FLOPs of one step by Megatron's count, for the model that `with_model` has launched."""
    from megatron.training import get_args, get_run_config
    from megatron.training.training import num_floating_point_operations

    batch, length = get_args().global_batch_size, get_args().seq_length
    return float(num_floating_point_operations(get_run_config().model, batch, sequence_length=length))


def layer_call(context: Any, layers: torch.nn.ModuleList) -> Call:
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


def step_call(context: Any, layers: torch.nn.ModuleList) -> Call:
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.rerun_state_machine import RerunDataIterator
    from megatron.core.utils import unwrap_model
    from megatron.training import get_args, get_run_config
    from megatron.training.losses import build_loss_func
    from megatron.training.training import train_step

    from ...training.step.forward import ForwardStep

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
