"""Let a run with --optimizer sgd resume.

To load a distributed checkpoint, Megatron first has the optimizer make its empty state. It gives SGD no
function for that, so such a run saves, and crashes when it is resumed.
"""

from typing import Any

import torch
from megatron.core.optimizer.optimizer import MegatronOptimizer

from ..patching import wrap


def install() -> None:
    @wrap(MegatronOptimizer, "__init__")
    def with_empty_state(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.init_state_fn is None and not self.config.use_distributed_optimizer:
            self.init_state_fn = _make_momentum


def _make_momentum(optimizer: Any, config: Any = None) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("momentum") else ():
            optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))
