"""Peak memory, of a call's tensors or of a whole process."""

from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

import torch


def peak_tensor_bytes(call: Callable[[], object], device: str) -> int:
    """The most that torch's allocator holds for `call` at once, the kernels' scratch space included."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - held
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        call()
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


def peak_resident_mib(pid: int) -> int:
    """The kernel's own high-water mark of resident memory, so that no spike falls between two polls."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) // 1024
