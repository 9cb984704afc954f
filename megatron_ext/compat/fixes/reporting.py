"""Report validation losses and divergence, which Megatron's callbacks omit. No result changes."""

from collections.abc import Callable, Mapping
from typing import Any

from megatron.core.rerun_state_machine import RerunMode, RerunStateMachine
from megatron.training import training

from ...errors import Diverged
from ..patching import wrap


def on_each_validation(listener: Callable[[Mapping[str, Any]], None]) -> None:
    """Call `listener` with the losses of each validation set.

    Upstream: `on_eval_end` comes once for all the sets, with the losses of the last one.
    """

    @wrap(training, "evaluate")
    def evaluate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if result[0] is not None and not kwargs.get("is_test"):
            listener(result[0])
        return result


def name_divergence() -> None:
    """Raise `Diverged` for a NaN under --rerun-mode disabled.

    Upstream: Megatron raises a bare `RuntimeError`, which only its text would tell from a fault.
    """

    @wrap(RerunStateMachine, "validate_result")
    def validate(
        original: Callable[..., None],
        machine: Any,
        result: Any,
        rejection_func: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        try:
            original(machine, result, rejection_func, *args, **kwargs)
        except RuntimeError as error:
            if machine.get_mode() != RerunMode.DISABLED or not rejection_func(result):
                raise
            raise Diverged(
                f"The run has diverged: {error}. Resume from the last checkpoint with a lower --lr."
            ) from error
