"""Encode batches in other processes, and hand the results back in order.

`multiprocessing.Pool` waits forever for a killed worker, and so does `ProcessPoolExecutor` if the worker dies
in the middle of a reply. Here each worker has its own socket, so when one process dies, the other reads an
end of file. Workers start from this module: they neither fork a threaded parent nor import its main script.
"""

import multiprocessing
import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any

from ..errors import DirgeoError, summarize
from .encoder import Encoded, Encoder, load_encoder
from .fast_encoding import OtherIdsError

# --workers counts the cores that are used, so each worker uses only one.
_ONE_THREAD = {
    "TOKENIZERS_PARALLELISM": "false",
    **dict.fromkeys(("RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
}


def load_quickly(name: str, append_eod: bool, special_tokens: bool, trust_remote_code: bool) -> Encoder:
    """Call `load_encoder` without importing torch, because that import takes seconds and 600 MB.

    The call runs in another process, because transformers cannot load a model after torch was hidden from it.
    """
    load = partial(load_encoder, name, append_eod, special_tokens, trust_remote_code)
    if trust_remote_code or "torch" in sys.modules:  # a tokenizer's own code may need torch
        return load()
    with closing(_Worker()) as worker:
        worker.send(pickle.dumps(_without_torch))
        worker.send(load)
        return worker.receive()


def _without_torch(load: Callable[[], Encoder]) -> Encoder:
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it would say that torch is missing
    return load()


def encode_in_order(
    encoder: Encoder, batches: Iterator[list[str]], workers: int
) -> Generator[Encoded, None, None]:
    """Encode the batches in worker processes, and yield the results in order.

    Each worker holds one batch at a time, which bounds memory. Closing the generator ends the workers.
    """
    with ExitStack() as stack:
        started = [(stack.enter_context(closing(_Worker())), batch) for batch in islice(batches, workers)]
        pickled_encoder = pickle.dumps(encoder.encode)
        for worker, _ in started:
            worker.send(pickled_encoder)
        for worker, batch in started:
            worker.send(batch)
        busy = deque(worker for worker, _ in started)
        for batch in batches:
            encoded = busy[0].receive()
            busy[0].send(batch)
            busy.rotate(-1)
            yield encoded
        yield from (worker.receive() for worker in busy)


class _Worker:
    def __init__(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                # The path holds the code of a tokenizer loaded with trust_remote_code.
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | _ONE_THREAD,
                process_group=0,  # Ctrl-C goes to the parent alone
            )

    def send(self, message: object) -> None:
        with self._reporting_death():
            self._connection.send(message)

    def receive(self) -> Any:
        with self._reporting_death():
            reply = self._connection.recv()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()

    @contextmanager
    def _reporting_death(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            raise DirgeoError(
                f"A tokenizer worker died (exit status {self._process.returncode}); nothing was written.\n"
                "If memory ran out, lower --workers or --max-document-chars."
            ) from None


def _serve(connection: Connection) -> None:
    """Receive a function, and then answer each message with its result or its error."""
    with suppress(EOFError, OSError):  # the parent has gone
        function = pickle.loads(connection.recv())
        while True:
            argument = connection.recv()
            try:
                reply = function(argument)
            except (DirgeoError, OtherIdsError) as error:
                reply = error
            except Exception as error:  # the tokenizers library raises the bare class
                reply = DirgeoError(f"The tokenizer failed: {summarize(error)}\nCheck it, or choose another.")
            connection.send(reply)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
