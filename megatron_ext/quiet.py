"""Silence the warnings of other libraries that would mislead, or that dirgeo gives in its own words."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


def quiet_megatron() -> None:
    """Hide what Megatron's imports say of missing GPU libraries. The launch names its backend in one line."""
    missing = r"(Transformer Engine and )?Apex (is|are) not installed"
    warnings.filterwarnings("ignore", missing, UserWarning, r"megatron\.")


@contextmanager
def quiet_transformers() -> Iterator[None]:
    from transformers.utils import logging

    with ExitStack() as undo:
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            undo.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield
