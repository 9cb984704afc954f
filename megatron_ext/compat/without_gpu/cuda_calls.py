"""Let Megatron's own loop run with no GPU.

Megatron calls CUDA wherever it makes a tensor, seeds a generator or waits on a stream. Each function here
redirects one kind of call to the CPU. None of these patches is applied if CUDA is available.
"""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any

import torch
from megatron.core.models.common.embeddings.rope_utils import get_pos_emb_on_this_cp_rank
from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer.moe import token_dispatcher
from megatron.training import arguments, training

from ...versions import version_of
from .. import MEGATRON_VERSION
from ..patching import patch

CPU = torch.device("cpu")


def _returning(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def count_one_device() -> None:
    """Make the CPU look like one CUDA device.

    Upstream: Megatron builds its process groups only if it counts a device, and asserts that CUDA is there.
    """
    patch(
        torch.cuda,
        device_count=_returning(1),
        # The deepspeed launcher makes torch derive this from device_count().
        is_available=_returning(False),
        current_device=_returning(CPU),
        set_device=_returning(None),
        synchronize=_returning(None),
    )
    patch(training, initialize_megatron=partial(training.initialize_megatron, allow_no_cuda=True))


def report_an_architecture() -> None:
    """Report Blackwell (10), since earlier GPUs must set CUDA_DEVICE_MAX_CONNECTIONS.

    Upstream: with tensor parallelism, Megatron asks the GPU for its architecture.
    """
    patch(arguments, get_device_arch_version=_returning(10))


def keep_tensors_on_the_cpu() -> None:
    """Make every tensor on the CPU.

    Upstream: Megatron writes `device="cuda"` and `.cuda()`, pins memory, and knows dtypes as torch.cuda.*.
    """

    def redirected(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        @wraps(factory)
        def make(*args: Any, **kwargs: Any) -> torch.Tensor:
            if str(kwargs.get("device")).startswith("cuda"):
                kwargs["device"] = CPU
            kwargs.pop("pin_memory", None)
            return factory(*args, **kwargs)

        return make

    def cuda_type_name(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = real_type(tensor, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    # torch caches its list of tensor factories on first use, so fill that cache before patching. If the list
    # held the wrappers, `with torch.device` would miss the real factories.
    with torch.device("meta"):
        torch.empty(0)
    real_type = torch.Tensor.type
    factories = ("tensor", "empty", "empty_like", "zeros", "ones", "full", "arange", "rand")
    patch(torch, **{name: redirected(getattr(torch, name)) for name in factories})
    patch(torch.Tensor, cuda=lambda tensor, *args, **kwargs: tensor, type=cuda_type_name)


def share_the_generator() -> None:
    """Use the CPU's random generator in place of the CUDA generator.

    Upstream: the tensor-parallel RNG tracker and checkpoints swap the CUDA generator's state in and out.
    """

    def set_state(state: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        torch.set_rng_state(state)

    def get_state(*args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.get_rng_state()

    patch(torch.cuda, manual_seed=torch.default_generator.manual_seed)
    patch(torch.cuda, get_rng_state=get_state, set_rng_state=set_state)
    patch(torch.cuda.random, get_rng_state=get_state)
    patch(megatron_random, _set_cuda_rng_state=set_state)
    # With one generator this warning is expected, and would come with every dropout.
    logging.getLogger(megatron_random.__name__).addFilter(lambda record: "CPU RNG" not in record.getMessage())


class _Stream(torch.cpu.Stream):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def record_event(self, *args: Any) -> Any:
        return torch.cpu.Event()


def ignore_streams() -> None:
    """Replace CUDA streams by streams that do nothing, since work on a CPU is synchronous.

    Upstream: gradient buffers and the MoE dispatcher open CUDA streams.
    """
    patch(
        torch.cuda,
        Stream=_Stream,
        current_stream=_Stream,
        stream=_returning(nullcontext()),
        is_current_stream_capturing=_returning(False),
    )


def skip_compilation() -> None:
    """Run compiled functions eagerly.

    Upstream: Megatron's small fused functions take a minute and a half to compile, and need a C++ compiler.
    """
    torch.compiler.set_stance("force_eager")


def skip_rotary_cache() -> None:
    """Compute the rotary angles at each call.

    Upstream: their cache is keyed on a CUDA stream and device.
    """

    def compute(rotary: Any, length: int, offset: int, packed_seq: bool, cp_group: Any) -> Any:
        angles, scale = rotary._get_emb_and_scale(length, offset)
        group = rotary.cp_group if cp_group is None else cp_group
        # Under context parallelism a rank rotates its own positions. Packed sequences are cut later.
        if group is not None and group.size() > 1 and not packed_seq:
            angles = get_pos_emb_on_this_cp_rank(angles, 0, group)
        return angles, scale

    if str(version_of("megatron-core")).startswith(MEGATRON_VERSION):  # older ones have no such cache
        patch(RotaryEmbedding, _get_cached_emb=compute)


def convert_expert_splits() -> None:
    """Convert the split sizes of the all-to-all dispatcher to numpy arrays.

    Upstream: it converts them only if it finds them on a GPU.
    """

    def to_host(tensor: Any, as_numpy: bool = False, **kwargs: Any) -> Any:
        return tensor.numpy() if as_numpy and isinstance(tensor, torch.Tensor) else tensor

    patch(token_dispatcher, maybe_move_tensor_to_cpu=to_host)


PATCHES = [
    count_one_device,
    report_an_architecture,
    keep_tensors_on_the_cpu,
    share_the_generator,
    ignore_streams,
    skip_compilation,
    skip_rotary_cache,
    convert_expert_splits,
]
