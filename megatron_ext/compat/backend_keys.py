"""Let Transformer Engine's layers load a checkpoint of the local backend. Megatron handles the reverse.

They ask for two things that such a checkpoint lacks. One is an `_extra_state` entry for each norm, which
holds nothing but FP8 scaling history. The other is the norm before experts under its own name, where the
local backend saves it under the name that it has when fused into a dense MLP.
"""

from dataclasses import replace
from typing import Any

from megatron.core.dist_checkpointing.dict_utils import dict_list_map_inplace
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.serialization import load_sharded_metadata
from megatron.training import checkpointing

OWN_NAME, FUSED_NAME = ".pre_mlp_layernorm.", ".mlp.linear_fc1.layer_norm_"


def install() -> None:
    remap = checkpointing.remap_sharded_state_dict_for_load

    def remap_both_ways(models: Any, request: Any, folder: str, sharded_strategy: Any = None) -> None:
        remap(models, request, folder, sharded_strategy=sharded_strategy)
        if models[0].config.transformer_impl != "local":
            stored = {entry.key for entry in load_sharded_metadata(folder, sharded_strategy).values()}
            dict_list_map_inplace(lambda entry: _as_stored(entry, stored), request)

    checkpointing.remap_sharded_state_dict_for_load = remap_both_ways


def _as_stored(entry: Any, stored: set[str]) -> Any:
    if not isinstance(entry, ShardedObject | ShardedTensor) or entry.key in stored:
        return entry
    if isinstance(entry, ShardedObject) and entry.key.endswith("_extra_state"):
        return LocalNonpersistentObject(entry.data)  # the module keeps the state that it was built with
    fused = entry.key.replace(OWN_NAME, FUSED_NAME)
    return replace(entry, key=fused) if fused in stored else entry
