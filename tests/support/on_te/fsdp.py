"""Let Megatron-FSDP and torch's FSDP2 run on CPU ranks, with their own buffers, hooks and checkpoints."""

import sys
from contextlib import nullcontext
from functools import partialmethod
from types import SimpleNamespace

import torch
from torch.distributed.device_mesh import DeviceMesh

from tests.support.on_te.cuda_graphs import Stream


class _AsDevice(type):
    def __call__(cls, *args):
        return torch.device("cpu") if str(args[0]).startswith("cuda") else torch.device(*args)

    def __instancecheck__(cls, value):
        return isinstance(value, torch.device)


class _TorchOnTheCpu:
    """`torch`, for the modules that spell out `torch.device("cuda", index)`."""

    device = _AsDevice("device", (), {})

    def __getattr__(self, name):
        return getattr(torch, name)


def install():
    """Call it in a rank, before the launch."""
    from megatron_ext.compat import prepare_megatron

    prepare_megatron()
    from megatron.core.distributed.fsdp.src.megatron_fsdp import param_and_grad_buffer
    from megatron.core.distributed.fsdp.src.megatron_fsdp.experimental import context

    from megatron_ext.training.rules import features

    features._without_gpu = lambda args: ()
    for name, module in list(sys.modules.items()):
        if name.startswith(("megatron.core.distributed.fsdp", "megatron.training.models.dist_utils")):
            module.torch = _TorchOnTheCpu()
    from_group = DeviceMesh.from_group
    DeviceMesh.from_group = lambda group, device_type, *args, **kwargs: from_group(
        group, "cpu", *args, **kwargs
    )
    torch.cuda.Stream = torch.cuda.current_stream = Stream
    torch.cuda.Event = lambda *args, **kwargs: torch.cpu.Event()
    context.FsdpContext.__init__ = partialmethod(
        context.FsdpContext.__init__, device=SimpleNamespace(type="cuda")
    )
    torch.cuda.MemPool = torch.cuda.use_mem_pool = lambda *args, **kwargs: nullcontext()
    # gloo has no sum that scales.
    for_gloo = param_and_grad_buffer.gradient_reduce_preprocessing
    param_and_grad_buffer.gradient_reduce_preprocessing = lambda grads, scale, config, group_size=None: (
        for_gloo(grads, scale, config, group_size=1)
    )
    torch.Tensor.record_stream = lambda tensor, stream: None
