"""Make gloo's transfers behave as NCCL's do, where Transformer Engine depends on it."""

from functools import cache
from types import SimpleNamespace

import torch.distributed as dist


def allow_waiting_twice():
    """TE's ring waits twice for each transfer. NCCL returns at once the second time, and gloo never."""
    from transformer_engine.pytorch.attention.dot_product_attention import context_parallel

    start = context_parallel.flash_attn_p2p_communicate

    def start_transfers(*args):
        return [SimpleNamespace(wait=cache(transfer.wait)) for transfer in start(*args)]

    context_parallel.flash_attn_p2p_communicate = start_transfers


def allow_a_barrier_on_the_cpu():
    """Dynamic context parallelism names the current device in a barrier, which takes only a GPU's number."""
    barrier = dist.barrier
    dist.barrier = lambda *args, device_ids=None, **kwargs: barrier(*args, **kwargs)
