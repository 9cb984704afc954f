"""Serve the `Verifier` in another process. Each line of JSON is answered with null or with an error."""

import gc
import json
import os
import sys

from ...compat import prepare_megatron, require_pinned_megatron
from ...errors import summarize


def main() -> None:
    # Megatron prints to standard output, so the answers move to a copy of it.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    require_pinned_megatron()
    prepare_megatron()
    from .megatron_side import save_outputs

    for line in sys.stdin:
        failure = None
        try:
            save_outputs(**json.loads(line))
        except Exception as error:
            failure = f"{type(error).__name__}: {summarize(error)}"
        gc.collect()  # the caller is about to load its own copy of the model
        print(json.dumps(failure), file=answers, flush=True)


if __name__ == "__main__":
    main()
