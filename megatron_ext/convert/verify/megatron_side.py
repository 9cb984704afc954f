"""Run Megatron's model one layer at a time, and save what each stage computed. Streams are batch first."""

import gc
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from .reference import Reference
from .stages import EMBEDDING, HEAD, LENGTH, TOLERANCE, stage_file

ROUTER_PROBES, EXPERT_PROBES, NUDGES = 2048, 4, 64


@torch.no_grad()
def save_outputs(
    folder: str, out: str, tokens: list[list[int]], dtype: str, ignored: Collection[str]
) -> None:
    """Write each stage's file into the folder `out`."""

    def save(stage: int | str, outputs: dict[str, Tensor]) -> None:
        save_file({name: x.contiguous() for name, x in outputs.items()}, stage_file(Path(out), stage))
        gc.collect()  # the stage's model has reference cycles

    reference, ids = Reference(Path(folder), getattr(torch, dtype), ignored), torch.tensor(tokens)
    positions = torch.arange(ids.size(1)).expand_as(ids)
    stream = reference.load(None).embedding(ids, positions)
    save(EMBEDDING, {"stream": stream.transpose(0, 1)})
    for index in range(reference.layers):
        stream, of_experts = _run_layer(reference.load(index), ids, positions, stream)
        save(index, {"stream": stream.transpose(0, 1), **of_experts})
    last = slice(-LENGTH, None)  # the logits of a long sequence would take more memory than a layer
    logits = reference.load(None)(ids[:, last], positions[:, last], None, decoder_input=stream[last])
    save(HEAD, {"logits": logits})


def _run_layer(
    model: Any, ids: Tensor, positions: Tensor, stream: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    mlp, calls = [layer.mlp for layer in model.decoder.layers if hasattr(layer, "mlp")][-1], []
    if hasattr(mlp, "router"):
        mlp.router.register_forward_hook(lambda _, inputs, routed: calls.append((inputs[0], *routed)))
    model.set_input_tensor(stream)
    stream = model(ids, positions, None)
    if not calls:
        return stream, {}
    ((inputs, weights, chosen),) = calls
    by_token = (x.unflatten(0, inputs.shape[:2]).transpose(0, 1).flatten(0, 1) for x in (weights, chosen))
    outputs = dict(zip(("weights", "chosen"), by_token, strict=True))
    inputs = inputs.flatten(0, 1)[-ROUTER_PROBES:]
    # Tokens alone might never reach a rarely chosen expert, so each is also called directly.
    outputs["expert_inputs"] = inputs[-EXPERT_PROBES:].clone()
    called = (expert(outputs["expert_inputs"]) for expert in mlp.experts.local_experts)
    outputs["expert_outputs"] = torch.stack([x if bias is None else x + bias for x, bias in called])
    return stream, outputs | _probe_router(mlp.router, inputs)


def _probe_router(router: Any, real_inputs: Tensor) -> dict[str, Tensor]:
    """Route real and random inputs, and find for each the experts that rounding alone could add or remove.

    The random inputs lean toward each expert in turn, so that every expert is chosen and has close rivals.
    """
    generator, rows = torch.Generator().manual_seed(0), router.weight
    sizes = rows.norm(dim=-1, keepdim=True).clamp_min(1e-12)
    lean = (rows / sizes)[torch.arange(ROUTER_PROBES) % len(rows)]
    probes = (
        torch.randn(lean.shape, generator=generator)
        + 4 * torch.rand(len(lean), 1, generator=generator) * lean
    )
    inputs = torch.cat([real_inputs, probes / sizes.max()])
    logits = router.gating(inputs[:, None])
    weights, chosen = router.routing(logits)
    possible, certain = chosen.clone(), chosen.clone()
    step = TOLERANCE * logits.abs().amax(-1, keepdim=True).clamp_min(1)
    for _ in range(NUDGES):  # each nudge flips a given near tie one time in four
        nudged = router.routing(logits + step * torch.randn(logits.shape, generator=generator).sign())[1]
        possible, certain = possible | nudged, certain & nudged
    return {
        "probe_inputs": inputs,
        "probe_weights": weights,
        "probe_chosen": chosen,
        "probe_possible": possible,
        "probe_certain": certain,
    }
