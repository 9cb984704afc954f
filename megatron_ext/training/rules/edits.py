"""Refuse an edit that would act nowhere or be skipped, and a QKV path that the model cannot take."""

from argparse import Namespace
from collections.abc import Iterator

from megatron.training.config import PretrainConfigContainer

from ...errors import DirgeoError, Refusal
from ...geometry.edit import RESIDUAL_MLP, Edit
from ...mcore.qkv.paths import AUTO
from ...mcore.refusals import config_refusals, setting_refusals
from ...settings.hybrids import layers_of_sites
from ..qkv_path import path_obstacle


def edit_rules(args: Namespace, edit: Edit, run: PretrainConfigContainer | None) -> Iterator[Refusal]:
    yield from config_refusals(run.model.transformer, edit) if run else setting_refusals(args, edit)
    if args.num_layers:
        yield from _reach_rules(args, edit)
    if run and args.dirgeo_qkv_path != AUTO:
        reason = path_obstacle(args, run, args.dirgeo_qkv_path)
        fault = f"--dirgeo-qkv-path {args.dirgeo_qkv_path} is not possible here: {reason}"
        yield Refusal(reason, fault, "Leave the flag out")


def _reach_rules(args: Namespace, edit: Edit) -> Iterator[Refusal]:
    """Refuse a site that acts in no layer. A pipeline stage sees too few layers to check that itself."""
    try:
        edit.layer_indices(args.num_layers)
    except DirgeoError as error:
        yield Refusal(True, str(error).removesuffix("."), "Change --dirgeo-layers")
        return
    for site, layers in layers_of_sites(vars(args), edit).items():
        part = "an MLP" if site == RESIDUAL_MLP else "softmax attention"
        yield Refusal(
            not layers,
            f"{site} cannot be applied to any layer that the edit {edit} selects in this hybrid model",
            "Indices in --dirgeo-layers start at 0, and count layers of every kind. Choose layers that "
            f"have {part}",
        )
