"""Compare a Hugging Face model with a Megatron checkpoint, layer by layer, on the same tokens."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import psutil
import torch
from safetensors.torch import load_file
from torch import Tensor

from ...errors import DirgeoError
from ...families.common.architecture import Architecture
from ...hf import load_model
from ...hf.layers import layers_of

SEQUENCES, LENGTH = 3, 64
TOLERANCE = 1e-4
"""Of the largest value compared, or of 1 if that is smaller."""
SKIP = "--no-verify skips the comparison."
# A float32 copy, the stored weights while they are converted, and the two libraries.
BYTES_PER_PARAMETER, LIBRARY_BYTES = 6, 1.5e9
CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class Agreement:
    difference: float
    """The largest between the two models' float32 logits."""
    limit: float

    @property
    def notes(self) -> list[str]:
        """Only a mixture of experts can pass with a difference above the limit: see `_agrees`."""
        note = (
            f"One of {SEQUENCES} sequences differs by {self.difference:.1e}, and the others are within the "
            "limit. A near tie between two experts can do that."
        )
        return [note] if self.difference > self.limit else []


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
        """Call `reference.save_outputs(**request)`."""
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
        """Both run in float32, on weights rounded to `dtype`. Raises an error if they disagree."""
        shape = (SEQUENCES, min(LENGTH, model.max_position_embeddings))
        tokens = torch.randint(model.vocab_size, shape, generator=torch.Generator().manual_seed(0))
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "outputs.safetensors")
            request = {"folder": str(folder.absolute()), "out": str(path), "tokens": tokens.tolist()}
            self.run_megatron({**request, "dtype": str(dtype).removeprefix("torch."), "ignored": [*ignored]})
            expected = load_file(path)
            streams, logits = _hugging_face_outputs(other, tokens)
            routed, wanted = model.num_experts is not None, expected["logits"][..., : model.vocab_size]
            agreement = Agreement(float((wanted - logits).abs().max()), _limit(wanted))
            if _agrees(wanted, logits, routed):
                return agreement
            stages = [_agrees(*pair, routed) for pair in zip(expected["streams"], streams, strict=True)]
        names = ["the embedding", *(f"layer {layer} (from 0)" for layer in range(model.num_layers))]
        apart = (name for name, agrees in zip(names, stages, strict=True) if not agrees)
        raise DirgeoError(
            f"The logits differ by {agreement.difference:.1e}; the limit is {agreement.limit:.1e}. "
            f"They first diverge in {next(apart, 'the final norm or the output layer')}.\n"
            f"Nothing was written. Please report this with the run's flags. {SKIP}"
        )


def _import_path() -> str:
    """The worker must run this copy of the package, whether or not it is installed."""
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[3])]))


def _agrees(expected: Tensor, actual: Tensor, routed: bool) -> bool:
    by_sequence = (expected - actual).abs().flatten(1).amax(1)
    # Rounding can tip a near tie between two experts. That changes one sequence; a fault changes most.
    return float(by_sequence.median() if routed else by_sequence.max()) <= _limit(expected)


def _limit(expected: Tensor) -> float:
    return TOLERANCE * max(1.0, float(expected.abs().max()))


def _hugging_face_outputs(source: str | Path, tokens: Tensor) -> tuple[list[Tensor], Tensor]:
    """The stream before the first layer and after each one, and the logits."""
    model = load_model(source, torch.float32)
    layers = layers_of(model)
    streams: list[Tensor] = []
    layers[0].register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0]))
    for layer in layers:
        layer.register_forward_hook(lambda *call: streams.append(call[2]))
    with torch.no_grad():
        return streams, model(tokens, use_cache=False).logits


@contextmanager
def verifying(verify: bool | Verifier, parameters: int) -> Iterator[Verifier | None]:
    """The caller's verifier, a new one or None. Refuses a model that would not fit in memory."""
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
