"""Peak memory, of a call's tensors or of a whole process."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import torch

from megatron_ext.qualify.speed.timing import peak_gpu_bytes


def peak_tensor_bytes(call: Callable[[], object], device: str) -> int:
    """The most that torch's allocator holds for `call` at once, the kernels' scratch space included."""
    if device == "cuda":
        return peak_gpu_bytes(call)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        call()
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


def peak_resident_mib(pid: int) -> int:
    """The kernel's own high-water mark of resident memory, so that no spike falls between two polls."""
    return _status_mib(pid, "VmHWM")


@contextmanager
def sampling_allocated_mib() -> Iterator[list[int]]:
    """Sample how far this process's anonymous memory has grown. The kernel keeps no high-water mark of it."""
    start, samples, done = _status_mib("self", "RssAnon"), [0], threading.Event()

    def sample() -> None:
        while not done.wait(0.01):
            samples.append(_status_mib("self", "RssAnon") - start)

    threading.Thread(target=sample).start()
    try:
        yield samples
    finally:
        done.set()


def _status_mib(pid: int | str, field: str) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) // 1024
