"""Compile the kernels that a call would launch, for a GPU that is not there, and read the machine code."""

import re
import subprocess
from dataclasses import dataclass
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction


@dataclass
class Compiled:
    name: str
    stack_bytes: int
    opcodes: list[str]

    def count(self, pattern):
        return sum(bool(re.fullmatch(pattern, opcode)) for opcode in self.opcodes)


def compile_launches(call, capability):
    """Triton specialises each kernel on the real arguments, as at a launch, and stops short of running it."""
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    driver.get_current_device.return_value = f"sm_{capability}"  # only a key to Triton's cache
    launch, kernels = JITFunction.run, []

    def compile_only(self, *args, warmup, **kwargs):
        kernels.append(launch(self, *args, warmup=True, **kwargs))

    with (
        mock.patch("triton.runtime.jit.driver", mock.Mock(active=driver)),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        call()
    return [_read(kernel) for kernel in kernels]


def _read(kernel):
    tools, binary = triton.knobs.nvidia, kernel.metadata_group[f"{kernel.name}.cubin"]
    usage = subprocess.check_output([tools.cuobjdump.path, "--dump-resource-usage", binary], text=True)
    code = subprocess.check_output([tools.nvdisasm.path, "--print-code", binary], text=True)
    stack = int(re.search(r"STACK:(\d+)", usage)[1])
    opcodes = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)", code)
    return Compiled(kernel.name, stack, opcodes)
