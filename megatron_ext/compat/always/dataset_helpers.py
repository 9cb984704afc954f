"""Skip Megatron's build of its dataset helper, which the wheel has built already.

Megatron runs `make` at every start and exits if that fails, but the wheel has no Makefile.
"""

from pathlib import Path

from megatron.core.datasets import utils

from ..patching import patch


def install() -> None:
    if not Path(utils.__file__).with_name("Makefile").exists():
        patch(utils, compile_helpers=lambda: None)
