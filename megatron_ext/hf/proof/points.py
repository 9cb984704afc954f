"""Find a model's layers and their attention, and prove that a value edit would act on that attention.

The comparisons are made one module at a time, on the same input, so that they also hold in 16 bits.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache, PreTrainedModel
from transformers.masking_utils import eager_mask

from ...errors import summarize
from ...families.common.edit_points import EditPoints
from ...quiet import quiet_transformers
from ..carried.interface import IMPLEMENTATION, offer_watch, set_until
from ..carried.layer_edit import Arguments, stream_out
from ..carried.layers import cannot_edit, parts_of
from .branches import LayerCall, UnprovedError, agree, prove_branches

_SURVEY = "dirgeo_survey"
_LENGTH, _PADDING = 7, 2
# The tensors that attention may receive beside q, k, v and the mask. Any other tensor might change the
# weights only on a long input, as the indices of sparse attention do.
_KNOWN_TENSORS = ("s_aux", "position_ids", "cache_position")


def prove_points(model: PreTrainedModel) -> EditPoints:
    """Return the edit points, with an obstacle for each kind of site (value, residual) that is not proved.

    Refuse the model if neither kind is proved.
    """
    with ExitStack() as undo:
        for context in (
            quiet_transformers(),
            torch.no_grad(),
            torch.autocast(model.device.type, enabled=False),
        ):
            undo.enter_context(context)
        for module in model.modules():
            set_until(undo, module, "training", False)
        try:
            with _running("on a few tokens"):
                probe = _Probe(model)
                points, layer_calls = probe.survey()
        except UnprovedError as error:
            raise cannot_edit(model.config, str(error)) from None
        try:
            with _running("with dirgeo's attention function"):
                probe.prove_attention(points)
        except UnprovedError as error:
            points = replace(points, value_obstacle=str(error))
        try:
            with _running("one layer at a time"), probe.attending_by("eager"):
                points = prove_branches(layer_calls, points)
        except UnprovedError as error:
            points = replace(points, residual_obstacle=str(error))
    if points.value_obstacle and points.residual_obstacle:
        raise cannot_edit(model.config, f"{points.value_obstacle}, and {points.residual_obstacle}")
    return points


@contextmanager
def _running(how: str) -> Iterator[None]:
    try:
        yield
    except (UnprovedError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the model's code can fail in any way
        cause = f"{type(error).__name__}: {summarize(error)}"
        raise UnprovedError(f"the model failed when dirgeo ran it {how} ({cause})") from error


def _report_call(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    if report := getattr(module, _SURVEY, None):
        report(module, query, kwargs)
    return value.new_zeros(len(query), query.size(2), query.size(1), value.size(-1)), None


AttentionInterface.register(_SURVEY, _report_call)
AttentionMaskInterface.register(_SURVEY, eager_mask)


class _Probe:
    """Runs a model on two rows of tokens, one of them padded."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.decoder, self.path = _find_layers(model)
        self.config, self.layers = self.decoder.config, self.decoder.get_submodule(self.path)
        # A model with images builds the masks outside its decoder.
        self.outermost = model if model.can_generate() else self.decoder
        rows = min(self.config.vocab_size, 100)
        ids = torch.randint(rows, (2, _LENGTH + 1), generator=torch.Generator().manual_seed(0))
        self.ids, self.mask = ids.to(model.device), torch.ones_like(ids, device=model.device)
        self.mask[0, :_PADDING] = 0
        self.calls: dict[nn.Module, list[tuple[Tensor, dict[str, Any]]]] = {}

    @contextmanager
    def attending_by(self, implementation: str) -> Iterator[ExitStack]:
        with ExitStack() as undo:
            undo.callback(setattr, self.config, "_attn_implementation", self.config._attn_implementation)
            self.config._attn_implementation = implementation
            yield undo

    def survey(self) -> tuple[EditPoints, list[LayerCall]]:
        """Find the module of each layer that calls the attention interface, and how each layer is called."""
        layer_calls: list[LayerCall] = []
        with self.attending_by(_SURVEY) as undo:
            for module in self.layers.modules():
                set_until(undo, module, _SURVEY, lambda x, *call: self.calls.setdefault(x, []).append(call))
            for layer in self.layers:
                keep = layer.register_forward_pre_hook(
                    lambda *x: layer_calls.append(LayerCall(*x)), with_kwargs=True
                )
                undo.enter_context(keep)
            self.outermost(input_ids=self.ids, use_cache=False)
        if not self.calls:
            raise UnprovedError("its layers do not use transformers' attention interface")
        if [call.layer for call in layer_calls] != list(self.layers):
            raise UnprovedError("it does not run each of its layers once, and in order")
        for module in self.layers.modules():
            if getattr(module, "is_causal", None) is False:
                raise UnprovedError(f"its {type(module).__name__} is bidirectional or cross-attention")
        names = [[name for name, x in layer.named_modules() if x in self.calls] for layer in self.layers]
        if len({name for found in names for name in found}) > 1:
            raise UnprovedError("its attention is not at the same place in every layer")
        recurrent = tuple(index for index, found in enumerate(names) if not found)
        self._check_recurrent(recurrent)
        attention = next(found[0] for found in names if found)
        return EditPoints(self.path, attention, is_found=True, recurrent=recurrent), layer_calls

    def _check_recurrent(self, recurrent: tuple[int, ...]) -> None:
        """Check that each layer that never calls the attention interface is not an attention layer.

        Such an attention layer would be left unedited.
        """
        stated = (getattr(self.config, name, None) for name in ("layer_types", "layers_block_type"))
        kinds = next(filter(None, stated), [None] * len(self.layers))
        attending = {kind for index, kind in enumerate(kinds) if index not in recurrent}
        for index in recurrent:
            if kinds[index] in attending or any(
                hasattr(x, "is_causal") for x in self.layers[index].modules()
            ):
                raise UnprovedError(f"its layer {index} does not use transformers' attention interface")

    def prove_attention(self, points: EditPoints) -> None:
        """Show that dirgeo's attention gives each module's own output, and finds each token's own value."""
        for calls in self.calls.values():
            self._check_calls(calls)
        stock: dict[nn.Module, list[Tensor]] = {module: [] for module in self.calls}
        with self.attending_by("eager") as undo:
            for module, outputs in stock.items():
                undo.enter_context(module.register_forward_hook(partial(_keep_output, outputs)))
            self._prompt_and_step()
        values: dict[nn.Module, list[Tensor]] = {module: [] for module in self.calls}
        with self.attending_by(IMPLEMENTATION) as undo:
            for module in self.calls:
                watch = partial(offer_watch, partial(_keep_value, values[module]))
                undo.enter_context(module.register_forward_pre_hook(watch, with_kwargs=True))
                undo.enter_context(module.register_forward_hook(partial(_follow_stock, stock[module])))
            self._prompt_and_step()
        for seen in values.values():
            if not seen:
                raise UnprovedError(
                    f"its {points.attention} does not pass keyword arguments on to the attention interface"
                )
            if len(seen[0]) != _LENGTH or not all(agree(x[-2], seen[0][-1]) for x in seen[1:]):
                raise UnprovedError("its attention does not have one value for each token, in their order")

    def _check_calls(self, calls: list[tuple[Tensor, dict[str, Any]]]) -> None:
        (query, kwargs), heads = calls[0], self.config.num_attention_heads
        if len(calls) > 1:
            raise UnprovedError("a layer attends more than once")
        if query.shape[:3] != (2, heads, _LENGTH + 1):
            raise UnprovedError(
                f"a layer's queries have an unexpected shape (dirgeo expects {heads} heads, as the config "
                "says, and one query per token)"
            )
        for name, value in kwargs.items():
            if isinstance(value, Tensor) and name not in _KNOWN_TENSORS:
                raise UnprovedError(f"its attention takes {name}, which dirgeo does not support")

    def _prompt_and_step(self) -> None:
        output = self.outermost(input_ids=self.ids[:, :-1], attention_mask=self.mask[:, :-1], use_cache=True)
        if cache := {name: x for name, x in output.items() if isinstance(x, Cache)}:
            self.outermost(input_ids=self.ids[:, -1:], attention_mask=self.mask, use_cache=True, **cache)


