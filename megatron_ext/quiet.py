"""Silence the warnings of other libraries that would mislead, or that dirgeo gives in its own words."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from logging import getLogger

_ON_IMPORT = (
    "(Transformer Engine and )?Apex (is|are) not installed",
    r"Only transformer-engine\S+ supports MoE experts, but your version is 0\.0\.0",
    "MimoModelConfig is experimental",  # a model of images and text, which dirgeo never builds
)


def quiet_megatron() -> None:
    """Hide Megatron's import warnings about a missing GPU or GPU library. A launch prints its backend."""
    warnings.filterwarnings("ignore", "|".join(_ON_IMPORT), UserWarning, r"megatron\.")
    getLogger("torch.utils.cpp_extension").addFilter(lambda line: "No CUDA runtime" not in line.getMessage())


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
