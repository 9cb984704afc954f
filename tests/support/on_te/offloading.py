"""Let activation offloading run where the activations are on the CPU already.

Megatron and Transformer Engine offload only CUDA tensors. With that test lifted they make their real copies,
drop the originals and reload them. Copies finish at once, so a missing wait on a stream goes unseen.
"""

import torch


def offload_on_the_cpu(fine_grained):
    """Call it on a forked rank. Returns a list that grows by each tensor that is chosen to be offloaded."""
    chosen = []
    torch.Tensor.record_stream = lambda tensor, stream: None
    (_for_megatron if fine_grained else _for_transformer_engine)(chosen)
    return chosen


def _for_megatron(chosen):
    import os

    from megatron.core.activation_policy.offload.fine_grained_activation_offload import ChunkOffloadHandler
    from megatron.core.pipeline_parallel import utils
    from transformer_engine.pytorch import cpu_offload

    utils.set_ideal_affinity_for_current_gpu = lambda: None  # it asks NVIDIA's driver
    os.environ["NVTE_CPU_OFFLOAD_V1"], cpu_offload.NVTE_CPU_OFFLOAD_V1 = "1", True  # Megatron insists
    offload = ChunkOffloadHandler.offload

    def offload_and_note(handler, tensor, **options):
        chosen.append(tuple(tensor.shape))
        return offload(handler, tensor, **options)

    ChunkOffloadHandler.offload = offload_and_note
    ChunkOffloadHandler._can_manage_tensor_for_offload = staticmethod(_is_activation)


def _for_transformer_engine(chosen):
    from transformer_engine.pytorch.cpu_offload import OffloadableLayerState

    def choose(state, tensor):
        """TE's own rule, without its least size."""
        whole = tensor.is_contiguous() or getattr(tensor, "offload_base_tensor", False)
        if wanted := whole and _is_activation(tensor) and not getattr(tensor, "_TE_do_not_offload", False):
            chosen.append(tuple(tensor.shape))
        return wanted

    OffloadableLayerState._check_if_offload = choose


def _is_activation(tensor):
    return not isinstance(tensor, torch.nn.Parameter)
