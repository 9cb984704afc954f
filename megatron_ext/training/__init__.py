"""Pretraining on Megatron's own loop."""

import sys
import time
from collections.abc import Sequence
from typing import Any

from ..geometry.errors import DirgeoError


def main(callbacks: Sequence[Any] = ()) -> None:
    """Train as `sys.argv` says. `callbacks` are Megatron's, and run after dirgeo's own."""
    started = time.time()
    try:
        from ..compat import prepare_megatron

        prepare_megatron()
        from .launch import launch

        launch(started, callbacks)
    except DirgeoError as error:
        # On every rank: the launcher kills the others as soon as one exits, so none can be left to print.
        sys.exit(f"dirgeo: {error}")
