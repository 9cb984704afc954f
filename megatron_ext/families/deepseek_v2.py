"""DeepSeek-V2: DeepSeek-V3's attention, with experts that are weighted by a softmax over all of them."""

from dataclasses import replace
from typing import Any

from . import deepseek_v3
from .common.architecture import Architecture
from .common.config_rules import ConfigRule, Entries, refuse
from .common.expert_rules import read_deepseek_experts, write_deepseek_experts
from .common.rotary_rules import ROTARY

_GREEDY, _BY_GROUP = "greedy", "group_limited_greedy"


def _write_experts(model: Architecture) -> Entries:
    method = _BY_GROUP if model.moe_router_group_topk else _GREEDY
    return {**write_deepseek_experts(model), "topk_method": method, "scoring_func": "softmax"}


def _read_experts(config: Any) -> Entries:
    if not (fields := read_deepseek_experts(config)):
        return {}
    if config.topk_method not in (_GREEDY, _BY_GROUP):
        refuse("topk_method", config.topk_method, f"{_GREEDY} and {_BY_GROUP} for this family")
    if config.topk_method == _BY_GROUP and config.topk_group < config.n_group:
        fields |= {"moe_router_num_groups": config.n_group, "moe_router_group_topk": config.topk_group}
        fields["moe_experts_in_group_score"] = 1
    return {**fields, "moe_router_pre_softmax": True}


FAMILY = replace(
    deepseek_v3.FAMILY,
    name="DeepSeek-V2",
    model_type="deepseek_v2",
    always={**deepseek_v3.FAMILY.always, "rotary_interleaved": True},
    rules=(ROTARY, deepseek_v3.QUERY, ConfigRule(_write_experts, _read_experts)),
    # transformers never reads `norm_topk_prob`, but DeepSeek's own code and vLLM do.
    required={"attention_bias": False, "mlp_bias": False, "norm_topk_prob": False},
    priority=-1,
)
