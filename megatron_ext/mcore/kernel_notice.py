"""Tell the user, once, when an edit runs in plain torch and not in the Triton kernels."""

from functools import cache

import torch
from megatron.core.transformer.transformer_config import TransformerConfig

from ..geometry.dispatch import why_not_triton
from ..geometry.edit import VALUE_SITES, Edit


def report_slow_passes(config: TransformerConfig, edit: Edit) -> None:
    if edit.is_none:
        return
    device = torch.cuda.current_device() if torch.cuda.is_available() else "cpu"
    head_width = config.v_head_dim if config.multi_latent_attention else config.kv_channels
    for site in edit.sites:
        width = head_width if site in VALUE_SITES else config.hidden_size
        if reason := why_not_triton(torch.empty(0, width, dtype=config.params_dtype, device=device)):
            _say_once(reason, on_gpu=device != "cpu")


@cache
def _say_once(reason: str, on_gpu: bool) -> None:
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        start = "dirgeo: WARNING: the" if on_gpu else "dirgeo: the"
        print(f"{start} Triton kernels are not used, and the edit runs in plain torch: {reason}", flush=True)
