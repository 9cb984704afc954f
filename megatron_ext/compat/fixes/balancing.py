"""Fix the gradient of the experts' global balancing loss. `add_edit` applies this too."""

from typing import Any

import torch
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from ..patching import wrap


def keep_global_balancing_strength() -> None:
    """Give `global_aux_loss` the same gradient on any number of data-parallel ranks.

    Upstream: each rank divides its part of the loss by the tokens of all ranks, and the gradients are then
    averaged over the ranks too. So the balancing is weaker by their number.
    """

    @wrap(TopKRouter, "attach_and_log_load_balancing_loss")
    def attach(
        original: Any, self: Any, probs: Tensor, weight: float, loss: Tensor, name: str, *args: Any, **kw: Any
    ) -> Tensor:
        ranks = self.tp_dp_cp_group.size() // self.tp_cp_group.size()
        if name == "global_load_balancing_loss" and ranks > 1:
            if self.calculate_per_token_loss and torch.is_tensor(kw["valid_token_count"]):
                # With padding, the ranks have different numbers of tokens.
                kw["aux_loss_scale_reduce_groups"] = (self.tp_dp_cp_group,)
            else:
                # Scale only the gradient. The value stays, since the log sums it over the ranks.
                loss = loss.detach() + ranks * (loss - loss.detach())
        return original(self, probs, weight, loss, name, *args, **kw)


PATCHES = [keep_global_balancing_strength]
