"""Refuse the settings under which an edit would be skipped or wrong. They are in `settings/table.py`."""

from collections.abc import Iterator

from megatron.core.transformer.transformer_config import TransformerConfig

from ..errors import DirgeoError, Refusal, refuse_all
from ..geometry.edit import Edit
from ..settings.table import ROWS, uses_te_attention, value_name


def check_supported(config: TransformerConfig, edit: Edit) -> None:
    if edit.is_for_analysis_only:
        raise DirgeoError("drop-diagonal and chosen heads are for analysis. Use them with `apply_edit`.")
    edit.layer_indices(config.num_layers)
    if config.cuda_graph_impl == "transformer_engine" and not uses_te_attention(config):
        raise DirgeoError(
            "--cuda-graph-impl transformer_engine replays torch's attention with an empty mask, which shows "
            "it later tokens. Use Transformer Engine's attention, or --cuda-graph-impl local."
        )
    refuse_all(refusal for site in edit.sites for refusal in _refusals(config, site))


def _refusals(config: TransformerConfig, site: str) -> Iterator[Refusal]:
    for setting in ROWS:
        for conflict in (conflict for conflict in setting.conflicts if site in conflict.sites):
            value = getattr(config, setting.name, None)
            yield Refusal(
                conflict.when(config) if conflict.when else value not in setting.off,
                f"{site} cannot run with {setting.label(conflict, value_name(value))}: {conflict.reason}",
                f"{conflict.remedy}, or choose another site",
            )
