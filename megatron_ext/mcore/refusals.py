"""Check a layer's config: refuse what would skip or corrupt the edit, and say when it will be slow.

The refused settings are in `settings/table.py`.
"""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.transformer_config import TransformerConfig

from .. import log
from ..compat import MEGATRON_VERSION, is_pinned
from ..errors import Refusal, refuse_all
from ..geometry.dispatch import why_not_triton
from ..geometry.edit import VALUE_EXCLUDE_SELF, VALUE_SITES, Edit
from ..settings.hybrids import delta_net_layers
from ..settings.table import ROWS, uses_te_attention, value_name


def check_supported(config: TransformerConfig, edit: Edit) -> None:
    has_no_attention = set(edit.layer_indices(config.num_layers)) <= set(delta_net_layers(vars(config)))
    reaches_no_layer = Refusal(
        has_no_attention and edit.value_site,
        f"{edit.value_site} cannot be applied, because all the selected layers have linear attention (a "
        f"delta net). The edit is {edit}",
        "Choose layers that have softmax attention",
    )
    refuse_all([reaches_no_layer, *config_refusals(config, edit)])


def config_refusals(config: TransformerConfig, edit: Edit) -> Iterator[Refusal]:
    yield Refusal(
        edit.is_for_analysis_only,
        "You cannot train with drop-diagonal or with an edit of only some heads. They are for analysis",
        "Use them with `apply_edit`",
    )
    yield Refusal(
        config.cuda_graph_impl == "transformer_engine" and not uses_te_attention(config),
        "--cuda-graph-impl transformer_engine replays torch's attention with an empty mask, so tokens would "
        "see later tokens",
        "Use Transformer Engine's attention, or --cuda-graph-impl local",
    )
    yield Refusal(
        edit.value_site == VALUE_EXCLUDE_SELF and getattr(config, "hybrid_context_parallel", False),
        "value-exclude-self cannot run with --hybrid-context-parallel (a flag of Megatron 0.20 and older)",
        "Turn it off, or choose another site",
    )
    yield Refusal(
        _has_fp8_ring(config),
        "Transformer Engine's FP8 attention has wrong gradients under --cp-comm-type p2p, the default",
        "Pass --cp-comm-type a2a or all_gather, or keep attention out of FP8",
    )
    yield from setting_refusals(config, edit)


def _has_fp8_ring(config: TransformerConfig) -> bool:
    """Return whether FP8 attention runs in a context-parallel ring, which gives wrong gradients.

    The ring never reads the gradients of the keys and values that the other ranks send.
    """
    in_fp8 = (config.fp8 or config.fp4) and (
        config.fp8_dot_product_attention or config.fp8_multi_head_attention
    )
    is_dynamic = any(getattr(config, f"{kind}_context_parallel", False) for kind in ("dynamic", "hybrid"))
    kinds = config.cp_comm_type if isinstance(config.cp_comm_type, list) else [config.cp_comm_type]
    has_ring = any("p2p" in (kind or "p2p") for kind in kinds)
    return bool(in_fp8 and (config.context_parallel_size > 1 or is_dynamic) and has_ring)


def check_latent_gradients(attention: Any, config: TransformerConfig) -> None:
    """Refuse latent attention where its gradients are wrong, in a release that `compat` does not fix."""
    if (projection := getattr(attention, "linear_kv_down_proj", None)) is None or is_pinned():
        return
    is_right = config.sequence_parallel and not isinstance(projection, ColumnParallelLinear)
    wrong_gradients = Refusal(
        config.tensor_model_parallel_size > 1 and not is_right,
        "Under tensor parallelism, this release of Megatron gives latent attention wrong gradients",
        f"Install megatron-core {MEGATRON_VERSION}, or use sequence parallelism on Transformer Engine",
    )
    refuse_all([wrong_gradients])


def setting_refusals(settings: Any, edit: Edit) -> Iterator[Refusal]:
    """Apply the table's conflicts to a `TransformerConfig`, or to the arguments that it is made from."""
    rows = [row for row in ROWS if row.conflicts and hasattr(settings, row.name)]  # older releases lack some
    for site, setting in product(edit.sites, rows):
        for conflict in (conflict for conflict in setting.conflicts if site in conflict.sites):
            value = getattr(settings, setting.name)
            yield Refusal(
                conflict.when(settings) if conflict.when else value not in setting.off,
                f"{site} cannot run with {setting.label(conflict, value_name(value))}: {conflict.reason}",
                f"{conflict.remedy}, or choose another site",
            )


def report_slow_passes(config: TransformerConfig, edit: Edit, fused_qkv: bool = False) -> None:
    """Say, once, if plain torch will run in place of the Triton kernels."""
    if edit.is_none and not fused_qkv:
        return
    device = torch.cuda.current_device() if torch.cuda.is_available() else "cpu"
    head_width = config.v_head_dim if config.multi_latent_attention else config.kv_channels
    for site in edit.sites:
        width = head_width if site in VALUE_SITES or edit.is_none else config.hidden_size
        if reason := why_not_triton(torch.empty(0, width, dtype=config.params_dtype, device=device)):
            _say_once(reason, on_gpu=device != "cpu")


@cache
def _say_once(reason: str, on_gpu: bool) -> None:
    say = log.warn if on_gpu else log.info
    say(f"the Triton kernels are not used, and the edit runs in plain torch: {reason}")
