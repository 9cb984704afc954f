"""Megatron runs `make` for its dataset helper at every start, and exits if that fails.

The wheel has the helper built, and no Makefile.
"""

from pathlib import Path

from megatron.core.datasets import utils


def install() -> None:
    if not Path(utils.__file__).with_name("Makefile").exists():
        utils.compile_helpers = lambda: None
