"""Pretrain with an edit, on Megatron's own loop."""

import sys
import time
from collections.abc import Sequence
from typing import Any

from ..config_file import naming_places, with_configs, words_of
from ..errors import DirgeoError, debug_traceback
from ..redaction import redacted
from ..run_record import recording_faults


def main(callbacks: Sequence[Any] = ()) -> None:
    """Train as `sys.argv` says. `callbacks` are Megatron's, and run after dirgeo's own."""
    started = time.time()
    try:
        with recording_faults(sys.argv[1:], started):
            entries = with_configs(sys.argv[1:])
        with recording_faults(words := words_of(entries), started), naming_places(entries):
            from .cluster.cuda_connections import limit_connections
            from .cluster.triton_cache import use_local_triton_cache

            use_local_triton_cache()
            notes = limit_connections(words)  # before any import can start CUDA
            from ..compat import prepare_megatron, require_pinned_megatron
            from .checks.machine import require_importable_transformer_engine

            require_importable_transformer_engine()
            require_pinned_megatron()
            prepare_megatron()
            from .launch import launch

            launch(started, callbacks, notes)
    except DirgeoError as error:
        # Every rank prints the error, because the launcher kills the other ranks as soon as one exits.
        sys.exit(f"{debug_traceback(error)}dirgeo: {redacted(str(error))}")
    except KeyboardInterrupt as interrupt:
        print(f"{debug_traceback(interrupt)}dirgeo: interrupted", file=sys.stderr)
        sys.exit(130)
