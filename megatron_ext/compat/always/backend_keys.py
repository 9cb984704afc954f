"""Let each backend load the other's checkpoints. Megatron does so only for a plain dense layer.

Transformer Engine's norms ask for an `_extra_state` entry, which holds nothing but FP8 scaling history and
which torch's do not save. That includes the final norm, which is Transformer Engine's wherever it is
installed. Some norms also have two names: their own, and the one they have when fused into a linear layer.
"""

from dataclasses import replace
from typing import Any

from megatron.core.dist_checkpointing.dict_utils import dict_list_map_inplace
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.serialization import load_sharded_metadata
from megatron.training import checkpointing

from ..patching import wrap

FUSED_NAMES = {
    ".pre_mlp_layernorm.": ".mlp.linear_fc1.layer_norm_",
    ".q_layernorm.": ".linear_q_up_proj.layer_norm_",
    ".kv_layernorm.": ".linear_kv_up_proj.layer_norm_",
}


def install() -> None:
    @wrap(checkpointing, "remap_sharded_state_dict_for_load")
    def remap_both_ways(
        remap: Any, models: Any, request: Any, folder: str, sharded_strategy: Any = None
    ) -> None:
        remap(models, request, folder, sharded_strategy=sharded_strategy)
        stored = {entry.key for entry in load_sharded_metadata(folder, sharded_strategy).values()}
        dict_list_map_inplace(lambda entry: _as_stored(entry, stored), request)


def _as_stored(entry: Any, stored: set[str]) -> Any:
    if not isinstance(entry, ShardedObject | ShardedTensor) or entry.key in stored:
        return entry
    if isinstance(entry, ShardedObject) and entry.key.endswith("_extra_state"):
        return LocalNonpersistentObject(entry.data)  # the module keeps the state that it was built with
    for own, fused in FUSED_NAMES.items():
        for key in (entry.key.replace(own, fused), entry.key.replace(fused, own)):
            if key in stored:
                return replace(entry, key=key)
    return entry
