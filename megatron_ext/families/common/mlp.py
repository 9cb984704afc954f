"""Describe the MLP of a layer: a dense one, or a mixture of experts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from .architecture import Architecture
from .weights import Layout, Module

SHARED = "mlp.shared_experts"
ROUTER_STATE = EXPERT_BIAS, _QUANTILE_BIAS, _QUANTILE_BOUNDS = "expert_bias", "qb_beta", "qb_bin_bounds"
"""The router's buffers, which Megatron keeps in float32."""


@dataclass(frozen=True)
class DenseMLP:
    """A dense MLP, by the family's names. The defaults are Llama's."""

    norm: str = "post_attention_layernorm"
    up: str = "mlp.gate_proj mlp.up_proj"
    down: str = "mlp.down_proj"

    def modules(self, model: Architecture, layer: int) -> Iterator[Module]:
        yield self.norm_module(model)
        yield from _projections(model, "mlp", self.up, self.down, model.ffn_hidden_size)

    def norm_module(self, model: Architecture) -> Module:
        return Module.norm(model, "pre_mlp_layernorm", self.norm, fused_as="mlp.linear_fc1.layer_norm_")


@dataclass(frozen=True)
class ExpertMLP:
    """Routed and shared experts in the model's `moe_layers`, and `dense` in its other layers."""

    router: str = "mlp.gate"
    up: str = "mlp.experts.{expert}.gate_proj mlp.experts.{expert}.up_proj"
    down: str = "mlp.experts.{expert}.down_proj"
    shared: str = "mlp.shared_experts"
    dense: DenseMLP = DenseMLP()
    stacked: tuple[Layout, Layout] | None = None
    """If two tensors hold all experts: one expert's layout in each. This replaces `up` and `down`."""

    def modules(self, model: Architecture, layer: int) -> Iterator[Module]:
        if layer not in model.moe_layers:
            yield from self.dense.modules(model, layer)
            return
        assert model.num_experts and model.moe_ffn_hidden_size
        yield self.dense.norm_module(model)
        yield from self._router(model, model.num_experts)
        for expert in range(model.num_experts):
            yield from self._expert(model, expert, model.moe_ffn_hidden_size)
        if inner := model.moe_shared_expert_intermediate_size:
            up = f"{self.shared}.gate_proj {self.shared}.up_proj"
            yield from _projections(model, SHARED, up, f"{self.shared}.down_proj", inner)
        if model.moe_shared_expert_gate:
            shape, names = (1, model.hidden_size), ("gate_weight", "weight")
            yield Module(SHARED, f"{self.shared}_gate", shape, parameter=names)

    def _router(self, model: Architecture, experts: int) -> Iterator[Module]:
        name, scope = "mlp.router", model.moe_router_quantile_scope
        yield Module(name, self.router, (experts, model.hidden_size), model.mlp_bias)
        if model.moe_router_enable_expert_bias or scope == "global_batch":
            yield Module(name, self.router, (experts,), parameter=(EXPERT_BIAS, "e_score_correction_bias"))
        if scope:
            state, size = (_QUANTILE_BOUNDS, 2) if scope == "global_batch" else (_QUANTILE_BIAS, experts)
            yield Module(name, self.router, (size,), parameter=(state, state))

    def _expert(self, model: Architecture, expert: int, inner: int) -> Iterator[Module]:
        up, down = self.up.format(expert=expert), self.down.format(expert=expert)
        apart = _projections(model, "mlp.experts", up, down, inner, expert)
        if self.stacked is None:
            yield from apart
            return
        names = "gate_up_proj" if model.gated_linear_unit else "up_proj", "down_proj"
        for module, name, layout in zip(apart, names, self.stacked, strict=True):
            stored = replace(module, stored_as="mlp.experts", parameter=("weight", name), layout=layout)
            yield replace(stored, stored_bias=f"{name}_bias", is_stacked=True)


def _projections(
    model: Architecture, name: str, up: str, down: str, inner: int, expert: int | None = None
) -> Iterator[Module]:
    rows = inner * (1 + model.gated_linear_unit)  # the gate comes first
    up = up if model.gated_linear_unit else up.split()[-1]
    yield Module(f"{name}.linear_fc1", up, (rows, model.hidden_size), model.mlp_bias, expert)
    yield Module(f"{name}.linear_fc2", down, (model.hidden_size, inner), model.mlp_bias, expert)
