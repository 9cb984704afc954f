"""Define the forward step, which Megatron leaves to the launch script."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from megatron.core.utils import StragglerDetector, get_attr_wrapped_model
from megatron.training import get_timers

from .batch import next_batch


class ForwardStep:
    def __init__(self, loss: Callable[..., Any]) -> None:
        self.loss = loss
        self.stragglers = StragglerDetector()

    def __call__(
        self, data: Iterator[dict[str, Any]] | None, model: Any, return_schedule_plan: bool = False
    ) -> tuple[Any, Callable[..., Any]]:
        timer = get_timers()("batch-generator", log_level=2)
        timer.start()
        with self.stragglers(bdata=True):
            batch = next_batch(
                data,
                get_attr_wrapped_model(model, "vp_stage"),
                get_attr_wrapped_model(model, "pg_collection"),
            )
        timer.stop()
        forward = model.build_schedule_plan if return_schedule_plan else model
        with self.stragglers:
            output = forward(
                batch.tokens,
                batch.position_ids,
                batch.attention_mask,
                labels=batch.labels,
                loss_mask=batch.loss_mask,
                packed_seq_params=batch.packed,
                padding_mask=batch.padding_mask,
            )
        return output, partial(self.loss, batch.loss_mask, model=model)
