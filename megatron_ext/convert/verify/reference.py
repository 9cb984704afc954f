"""Build one part of Megatron's own model from a checkpoint's settings, and load it with Megatron's loader.

It uses none of the families' tables. Import it after `prepare_megatron`, in a process that sees no GPU.
"""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Collection
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.activations import squared_relu
from megatron.core.dist_checkpointing.mapping import apply_factory_merges
from megatron.core.dist_checkpointing.state_dict_utils import load_preprocess
from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy
from megatron.core.dist_checkpointing.utils import add_prefix_for_sharding
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.hybrid.hybrid_block import HybridStack
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from megatron.training import checkpointing
from megatron.training.arguments import add_megatron_arguments
from megatron.training.models.gpt import GPTModelBuilder, GPTModelConfig
from megatron.training.models.hybrid import HybridModelBuilder, HybridModelConfig
from torch.nn import functional

from ...checkpoints.metadata import is_placeholder, read_common_state
from ...settings.hybrids import decoder_symbols, has_delta_net
from ...settings.retired import RETIRED
from ...settings.setting import Effect
from ...settings.table import SETTINGS
from ...training.model import (
    NO_QUERY_NORM,
    edited_block_spec,
    edited_stack_spec,
    model_config,
    put_edit,
    put_metadata,
)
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
# Megatron would import the code that these settings point to. The export refuses them too, but a checkpoint's
# files can disagree with each other.
_NAMING_CODE = ("spec", "fp8_quantizer_factory", "fp4_quantizer_factory")
_ACTIVATIONS = {f.__name__: f for f in (functional.gelu, functional.silu, squared_relu, quick_gelu)}


class Reference:
    """Makes models in float32 and eval mode, with their weights rounded to `dtype`."""

    def __init__(self, folder: Path, dtype: torch.dtype, ignored: Collection[str]) -> None:
        self.checkpoint, self.dtype = Checkpoint.read(folder), dtype
        saved = {**self.checkpoint.arguments, **(self.checkpoint.model_config.get("transformer") or {})}
        _start_one_rank()
        self.config = _model_config(self.checkpoint, saved, ignored)
        self.is_hybrid = isinstance(self.config, HybridModelConfig)
        self.spec = edited_stack_spec(self.config) if self.is_hybrid else edited_block_spec(self.config)
        self.layers = self.config.num_layers // (1 + self.is_hybrid)
        """In a `HybridModel`, a mixer and the MLP after it count as one."""

    def load(self, layer: int | None) -> Any:
        """Return a model that has only this layer, or for None only what is outside the layers."""
        builder = self._hybrid_builder(layer) if self.is_hybrid else self._gpt_builder(layer)
        groups, has_ends = ProcessGroupCollection.use_mpu_process_groups(), layer is None
        model = builder.build_model(groups, has_ends, has_ends).eval()
        _load_weights(model, self.checkpoint, self.dtype)
        return model

    def _gpt_builder(self, layer: int | None) -> GPTModelBuilder:
        specs = [spec if i == layer else ModuleSpec(_Absent) for i, spec in enumerate(self.spec.layer_specs)]
        self.config.transformer_layer_spec = replace(self.spec, layer_specs=specs)
        return GPTModelBuilder(self.config)

    def _hybrid_builder(self, layer: int | None) -> HybridModelBuilder:
        class OnlyThePair:
            """Builds only the chosen pair of layers. A stack has one spec per kind, and not per layer."""

            def __new__(cls, spec: ModuleSpec, layer_number: int, **rest: Any) -> Any:
                spec = spec if (layer_number - 1) // 2 == layer else ModuleSpec(_Absent)
                return build_module(spec, layer_number=layer_number, **rest)

        slots = {name: x for name, x in vars(self.spec.submodules).items() if isinstance(x, ModuleSpec)}
        layers = {name: ModuleSpec(OnlyThePair, params={"spec": spec}) for name, spec in slots.items()}
        # Not the edited stack, which would refuse a pair that the edit does not reach.
        stack = ModuleSpec(HybridStack, submodules=replace(self.spec.submodules, **layers))
        self.config.hybrid_stack_spec = stack
        return HybridModelBuilder(self.config)


class _Absent(torch.nn.Module):
    """Holds a layer's place, so that the others keep their numbers."""

    def __init__(self, layer_number: int, **unused: Any) -> None:
        super().__init__()
        self.layer_number = layer_number

    def forward(self, hidden_states: torch.Tensor, **unused: Any) -> tuple[torch.Tensor, None]:
        return hidden_states, None

    def sharded_state_dict(self, *unused: Any) -> dict[str, Any]:
        return {}


