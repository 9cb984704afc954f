"""Time variants of the same work against each other."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

SAMPLE_SECONDS = 0.02
"""A sample repeats a call until it lasts this long, so that the timer and the final wait do not count."""
SPARE_SECONDS = 2
"""The time that `compare` leaves for its caller before a deadline, beyond the time of one more round."""

Call = Callable[[], object]


@dataclass(frozen=True)
class Spread:
    """A median between its quartiles."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, samples: list[float]) -> "Spread":
        return cls(*statistics.quantiles(samples, n=4, method="inclusive"))

    def __format__(self, spec: str) -> str:
        return f"{self.median:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


@dataclass(frozen=True)
class Timing:
    milliseconds: Spread
    ratio: Spread
    """The ratio to the first variant, taken within each round, so that a machine's drift cancels."""
    peak_bytes: int | None
    """The most GPU memory that a call allocates beyond what was held before it."""
    rounds: int
    samples: tuple[float, ...] = ()
    """Each round's milliseconds."""

    def over(self, other: "Timing") -> Spread:
        """The ratio to another variant of the same comparison."""
        return _ratio(self.samples, other.samples)


def compare[Name](
    variants: Mapping[Name, Call],
    device: str,
    rounds: int,
    deadline: float = math.inf,
    progress: Callable[[float], None] = lambda done: None,
) -> dict[Name, Timing]:
    """Time each variant once per round, in shuffled order. The first one is the baseline.

    After two rounds it stops early if it must, to return before `time.monotonic()` reaches `deadline`.
    """
    on_gpu = device == "cuda"
    samples: dict[Name, list[float]] = {name: [] for name in variants}
    repeats = {name: _warm_up(call, on_gpu) for name, call in variants.items()}
    peaks = {name: peak_gpu_bytes(call) for name, call in variants.items() if on_gpu}
    shuffler, started = random.Random(0), time.monotonic()
    for done in range(rounds):
        now = time.monotonic()
        if done >= 2 and now + 2 * (now - started) / done + SPARE_SECONDS > deadline:
            break
        for name in shuffler.sample(list(variants), len(variants)):
            samples[name].append(1e3 * _seconds(variants[name], repeats[name], on_gpu))
        progress((done + 1) / rounds)
    baseline = next(iter(samples.values()))
    return {
        name: Timing(Spread.of(own), _ratio(own, baseline), peaks.get(name), len(own), tuple(own))
        for name, own in samples.items()
    }


def peak_gpu_bytes(call: Call) -> int:
    """The most that torch's allocator holds for `call` at once, the kernels' scratch space included."""
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - held


def _ratio(samples: Sequence[float], baseline: Sequence[float]) -> Spread:
    return Spread.of([a / b for a, b in zip(samples, baseline, strict=True)])


def _warm_up(call: Call, on_gpu: bool) -> int:
    """Get compilation and first allocations done; return how many calls make a sample."""
    _seconds(call, 2, on_gpu)
    return math.ceil(SAMPLE_SECONDS / _seconds(call, 1, on_gpu))


def _seconds(call: Call, repeats: int, on_gpu: bool) -> float:
    # With one thread, CPU time is the wall-clock time less what other processes took.
    clock = time.process_time if not on_gpu and torch.get_num_threads() == 1 else time.perf_counter
    wait = torch.cuda.synchronize if on_gpu else torch.cpu.synchronize
    wait()
    start = clock()
    for _ in range(repeats):
        call()
    wait()
    return (clock() - start) / repeats
