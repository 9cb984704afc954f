"""Build one Megatron layer on Transformer Engine (TE), and run it, for the benchmarks that count bytes.

Counts depend on shapes and not on the hardware. Without a GPU, run those benchmarks on the tests' stand-in
for TE's binary: `python -m tests.support.on_te -m benchmarks.traffic`.
"""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext import Edit
from megatron_ext.compat import prepare_megatron

HEADS, HEAD_DIM, LENGTH, BATCH = 8, 128, 32, 2
EDITS = {
    "`value-full`": Edit("value-full"),
    "`value-full`, joint": Edit("value-full", scope="joint"),
    "`value-exclude-self`": Edit("value-exclude-self"),
    "A residual site": Edit("residual-attn"),
}


@dataclass(frozen=True)
class Model:
    groups: int = HEADS
    rotary: bool = True
    packed: bool = False
    qk_norm: bool = False
    path: str = "plain"
    """As `--dirgeo-qkv-path` names it."""
    backend: str = "fused"
    cp_comm_type: str | None = None
    """Set where all the ranks share each sequence."""


MODELS = {
    "Multi-head": Model(),
    "Groups of 4": Model(groups=HEADS // 4),
    "Multi-head, QK-norm": Model(qk_norm=True),
    "Groups of 4, QK-norm": Model(groups=HEADS // 4, qk_norm=True),
    "No rotary": Model(rotary=False),
    "Packed": Model(packed=True),
}


@dataclass
class Layer:
    module: torch.nn.Module
    forward: Callable[[], Tensor]
    unit: int
    """W: the bytes of the layer's queries."""
    angles: Tensor | None


@cache
def start() -> None:
    prepare_megatron()
    from megatron.core import parallel_state
    from megatron.core.extensions.transformer_engine import HAVE_TE
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

    if not HAVE_TE:
        sys.exit(
            "This needs Transformer Engine. Without a GPU, run it through `python -m tests.support.on_te -m`."
        )
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    backend, ranks = "nccl" if torch.cuda.is_available() else "gloo", int(os.environ.get("WORLD_SIZE", "1"))
    if ranks > 1:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(context_parallel_size=ranks)
    model_parallel_cuda_manual_seed(0)


def build(model: Model, edit: Edit | None) -> Layer:
    """A Llama layer in bf16, and a norm for the next layer's. An edit of None is stock Megatron."""
    start()
    from megatron.core.models.common.embeddings import RotaryEmbedding
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.enums import AttnBackend
    from megatron.core.transformer.transformer_block import TransformerBlock
    from megatron.core.transformer.utils import set_attention_backend

    from megatron_ext.mcore import add_edit

    width, ranks, device = HEADS * HEAD_DIM, dist.get_world_size(), torch.cuda.current_device()
    config = TransformerConfig(
        num_layers=1,
        hidden_size=width,
        ffn_hidden_size=width * 11 // 4,
        num_attention_heads=HEADS,
        num_query_groups=model.groups,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        bias_activation_fusion=True,
        add_bias_linear=False,
        apply_rope_fusion=model.rotary,
        qk_layernorm=model.qk_norm,
        fused_single_qkv_rope=model.path == "megatron-fused",
        attention_dropout=0.0,
        hidden_dropout=0.0,
        attention_backend=AttnBackend[model.backend],
        context_parallel_size=ranks,
        cp_comm_type=model.cp_comm_type,
        perform_initialization=False,
        bf16=True,
        params_dtype=torch.bfloat16,
    )
    set_attention_backend(config)
    spec = get_gpt_layer_with_transformer_engine_spec(qk_layernorm=model.qk_norm)
    if edit is not None:
        spec = add_edit(spec, edit, fused_qkv=model.path == "fused")
    block = TransformerBlock(config, spec).to(device)
    for weight in block.parameters():
        torch.nn.init.constant_(weight, 1 / width)
    shape = (LENGTH * BATCH, 1, width) if model.packed else (LENGTH, BATCH, width)
    stream = torch.randn(shape, dtype=torch.bfloat16, device=device, requires_grad=True)
    bounds = torch.arange(BATCH + 1, dtype=torch.int32, device=device) * LENGTH * ranks
    packed = PackedSeqParams("thd", *[bounds] * 4, *[LENGTH * ranks] * 2) if model.packed else None
    embedding = RotaryEmbedding(HEAD_DIM, 1.0, cp_group=block.pg_collection.cp)
    rotary = embedding(LENGTH * ranks, packed_seq=model.packed) if model.rotary else None
    return Layer(
        block,
        lambda: block(stream, None, rotary_pos_emb=rotary, packed_seq_params=packed),
        stream.nbytes,
        rotary,
    )


def markdown_table(corner: str, cells: dict[str, dict[str, str]]) -> str:
    """As the docs show it. A test holds the two together."""
    columns = list(next(iter(cells.values())))
    rows = [
        f"| {' | '.join(row)} |"
        for row in ([corner, *columns], *([name, *row.values()] for name, row in cells.items()))
    ]
    return "\n".join([rows[0], "|---" * (1 + len(columns)) + "|", *rows[1:]])
