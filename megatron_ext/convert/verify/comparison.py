"""Compare a Hugging Face model with a Megatron checkpoint, layer by layer, on the same tokens."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import psutil
import torch

from ...errors import DirgeoError
from ...families.common.architecture import Architecture
from .hugging_face_side import compare_stages
from .stages import TOLERANCE, DivergenceError, random_tokens, reaches_past_window

SKIP = "--no-verify skips the comparison."
# A layer in float32, its stored weights, its experts while they are stacked, and the two libraries.
BYTES_PER_PARAMETER, LIBRARY_BYTES = 10, 1.5e9
CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class Agreement:
    difference: float
    """The largest difference between the two models' float32 logits."""
    limit: float
    near_ties: int = 0
    """How often rounding changed a router's choice. Those tokens were given Megatron's experts."""
    notes: list[str] = field(default_factory=list)


class Verifier:
    """Runs Megatron in a process of its own, which sees no GPU and serves any number of comparisons.

    Megatron's CPU patches are process-wide, and so stay out of the caller's. The process starts with the
    `with` block, to do its imports while the caller works.
    """

    def __enter__(self) -> Self:
        self._log = tempfile.TemporaryFile("w+", errors="replace")
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.worker"],
            env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": _import_path()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.communicate()
        self._log.close()

    def run_megatron(self, request: dict[str, Any]) -> None:
        """Call `megatron_side.save_outputs(**request)`."""
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        if answer := self._process.stdout.readline():
            failure = json.loads(answer)
        elif (code := self._process.wait()) < 0:
            failure = f"it was ended by signal {-code}, perhaps for lack of memory"
        else:
            self._log.seek(0)
            failure = self._log.read().strip().rpartition("\n")[2]
        if failure is not None:
            raise DirgeoError(
                f"Megatron could not run the checkpoint: {failure}\nNothing was written. {SKIP}"
            )

    def compare(
        self,
        folder: Path,
        other: str | Path,
        model: Architecture,
        dtype: torch.dtype,
        ignored: Collection[str] = (),
    ) -> Agreement:
        """Run both in float32, on weights rounded to `dtype`, and raise an error if they disagree."""
        tokens, remedy = (
            random_tokens(model),
            f"Nothing was written. Please report this with the run's flags. {SKIP}",
        )
        with tempfile.TemporaryDirectory() as scratch:
            request = {"folder": str(folder.absolute()), "out": scratch, "tokens": tokens.tolist()}
            self.run_megatron({**request, "dtype": str(dtype).removeprefix("torch."), "ignored": [*ignored]})
            try:
                wanted, logits, near_ties = compare_stages(other, Path(scratch), tokens, model)
            except DivergenceError as error:
                raise DirgeoError(f"{error}\n{remedy}") from None
        difference, limit = (
            float((wanted - logits).abs().max()),
            TOLERANCE * max(1.0, float(wanted.abs().max())),
        )
        if not difference <= limit:
            raise DirgeoError(
                f"The logits differ by {difference:.1e}; the limit is {limit:.1e}. Each layer alone agrees, "
                "but the layers' rounding errors add up.\n"
                f"{remedy}"
            )
        unseen = model.window_size is not None and not reaches_past_window(model)
        notes = (
            [
                f"The attention window of {model.window_size:,} tokens is longer than the test input, so "
                "the window was not verified."
            ]
            if unseen
            else []
        )
        return Agreement(difference, limit, near_ties, notes)


def _import_path() -> str:
    """Make the worker run this copy of the package, whether or not it is installed."""
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[3])]))


@contextmanager
def verifying(verify: bool | Verifier, parameters: int) -> Iterator[Verifier | None]:
    """Yield the caller's verifier, a new one or None. Refuse if `parameters` would not fit in memory."""
    needed = parameters * BYTES_PER_PARAMETER + LIBRARY_BYTES
    if verify and needed > (available := available_memory()):
        raise DirgeoError(
            f"Verification takes about {needed / 1e9:.0f} GB of memory, and {available / 1e9:.0f} GB is "
            f"available. {SKIP}"
        )
    if verify is True:
        with Verifier() as verifier:
            yield verifier
    else:
        yield verify or None


def available_memory() -> int:
    limits = [psutil.virtual_memory().available]
    for path in CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(path.read_text()))
    return min(limits)
