"""Build Megatron's own model from a checkpoint's settings, and load it with Megatron's own loader.

It uses none of the families' tables. Import it after `prepare_megatron`, in a process that sees no GPU.
"""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.activations import squared_relu
from megatron.core.dist_checkpointing.layer_key_aliases import remap_sharded_state_dict_for_load
from megatron.core.dist_checkpointing.mapping import apply_factory_merges
from megatron.core.dist_checkpointing.state_dict_utils import load_preprocess
from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.training.argument_utils import gpt_config_from_args
from megatron.training.arguments import add_megatron_arguments
from megatron.training.models.gpt import GPTModelBuilder, GPTModelConfig
from safetensors.torch import save_file
from torch.nn import functional

from ...checkpoints.metadata import is_placeholder, read_common_state
from ...settings.setting import Effect
from ...settings.table import SETTINGS
from ...training.model import put_edit
from ..megatron.checkpoint import Checkpoint
from ..megatron.shard_reader import embedding_entry

_ON_ONE_CPU = {
    "transformer_impl": "local",
    "params_dtype": torch.float32,
    "use_cpu_initialization": True,
    "no_persist_layer_norm": True,
    "attention_dropout": 0.0,
    "hidden_dropout": 0.0,
    **dict.fromkeys(("perform_initialization", "overlap_p2p_comm", "gradient_accumulation_fusion"), False),
    **dict.fromkeys(("masked_softmax_fusion", "apply_rope_fusion", "bias_swiglu_fusion"), False),
    **dict.fromkeys(("use_te_activation_func", "use_transformer_engine_op_fuser"), False),
}
_ACTIVATIONS = {f.__name__: f for f in (functional.gelu, functional.silu, squared_relu, quick_gelu)}


def save_outputs(
    folder: str, out: str, tokens: list[list[int]], dtype: str, ignored: Collection[str]
) -> None:
    """Save the logits, and the stream before the first layer and after each one."""
    model = load_model(Path(folder), getattr(torch, dtype), ignored)
    streams = []
    model.embedding.register_forward_hook(lambda *call: streams.append(call[2]))
    for layer in model.decoder.layers:
        layer.register_forward_hook(lambda *call: streams.append(call[2][0]))
    ids = torch.tensor(tokens)
    with torch.no_grad():
        logits = model(ids, torch.arange(ids.size(1)).expand_as(ids), None)
    save_file(
        {"logits": logits.contiguous(), "streams": torch.stack(streams).transpose(1, 2).contiguous()}, out
    )


def load_model(folder: Path, dtype: torch.dtype = torch.float32, ignored: Collection[str] = ()) -> Any:
    """In float32 and eval mode, with its weights rounded to `dtype`."""
    checkpoint = Checkpoint.read(folder)
    saved = {**checkpoint.arguments, **(checkpoint.model_config.get("transformer") or {})}
    _start_one_rank()
    config = _model_config(checkpoint, saved, ignored)
    model = GPTModelBuilder(config).build_model(ProcessGroupCollection.use_mpu_process_groups()).eval()
    _load_weights(model, checkpoint)
    for parameter in model.parameters():
        parameter.data.copy_(parameter.data.to(dtype))
    return model


def _start_one_rank() -> None:
    if not dist.is_initialized():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        parallel_state.initialize_model_parallel()
        tensor_parallel.model_parallel_cuda_manual_seed(0)


def _model_config(checkpoint: Checkpoint, saved: dict[str, Any], ignored: Collection[str]) -> GPTModelConfig:
    def passes(name: str, value: Any) -> bool:
        """Only how the run was computed and logged is reset. Even an unknown setting reaches the model."""
        is_reset = (setting := SETTINGS.get(name)) and setting.effect in (
            Effect.EXECUTION,
            Effect.BOOKKEEPING,
        )
        return not (is_reset or name in ignored or isinstance(value, dict) or is_placeholder(value))

    arguments = vars(add_megatron_arguments(ArgumentParser()).parse_args([]))
    arguments |= {name: value for name, value in saved.items() if passes(name, value)} | _ON_ONE_CPU
    arguments["padded_vocab_size"] = embedding_entry(checkpoint).size[0]
    config = gpt_config_from_args(Namespace(**arguments))
    # What a script set after the arguments had been turned into a config.
    names = {field.name for field in fields(config)} - {"vocab_size", "should_pad_vocab"}
    for name, value in checkpoint.model_config.items():
        if name in names and passes(name, value):
            setattr(config, name, value)
    _set_activation(config, saved)
    if not checkpoint.edit.is_none:
        put_edit(config, checkpoint.edit)
    return config


def _set_activation(config: GPTModelConfig, saved: dict[str, Any]) -> None:
    if isinstance(function := saved.get("activation_func"), dict):
        config.activation_func = _ACTIVATIONS[function["_target_"].rpartition(".")[2]]
    # Megatron's fused GELU is the tanh form, and stands in for Transformer Engine's, which is too.
    fused = saved.get("bias_activation_fusion", saved.get("bias_gelu_fusion"))
    engine = saved.get("use_te_activation_func") or saved.get("use_transformer_engine_op_fuser")
    config.bias_activation_fusion = False
    if config.activation_func is functional.gelu and (fused or engine):
        if config.add_bias_linear:
            config.bias_activation_fusion = True
        else:
            config.activation_func = torch.nn.GELU(approximate="tanh")


def _load_weights(model: Any, checkpoint: Checkpoint) -> None:
    """The steps of `dist_checkpointing.load`, for tensors alone: it would unpickle the other entries.

    Megatron reads the index through an allow-list of its own.
    """
    content = read_common_state(checkpoint.folder, checkpoint.index).get("content_metadata") or {}
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    wanted = model.sharded_state_dict(metadata={**content, "dp_cp_group": group})
    wanted = {name: value for name, value in wanted.items() if "_extra_state" not in name}
    remap_sharded_state_dict_for_load([model], wanted, str(checkpoint.folder))
    wanted, _, factories = load_preprocess(wanted)
    loaded = apply_factory_merges(TorchDistLoadShardedStrategy().load(wanted, checkpoint.folder), factories)
    missing = model.load_state_dict(loaded, strict=False).missing_keys
    assert all("_extra_state" in name for name in missing), missing
