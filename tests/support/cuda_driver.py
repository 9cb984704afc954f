"""Run Triton's whole launch path without a GPU, over a stand-in for NVIDIA's driver library.

Triton's compiler, its Python and its C launcher are the real ones. The stand-in runs no kernel: it reports
what `cuLaunchKernelEx` was given. A library cannot be unloaded, so use this in a process of its own.
"""

import ctypes
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
import triton
from triton.backends.nvidia import driver as nvidia

SOURCE = Path(__file__).with_suffix(".c")
POINTER = ctypes.c_void_p
ON_LAUNCH = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint), POINTER, POINTER, ctypes.POINTER(POINTER))


@dataclass
class Launch:
    function: int
    """The handle of the machine code: one for each compiled kernel and device."""
    stream: int
    grid: tuple
    block: tuple
    shared_bytes: int
    parameters: list
    """The bytes of each, in the sizes that the kernel's PTX declares."""


def why_unavailable():
    if not shutil.which("cc"):
        return "needs a C compiler"
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return "NVIDIA's own driver is installed, and Triton would bind to that"


class StandInDriver:
    """Becomes Triton's driver, for an H100. `device` and `stream` play torch's current ones."""

    def __init__(self):
        if reason := why_unavailable():
            raise RuntimeError(f"The stand-in driver cannot be used: {reason}.")
        torch.cuda.is_available()  # torch looks for the driver once, and must not find this one
        library = _build()
        self.on_launch = POINTER.in_dll(ctypes.CDLL(str(library)), "on_launch")
        self.device, self.stream, self.parameter_sizes = 0, 1, {}
        triton.knobs.nvidia.libcuda_path = str(library.parent)
        triton.knobs.runtime.kernel_load_end_hook.add(self._read_parameter_sizes)
        driver = nvidia.CudaDriver()
        driver.get_device_capability = lambda device: (9, 0)
        driver.get_current_device = lambda: self.device
        driver.get_current_stream = lambda device: self.stream
        triton.runtime.driver.set_active(driver)

    @contextmanager
    def recording(self):
        """A list that gets a `Launch` for each kernel launched inside the block."""
        launches = []

        @ON_LAUNCH
        def record(sizes, stream, function, parameters):
            declared = enumerate(self.parameter_sizes[function])
            values = [ctypes.string_at(parameters[index], size) for index, size in declared]
            launches.append(Launch(function, stream, tuple(sizes[:3]), tuple(sizes[3:6]), sizes[6], values))

        self.on_launch.value = ctypes.cast(record, POINTER).value
        try:
            yield launches
        finally:
            self.on_launch.value = None

    def _read_parameter_sizes(self, module, function, name, files, digest):
        entry = re.search(r"\.entry \w+\((.*?)\)", Path(files[f"{name}.ptx"]).read_text(), re.DOTALL)[1]
        self.parameter_sizes[function] = [int(bits) // 8 for bits in re.findall(r"\.param \.\w(\d+)", entry)]


def _build():
    """Always in the same folder, since its path is in the key of what Triton links against it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dirgeo-tests")
    library = cache / f"cuda-driver-{hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]}/libcuda.so.1"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            draft, headers = Path(scratch, library.name), Path(nvidia.__file__).with_name("include")
            options = "-shared", "-fPIC", "-O2", f"-Wl,-soname,{library.name}", f"-I{headers}"
            subprocess.run(["cc", *options, SOURCE, "-o", draft], check=True)
            draft.replace(library)
    return library
