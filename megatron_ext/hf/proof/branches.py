"""Find the two modules of a layer whose outputs are added to the residual stream.

Their outputs are replaced by random vectors, and the layer must return its input plus a multiple of each.
This test works for any weights. The multiples are harmless, since scaling an update scales its edit equally.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...families.common.edit_points import Branch, EditPoints
from ..carried.layer_edit import Arguments, stream_in, stream_out


class UnprovedError(Exception):
    """An edit point could not be proved. The message gives the reason, as a clause about the model."""


class LayerCall(NamedTuple):
    layer: nn.Module
    args: Arguments
    kwargs: dict[str, Any]


def agree(actual: Tensor, expected: Tensor) -> bool:
    """Return whether two tensors are equal in the first half of their digits."""
    has_tf32 = expected.is_cuda and expected.dtype == torch.float32
    limit = max(torch.finfo(torch.float16 if has_tf32 else expected.dtype).eps ** 0.5, 1e-4)
    actual, expected = actual.to(expected.device).float(), expected.float()
    return actual.shape == expected.shape and bool((actual - expected).norm() <= limit * expected.norm())


def prove_branches(calls: list[LayerCall], points: EditPoints) -> EditPoints:
    """Return `points` with the two branches, which must be at the same place in every layer."""
    found = [_Experiment(call, index, points).branches() for index, call in enumerate(calls)]
    attention = {pair[0] for index, pair in enumerate(found) if index not in points.recurrent}
    if len(attention) > 1 or len({mlp for _, mlp in found}) > 1:
        raise UnprovedError("its layers add to the residual stream at different places")
    return replace(points, attention_branch=attention.pop(), mlp_branch=found[0][1])


@dataclass
class _Trace:
    """The inputs and outputs of a layer's modules, in the order in which they occurred."""

    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    events: list[tuple[str, str]] = field(default_factory=list)
    result: Any = None

    def started_after(self, event: str, name: str) -> list[str]:
        later = self.events[self.events.index((event, name)) :]
        return [other for what, other in later if what == "start"]


class _Experiment:
    """Runs one layer alone on a random stream."""

    def __init__(self, call: LayerCall, index: int, points: EditPoints) -> None:
        self.call, self.index = call, index
        self.attention = None if index in points.recurrent else points.attention.partition(".")[0]
        self.modules = {
            name: module
            for name, module in call.layer.named_modules()
            if name and ("." not in name or isinstance(module, nn.Dropout))
        }
        like, generator = stream_in(call.args, call.kwargs), torch.Generator().manual_seed(0)
        # Tokens differ in size, so that a norm cannot be mistaken for a constant factor.
        sizes = 0.25 + 2 * torch.rand(3, *like.shape[:-1], 1, generator=generator)
        self.stream, *self.updates = (sizes * torch.randn(3, *like.shape, generator=generator)).to(like)

    def branches(self) -> tuple[Branch, Branch]:
        natural = self._run({})
        for ends in self._possible_ends(natural):
            trace = self._run(dict(zip(ends, self.updates, strict=True)))
            if (middle := self._stream_between(trace.result)) is None:
                continue
            start = next((name for name, x in trace.inputs.items() if torch.equal(x, self.stream)), None)
            later = (name for name in trace.started_after("end", ends[0]) if name in trace.inputs)
            second = next((name for name in later if agree(trace.inputs[name], middle)), None)
            if second is None and agree(trace.outputs[ends[1]], natural.outputs[ends[1]]):
                second = start  # the MLP runs beside attention, on the same stream
            if start and second:
                return Branch(start, ends[0]), Branch(second, ends[1])
        raise UnprovedError(
            "dirgeo expects a layer to add two outputs to the residual stream (attention's and the MLP's), "
            f"but layer {self.index} does something else"
        )

    def _possible_ends(self, trace: _Trace) -> Iterator[tuple[str, str]]:
        """Yield the pairs of modules that may end the two branches.

        The earliest modules come first, so that an update is taken before its dropout.
        """
        # Adapters wrap a linear layer and quantizers replace it, so it is never an end.
        ends = [name for name in trace.outputs if not isinstance(self.modules[name], nn.Linear | Conv1D)]
        firsts = trace.started_after("start", self.attention) if self.attention else ends
        for first in (name for name in ends if name in firsts):
            later = trace.started_after("end", first)
            yield from ((first, second) for second in ends if second in later)

    def _stream_between(self, result: Tensor) -> Tensor | None:
        """Return the stream after the first update, or None if the layer did not just add the two."""
        if result.shape != self.stream.shape:
            return None
        updates = torch.stack(self.updates, -1).cpu().double()
        added = result.cpu().double() - self.stream.cpu().double()
        gains = torch.linalg.lstsq(updates.flatten(0, -2), added.reshape(-1, 1).nan_to_num()).solution[:, 0]
        if gains.abs().min() < 1e-2 or not agree((updates @ gains), added.to(self.stream.dtype)):
            return None
        return self.stream + float(gains[0]) * self.updates[0]

    def _run(self, replaced: dict[str, Tensor]) -> _Trace:
        trace, stream, (layer, args, kwargs) = _Trace(), self.stream.clone(), self.call
        with ExitStack() as undo:
            for name, module in self.modules.items():
                before, after = (
                    partial(self._before, trace, name),
                    partial(self._after, trace, name, replaced),
                )
                undo.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                undo.enter_context(module.register_forward_hook(after))
            output = (
                layer(stream, *args[1:], **kwargs) if args else layer(**kwargs | {"hidden_states": stream})
            )
        if not torch.equal(stream, self.stream):
            raise UnprovedError(f"its layer {self.index} changes the residual stream in place")
        # A hook on a module that runs twice could not know which run belongs to the branch.
        for (_, name), count in Counter(trace.events).items():
            if count > 1:
                trace.inputs.pop(name, None)
                trace.outputs.pop(name, None)
        trace.result = stream_out(output)
        return trace

    def _is_like_stream(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.shape == self.stream.shape

    def _before(
        self, trace: _Trace, name: str, module: nn.Module, args: Arguments, kwargs: dict[str, Any]
    ) -> None:
        trace.events.append(("start", name))
        if self._is_like_stream(given := stream_in(args, kwargs)):
            trace.inputs[name] = given.to(self.stream, copy=True)

    def _after(
        self,
        trace: _Trace,
        name: str,
        replaced: dict[str, Tensor],
        module: nn.Module,
        args: Arguments,
        output: Any,
    ) -> Any:
        trace.events.append(("end", name))
        if not isinstance(output, Tensor | tuple) or not self._is_like_stream(made := stream_out(output)):
            return None
        trace.outputs[name] = made.clone()
        if name not in replaced:
            return None
        update = replaced[name].to(made, copy=True)
        return (update, *output[1:]) if isinstance(output, tuple) else update
