"""Compute Megatron GPT's MLP, dense or a mixture of experts, with Megatron's activations and routers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN
from transformers.integrations import use_experts_implementation

from .configuration_megatron_gpt import MegatronGPTConfig

ROUTER_STATE = ["e_score_correction_bias", "qb_beta", "qb_bin_bounds"]
"""Megatron keeps these buffers in float32."""


def _soft_clamped(x: Tensor, bound: float | None) -> Tensor:
    return x if bound is None else (bound * (x.float() / bound).tanh()).to(x.dtype)


class MegatronGPTActivation(nn.Module):
    def __init__(self, config: MegatronGPTConfig) -> None:
        super().__init__()
        self.config, self.function = config, ACT2FN[config.hidden_act]

    def forward(self, x: Tensor, linear: Tensor | None = None) -> Tensor:
        """Apply the activation. In a gated MLP, `x` is the gate and `linear` the other half."""
        config, soft_bound = self.config, self.config.activation_func_tanh_clamp_scale
        if linear is None:
            return self.function(_soft_clamped(x, soft_bound))
        if soft_bound is not None:
            gate = _soft_clamped(x, soft_bound) * x.sigmoid()
            linear = _soft_clamped(linear, config.activation_func_tanh_clamp_scale_linear)
        elif (bound := config.activation_func_clamp_value) is not None:
            gate, linear = self.function(x.clamp(max=bound)), linear.clamp(-bound, bound)
        else:
            gate = self.function(x)
        return gate * (linear + config.glu_linear_offset if config.glu_linear_offset else linear)


class MegatronGPTMLP(nn.Module):
    def __init__(self, config: MegatronGPTConfig, inner: int) -> None:
        super().__init__()
        width, bias = config.hidden_size, config.mlp_bias
        self.gate_proj = nn.Linear(width, inner, bias) if config.gated_linear_unit else None
        self.up_proj = nn.Linear(width, inner, bias)
        self.down_proj = nn.Linear(inner, width, bias)
        self.act_fn = MegatronGPTActivation(config)

    def forward(self, hidden_states: Tensor) -> Tensor:
        if self.gate_proj is None:
            return self.down_proj(self.act_fn(self.up_proj(hidden_states)))
        return self.down_proj(self.act_fn(self.gate_proj(hidden_states), self.up_proj(hidden_states)))


class MegatronGPTRouter(nn.Module):
    e_score_correction_bias: Tensor | None
    qb_beta: Tensor | None

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config, count, scope = config, config.num_moe_experts, config.moe_router_quantile_scope
        self.weight = nn.Parameter(torch.zeros(count, config.hidden_size))
        self.bias = nn.Parameter(torch.zeros(count)) if config.mlp_bias else None
        is_global = scope == "global_batch"
        # The bounds do not route. They are kept so that Megatron can train the model further.
        sizes = count * (config.moe_router_enable_expert_bias or is_global), count * (scope == "micro_batch")
        for name, size in zip(ROUTER_STATE, (*sizes, 2 * is_global), strict=True):
            self.register_buffer(name, torch.zeros(size, dtype=torch.float32) if size else None)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's experts and their weights.

        It does not return transformers' usual triple of logits, weights and experts. If it did, vLLM would
        guess from the source code how it routes, and replace it with vLLM's own router.
        """
        config, top_k = self.config, self.config.num_experts_per_tok
        with torch.autocast(tokens.device.type, enabled=False):
            logits = functional.linear(tokens.float(), self.weight.float())
        logits = logits if self.bias is None else logits + self.bias
        is_softmax = config.moe_router_score_function == "softmax"
        if is_softmax:
            scores = logits.softmax(-1) if config.moe_router_pre_softmax else logits
        elif config.moe_router_score_function == "sigmoid":
            scores = logits.sigmoid()
        else:
            scores = functional.softplus(logits).sqrt()
        chosen = self._ranking(logits, scores).topk(top_k).indices
        weights = scores.gather(-1, chosen)
        if is_softmax and not config.moe_router_pre_softmax:
            weights = weights.softmax(-1)
        elif not is_softmax and top_k > 1:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return chosen, weights * (config.moe_router_topk_scaling_factor or 1)

    def _ranking(self, logits: Tensor, scores: Tensor) -> Tensor:
        """Return the scores that choose the experts. They may differ from the scores that weight them."""
        if self.qb_beta is not None:
            return logits - self.qb_beta
        if self.e_score_correction_bias is not None:
            scores = scores + self.e_score_correction_bias
        if not (kept := self.config.moe_router_group_topk):
            return scores
        groups = scores.unflatten(-1, (self.config.moe_router_num_groups, -1))
        group_scores = groups.topk(self.config.num_experts_per_tok // kept).values.sum(-1)
        is_kept = torch.zeros_like(group_scores, dtype=torch.bool).scatter(
            -1, group_scores.topk(kept).indices, True
        )
        return groups.masked_fill(~is_kept.unsqueeze(-1), -torch.inf).flatten(-2)


@use_experts_implementation
class _FusedExperts(nn.Module):
    """Holds the experts as transformers' grouped kernels take them. `forward` is the eager form."""

    has_gate: bool

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.num_experts, self.act_fn = config.num_moe_experts, MegatronGPTActivation(config)
        width, inner = config.hidden_size, config.moe_intermediate_size
        self.first = "gate_up_proj" if config.gated_linear_unit else "up_proj"
        shapes = {self.first: (inner * (1 + config.gated_linear_unit), width), "down_proj": (width, inner)}
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.empty(self.num_experts, *shape)))
            bias = nn.Parameter(torch.zeros(self.num_experts, shape[0])) if config.mlp_bias else None
            self.register_parameter(f"{name}_bias", bias)

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        return self.act_fn(*gate_up.chunk(2, -1))

    def _linear(self, name: str, expert: int, x: Tensor) -> Tensor:
        bias = getattr(self, f"{name}_bias")
        return functional.linear(x, getattr(self, name)[expert], None if bias is None else bias[expert])

    def forward(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        output = torch.zeros_like(tokens)
        for expert in chosen.unique().tolist():
            rows, slots = torch.where(chosen == expert)
            inner = self._linear(self.first, expert, tokens[rows])
            inner = self._apply_gate(inner) if self.has_gate else self.act_fn(inner)
            update = self._linear("down_proj", expert, inner) * weights[rows, slots, None]
            output.index_add_(0, rows, update.to(output.dtype))
        return output


class MegatronGPTExperts(_FusedExperts):
    def __init__(self, config: MegatronGPTConfig) -> None:
        super().__init__(config)
        # transformers' decorator has set these for the whole class.
        self.has_gate, self.has_bias = config.gated_linear_unit, config.mlp_bias
        self.weighs_input = config.moe_apply_probs_on_input

    def forward(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        if self.weighs_input:  # a token then has one expert
            tokens, weights = (tokens * weights).to(tokens.dtype), torch.ones_like(weights)
        return super().forward(tokens, chosen, weights)


class MegatronGPTMixture(nn.Module):
    def __init__(self, config: MegatronGPTConfig) -> None:
        super().__init__()
        self.gate, self.experts = MegatronGPTRouter(config), MegatronGPTExperts(config)
        shared, is_gated = config.moe_shared_expert_intermediate_size, config.moe_shared_expert_gate
        self.shared_experts = MegatronGPTMLP(config, shared) if shared else None
        self.shared_experts_gate = nn.Linear(config.hidden_size, 1, bias=False) if is_gated else None

    def forward(self, hidden_states: Tensor) -> Tensor:
        tokens = hidden_states.flatten(0, -2)
        # First, because vLLM's experts may overwrite their input.
        shared = None if self.shared_experts is None else self.shared_experts(tokens)
        if self.shared_experts_gate is not None:
            shared = shared * self.shared_experts_gate(tokens).sigmoid()
        chosen, weights = self.gate(tokens)
        routed = self.experts(tokens, chosen, weights)
        return (routed if shared is None else routed + shared).view_as(hidden_states)