def _find_layers(model: PreTrainedModel) -> tuple[PreTrainedModel, str]:
    """Return the innermost text model that has the layers, and their place in it."""
    text = model.config.get_text_config()
    for part in reversed(parts_of(model)):
        if part.config.model_type == text.model_type:
            towers = {module for tower in parts_of(part)[1:] for module in tower.modules()}
            lists = {
                name: x
                for name, x in part.named_modules()
                if isinstance(x, nn.ModuleList) and x not in towers
            }
            sizes = {
                name: sum(map(torch.numel, found.parameters()))
                for name, found in lists.items()
                if len(found) == text.num_hidden_layers
            }
            if sizes:
                return part, max(sizes, key=sizes.__getitem__)
    raise UnprovedError(f"it has no list of the {text.num_hidden_layers} layers that its config specifies")


def _keep_output(outputs: list[Tensor], module: nn.Module, args: Arguments, output: Any) -> None:
    outputs.append(stream_out(output).clone())


def _keep_value(values: list[Tensor], query: Tensor, key: Tensor, value: Tensor, *unused: Any) -> None:
    values.append(value.clone())


def _follow_stock(outputs: list[Tensor], module: nn.Module, args: Arguments, output: Any) -> Any:
    """Compare with the stock output, then continue with it, so that rounding errors do not add up."""
    stock, real = outputs.pop(0), slice(_PADDING - _LENGTH, None)
    if not agree(stream_out(output)[:, real], stock[:, real]):
        raise UnprovedError("its attention computes something that dirgeo's attention does not")
    return (stock, *output[1:]) if isinstance(output, tuple) else stock
