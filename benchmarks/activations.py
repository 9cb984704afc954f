"""Count the bytes that a layer on Transformer Engine saves for its backward pass, against stock Megatron's.

On several ranks, it counts under context parallelism. See `te_layer` for how to run it without a GPU.
"""

import argparse
import contextlib
import sys
from dataclasses import replace

import torch
from torch import Tensor

from megatron_ext import Edit

from .te_layer import EDITS, MODELS, Model, build, markdown_table, start
from .traffic import megatrons_kernels


def saved_bytes(model: Model, edit: Edit | None) -> int:
    """Whole storages, since a view keeps all of its storage alive. Weights do not count."""
    layer, storages = build(model, edit), {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with (
        torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
        megatrons_kernels(lambda _: None),
    ):
        layer.forward()
    weights = {weight.untyped_storage().data_ptr() for weight in layer.module.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


def ratios(models: dict[str, Model]) -> dict[str, dict[str, float]]:
    """By edit and model, against stock Megatron's layer, which has no edit and the plain path."""
    baseline = {name: saved_bytes(replace(model, path="plain"), None) for name, model in models.items()}
    return {
        title: {name: saved_bytes(model, edit) / baseline[name] for name, model in models.items()}
        for title, edit in EDITS.items()
        if not (
            edit.value_site == "value-exclude-self" and any(m.backend != "fused" for m in models.values())
        )
    }


def table(found: dict[str, dict[str, float]]) -> str:
    cells = {title: {name: f"{ratio:.3f}" for name, ratio in row.items()} for title, row in found.items()}
    return markdown_table("Saved, against stock Megatron", cells)


def models_for(ranks: int, backend: str = "fused", path: str = "fused") -> dict[str, Model]:
    models = MODELS
    if ranks > 1:
        models = {
            f"`{name}`": replace(MODELS["Groups of 4"], cp_comm_type=name)
            for name in ("p2p", "a2a", "all_gather")
        }
    if path == "megatron-fused":
        models = {name: model for name, model in models.items() if model.rotary and not model.packed}
    return {name: replace(model, backend=backend, path=path) for name, model in models.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attention-backend", choices=["fused", "flash"], default="fused")
    parser.add_argument("--qkv-path", choices=["fused", "megatron-fused", "plain"], default="fused")
    options = parser.parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        start()
        found = ratios(
            models_for(torch.distributed.get_world_size(), options.attention_backend, options.qkv_path)
        )
    if torch.distributed.get_rank() == 0:
        print(table(found))


if __name__ == "__main__":
    main()
