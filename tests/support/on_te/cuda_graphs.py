"""A CPU stand-in for CUDA graphs, which is as strict as they are about what may be captured.

- A capture changes no memory. What it allocates is NaN until the first replay.
- A replay repeats the recorded operators on the same memory, with the same Python numbers, and runs no other
  Python.
- In a capture, the host may not wait for the GPU, read a tensor, or copy a list to the GPU.

It is stricter in one way: it takes every tensor to be on the GPU. It knows nothing of streams, memory pools
or random numbers.
"""

from collections import defaultdict
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
REFUSAL = "operation not permitted when stream is capturing"
WAITS = {
    torch.Tensor: ("tolist", "numpy", "cpu"),
    torch.cuda: ("synchronize",),
    torch.cpu.Event: ("synchronize", "query"),
}
capturing = None
"""The graph, while one is being captured and no kernel is running."""


class Graph:
    replays = 0
    """Of all graphs, so that a test can tell that they were used."""

    def __init__(self):
        self.calls, self.earlier_contents, self.allocated = [], {}, {}

    def record(self, function, args, kwargs):
        """Run it, since Python needs the shapes of its results."""
        inputs = tree_map(_pointer, (args, kwargs))
        for storage in (x.untyped_storage() for x in _tensors(inputs)):
            if storage not in self.allocated and storage not in self.earlier_contents:
                self.earlier_contents[storage] = storage.clone()
        result = function(*args, **kwargs)
        outputs = tree_map(_pointer, result)
        for x in _tensors(outputs):
            if x.untyped_storage() not in self.earlier_contents:
                self.allocated.setdefault(x.untyped_storage(), x)
        self.calls.append((function, inputs, outputs))
        return result

    def undo(self):
        for storage, contents in self.earlier_contents.items():
            storage.copy_(contents)
        for x in self.allocated.values():
            if x.is_floating_point():
                x.fill_(torch.nan)

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        for function, (args, kwargs), outputs in self.calls:
            results = tree_leaves(function(*args, **kwargs))
            for work in (x for x in results if isinstance(x, torch.ScriptObject)):
                work.wait()
            for old, new in zip(_tensors(outputs), _tensors(results), strict=True):
                if old.untyped_storage() is not new.untyped_storage():
                    old.copy_(new)

    def pool(self):
        return None

    def reset(self):
        self.calls = None

    def register_generator_state(self, generator):
        pass


def _pointer(x):
    """The same memory, whatever Python later does to the tensor's `.data` or its shape."""
    return x.data if isinstance(x, torch.Tensor) else x


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and not x._is_zerotensor()]


@contextmanager
def _capturing(graph):
    global capturing
    before, capturing = capturing, graph
    try:
        yield before
    finally:
        capturing = before


def launch(kernel, *args, **kwargs):
    """Run a stand-in for a compiled kernel. A graph holds it as one launch, whatever it does inside."""
    if capturing is None:
        return kernel(*args, **kwargs)
    with _capturing(None) as graph, _disable_current_modes():
        return graph.record(kernel, args, kwargs)


class _Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _waits(operator, args, kwargs):
            raise RuntimeError(f"{operator}: {REFUSAL}")
        is_bookkeeping = operator.is_view or torch.Tag.inplace_view in operator.tags
        if is_bookkeeping or operator.namespace == "profiler":
            return operator(*args, **kwargs)
        return capturing.record(operator, args, kwargs)


def _waits(operator, args, kwargs):
    """Whether the host needs a tensor's values: as the result, or for the result's shape."""
    if operator.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        is_masked_fill = len(args) > 2 and len(args[1]) == 1 and args[2].numel() == 1
        return not is_masked_fill and any(x is not None and x.dtype == torch.bool for x in args[1])
    needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
    return needs_values and kwargs.get("output_size") is None


def _refusing(owner, name, when=lambda **kwargs: True):
    original = getattr(owner, name)

    def call(*args, **kwargs):
        if capturing and when(**kwargs):
            raise RuntimeError(f"{name}: {REFUSAL}")
        return original(*args, **kwargs)

    return mock.patch.object(owner, name, call)


def _wait_unrecorded(work, wait=torch.distributed.Work.wait):
    """gloo ends a reduce-scatter with a copy, which belongs to the collective."""
    with _disable_current_modes():
        return wait(work)


@contextmanager
def capture(graph, *unused, **also_unused):
    with ExitStack() as stack:
        for owner, names in WAITS.items():
            for name in names:
                stack.enter_context(_refusing(owner, name))
        stack.enter_context(_refusing(torch, "tensor", lambda device=None, **others: device is not None))
        stack.enter_context(mock.patch.object(torch.distributed.Work, "wait", _wait_unrecorded))
        with _capturing(graph), _Recorder():
            yield
    graph.undo()


class Stream(torch.cpu.Stream):
    cuda_stream, device = 0, torch.device("cpu")

    def __init__(self, *args, **kwargs):
        super().__init__()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def __eq__(self, other):
        return isinstance(other, Stream)

    def __hash__(self):
        return 0

    def record_event(self, event=None):
        return event or torch.cpu.Event()


def cuda_graphs():
    """A context in which `torch.cuda` has the stand-in."""
    return mock.patch.multiple(
        torch.cuda,
        CUDAGraph=Graph,
        graph=capture,
        graph_pool_handle=lambda: None,
        is_current_stream_capturing=lambda: capturing is not None,
        **dict.fromkeys(("Stream", "current_stream", "default_stream"), Stream),
        stream=lambda stream: nullcontext(),
        set_stream=lambda stream: None,
    )


def _get_rng_state(device=None, clone=False, graph_safe=False):
    return torch.default_generator.clone_state() if graph_safe else torch.get_rng_state()


def _set_rng_state(state, device=None, graph_safe=False):
    torch.set_rng_state(state if torch.is_tensor(state) else state.get_state())


def install():
    """Let the launch script train under CUDA graphs. Call it in a rank that has Transformer Engine."""
    from megatron_ext.compat import prepare_megatron

    prepare_megatron()
    from megatron.core.models.common.embeddings import RotaryEmbedding
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer import cuda_graphs as megatron_graphs
    from transformer_engine.pytorch import distributed, graph, utils

    from megatron_ext.training.rules import features
    from tests.support.on_te import gpu

    features._without_gpu = lambda args: ()
    cuda_graphs().start()
    gpu.SHOWN_TO += ("megatron.core.rerun_state_machine",)  # it defers its checks only of CUDA tensors
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.cuda.memory_stats = lambda *args: defaultdict(int)
    RotaryEmbedding._get_cached_emb = cache(RotaryEmbedding._get_cached_emb)  # as on a GPU
    # There is no pool to give memory back to.
    utils.make_weak_ref = graph.make_weak_ref = megatron_graphs.make_weak_ref = lambda x: x
    for name in ("beginAllocateCurrentThreadToPool", "endAllocateToPool", "releasePool"):
        setattr(torch._C, f"_cuda_{name}", lambda device, pool: None)
    # The CPU's one generator has no state that a graph could hold.
    distributed.graph_safe_rng_available = graph.graph_safe_rng_available = lambda: False
    random._get_cuda_rng_state, random._set_cuda_rng_state = _get_rng_state, _set_rng_state
    megatron_graphs._ensure_generator_state_is_cudagraph_safe = lambda generator: generator
    random._CUDAGRAPH_NEEDS_GENERATOR_REGISTRATION = False
    torch.cuda.default_generators = dict.fromkeys([None, 0], torch.default_generator)