def _start_one_rank() -> None:
    if not dist.is_initialized():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        parallel_state.initialize_model_parallel()
        tensor_parallel.model_parallel_cuda_manual_seed(0)


def _model_config(checkpoint: Checkpoint, saved: dict[str, Any], ignored: Collection[str]) -> GPTModelConfig:
    def passes(name: str, value: Any) -> bool:
        """Return whether to keep a setting. Execution and logging settings are reset, unknown ones kept."""
        setting = SETTINGS.get(name) or RETIRED.get(name)
        is_reset = setting and setting.effect in (Effect.EXECUTION, Effect.BOOKKEEPING)
        if name in _NAMING_CODE:
            return False
        return not (is_reset or name in ignored or isinstance(value, dict) or is_placeholder(value))

    arguments = vars(add_megatron_arguments(ArgumentParser()).parse_args([]))
    arguments |= {name: value for name, value in saved.items() if passes(name, value)} | _ON_ONE_CPU
    if has_delta_net(arguments):  # these keep it from flash-linear-attention's kernels, which need a GPU
        arguments |= {"gdn_kernel_backend": "torch", "deterministic_mode": True}
    arguments["padded_vocab_size"] = embedding_entry(checkpoint).size[0]
    if symbols := decoder_symbols(arguments):  # without its pipeline stages and its prediction layers
        arguments |= {"hybrid_layer_pattern": symbols, "hybrid_override_pattern": None}
    config = model_config(Namespace(**arguments))
    # What a script set after the arguments had been turned into a config.
    names = {field.name for field in fields(config)} - {
        "vocab_size",
        "should_pad_vocab",
        "hybrid_layer_pattern",
    }
    # Setting a field that both configs have, such as latent attention's rotary base, sets the inner one.
    names -= {field.name for field in fields(config.transformer)}
    for name, value in checkpoint.model_config.items():
        if name in names and passes(name, value):
            setattr(config, name, value)
    _set_activation(config, saved)
    put_metadata(config, NO_QUERY_NORM, saved.get(NO_QUERY_NORM))
    put_edit(config, checkpoint.edit)
    return config


def _set_activation(config: GPTModelConfig, saved: dict[str, Any]) -> None:
    if isinstance(function := saved.get("activation_func"), dict):
        config.activation_func = _ACTIVATIONS[function["_target_"].rpartition(".")[2]]
    # Megatron's fused GELU is the tanh form, like Transformer Engine's GELU, so it can replace that one.
    fused = saved.get("bias_activation_fusion", saved.get("bias_gelu_fusion"))
    engine = saved.get("use_te_activation_func") or saved.get("use_transformer_engine_op_fuser")
    config.bias_activation_fusion = False
    if config.activation_func is functional.gelu and (fused or engine):
        if config.add_bias_linear:
            config.bias_activation_fusion = True
        else:
            config.activation_func = torch.nn.GELU(approximate="tanh")


def _load_weights(model: Any, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
    """Load only the tensors. `dist_checkpointing.load` takes the same steps, but unpickles other entries too.

    Megatron reads the index through an allow-list of its own.
    """
    content = read_common_state(checkpoint.folder, checkpoint.index).get("content_metadata") or {}
    if checkpoint.fsdp_prefix:  # it has a key for each layer, and for each half of a gated MLP
        content = {"non_homogeneous_layers": True, "singleton_local_shards": True}
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    wanted = model.sharded_state_dict(metadata={**content, "dp_cp_group": group})
    wanted = {name: value for name, value in wanted.items() if "_extra_state" not in name}
    if checkpoint.fsdp_prefix:
        add_prefix_for_sharding(wanted, checkpoint.fsdp_prefix)
    else:
        checkpointing.remap_sharded_state_dict_for_load([model], wanted, str(checkpoint.folder))
    keys = {name: entry.key for name, entry in wanted.items()}
    wanted, _, factories = load_preprocess(wanted)
    loaded = apply_factory_merges(TorchDistLoadShardedStrategy().load(wanted, checkpoint.folder), factories)
    missing = model.load_state_dict(loaded, strict=False).missing_keys
    assert all("_extra_state" in name for name in missing), missing
    entries, usual = checkpoint.index.state_dict_metadata, embedding_entry(checkpoint)
    for name, parameter in model.named_parameters():
        entry: Any = entries.get(keys[name], usual)
        if entry.properties.dtype == usual.properties.dtype:  # a conversion keeps the wider ones as they are
            parameter.data.copy_(parameter.data.to(dtype))
