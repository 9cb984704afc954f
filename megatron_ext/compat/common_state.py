"""A save on several ranks crashes if its unsharded state holds a tensor: fp16's loss scale, or AdamW's step.

Megatron broadcasts that state to compare it between ranks, and has replaced torch's unpickling of tensors
with one that recent releases of torch refuse. The comparison is given lists. What is saved does not change.
"""

from typing import Any

import torch
from megatron.core.dist_checkpointing import validation
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace


def install() -> None:
    compare = validation._validate_common_state_dict

    def as_list(value: Any) -> Any:
        return value.tolist() if isinstance(value, torch.Tensor) else value

    validation._validate_common_state_dict = lambda state: compare(dict_list_map_outplace(as_list, state))
