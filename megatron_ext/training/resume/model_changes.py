"""Warn when a flag changes the architecture of the checkpoint being loaded.

Megatron loads such weights without a message. This is a warning and not a refusal, because people change
some settings on purpose, for example to lengthen the context.
"""

from argparse import Namespace
from collections.abc import Iterator

from ...settings.setting import Effect
from ...settings.table import SETTINGS


def model_changes(saved: Namespace, args: Namespace, padded_vocab_size: int) -> Iterator[str]:
    """Describe each change. A setting that the checkpoint does not record is skipped."""
    if changed := [
        f"{name} from {value} to {getattr(args, name)}"
        for name, value in vars(saved).items()
        if getattr(args, name, value) != value and (row := SETTINGS.get(name))
        if row.effect is Effect.FUNCTION and (row.is_on(vars(saved)) or row.is_on(vars(args)))
    ]:
        yield (
            f"the flags change the checkpoint's {', '.join(changed)}. "
            "Unless that is meant, give the model flags that it was saved with."
        )
    if (rows := getattr(saved, "padded_vocab_size", None)) and rows < padded_vocab_size:
        yield (
            f"the padded vocabulary grows from {rows} to {padded_vocab_size}. The new rows are zeros, and "
            f"take part in the softmax. --padded-vocab-size {rows} keeps the checkpoint's."
        )
