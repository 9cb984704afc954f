"""Compare each backend's results and gradients with the dense fp64 reference."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch

from ...compat import prepare_megatron
from ...geometry.edit import (
    NONE,
    RESIDUAL_ATTN,
    RESIDUAL_MLP,
    SCOPES,
    VALUE_EXCLUDE_SELF,
    VALUE_FULL,
    Edit,
)
from ..stages import Checks, Context, Result, Status, Unavailable
from . import cases
from .cases import TORCH, TORCH_CUDNN, TRANSFORMER_ENGINE, Case

if TYPE_CHECKING:
    from ...mcore.selfcheck import Problem

SCALES = ((0.0, 1.0), (0.5, 1.5), (0.0, 0.0))
"""Pairs of parallel and perpendicular scale: the default, an invertible edit, and a non-invertible edit."""
ATTENTION_EDITS = [
    Edit(NONE),  # if this fails too, the fault is the backend's
    *(
        Edit(site, *scales, scope)
        for scales in SCALES
        for site in (VALUE_FULL, VALUE_EXCLUDE_SELF)
        for scope in SCOPES
    ),
]
RESIDUAL_EDITS = [Edit(site, *scales) for scales in SCALES for site in (RESIDUAL_ATTN, RESIDUAL_MLP)]
SIXTEEN_BITS = torch.bfloat16, torch.float16
WINDOW = 16


def doctor(context: Context) -> Checks:
    from ...training.checks.doctor import examine

    def check() -> Result:
        report = examine()
        rows = report["checks"]
        if wrong := [row for row in rows if row["problem"]]:
            first = "{site} on {backend} in {dtype}: {problem}".format(**wrong[0]).partition("\n")[0]
            return Result(Status.FAILED, f"{len(wrong)} of its {len(rows)} checks fail; the first is {first}")
        advice = [finding["name"] for finding in report["machine"] if finding["remedy"]]
        note = f"; run `dirgeo doctor` for advice on: {', '.join(advice)}" if advice else ""
        return Result(Status.PASSED, f"its {len(rows)} checks pass{note}", {"machine": report["machine"]})

    return {"dirgeo doctor": check}


def torch_attention(context: Context, dtype: str) -> Checks:
    prepare_megatron()
    return _eager_checks(Case(TORCH, context.device, getattr(torch, dtype), Edit(NONE)))


def cudnn_attention(context: Context, dtype: str) -> Checks:
    return _eager_checks(_cudnn_case(context, getattr(torch, dtype)))


def torch_attention_in_graphs(context: Context) -> Checks:
    _require_gpu(context)
    prepare_megatron()
    unedited = Case(TORCH, context.device, torch.bfloat16, Edit(NONE))
    return _graph_checks(unedited, (*SIXTEEN_BITS, torch.float32))


def cudnn_attention_in_graphs(context: Context) -> Checks:
    _require_gpu(context)
    return _graph_checks(_cudnn_case(context, torch.bfloat16), SIXTEEN_BITS)


def transformer_engine_without_cudnn(context: Context) -> Checks:
    """`value-full` on flash-attn, or on the unfused attention where flash-attn is absent or refuses."""
    if not has_transformer_engine():
        raise Unavailable("needs Transformer Engine")
    os.environ.update(NVTE_FLASH_ATTN="1", NVTE_FUSED_ATTN="0", NVTE_UNFUSED_ATTN="1")

    def check(case: Case) -> Result:
        return _judge(case, _short_errors(case, {"plain": {}, "windowed": {"window": WINDOW}}))

    checked = [
        Case(TRANSFORMER_ENGINE, context.device, dtype, edit)
        for dtype in (*SIXTEEN_BITS, torch.float32)
        for edit in ATTENTION_EDITS
        if edit.value_site == VALUE_FULL
    ]
    return {_name(case): partial(check, case) for case in checked}


def fused_qkv_path(context: Context) -> Checks:
    """Compare the fused QKV path with Megatron's plain path.

    The other stages compare the plain path with the reference.
    """
    if not has_transformer_engine():
        raise Unavailable("needs Transformer Engine")
    from ...mcore.qkv.paths import FUSED
    from ...mcore.qkv.selfcheck import Preparation, distance_from_plain

    def check(case: Case) -> Result:
        whole = _problem(case).head_dim
        layouts = {
            "rotary": (False, Preparation(whole)),
            "QK-norm": (False, Preparation(whole, has_norm=True)),
            "packed, half rotary": (True, Preparation(whole // 2)),
        }
        errors = {
            name: distance_from_plain(replace(_problem(case), packed=packed), preparation, case.edit, FUSED)
            for name, (packed, preparation) in layouts.items()
        }
        return _judge(case, errors)

    checked = [case for dtype in SIXTEEN_BITS for case in _edited(_cudnn_case(context, dtype))]
    return {_name(case): partial(check, case) for case in checked}


def _require_gpu(context: Context) -> None:
    if not context.on_gpu:
        raise Unavailable("needs a GPU")


def has_transformer_engine() -> bool:
    prepare_megatron()
    from megatron.core.extensions.transformer_engine import HAVE_TE

    return HAVE_TE


def _cudnn_case(context: Context, dtype: torch.dtype) -> Case:
    """Unedited attention on cuDNN: through Transformer Engine, or else through torch."""
    if has_transformer_engine():
        # As under --attention-backend fused.
        os.environ.update(NVTE_FLASH_ATTN="0", NVTE_FUSED_ATTN="1", NVTE_UNFUSED_ATTN="0")
        return Case(TRANSFORMER_ENGINE, context.device, dtype, Edit(NONE))
    _require_gpu(context)
    case = Case(TORCH_CUDNN, context.device, dtype, Edit(NONE))
    # Nobody trains on this binding. If it cannot run at all, the stage is not measured, and has not failed.
    case.solver()(*case.inputs())
    return case


def _edited(unedited: Case) -> list[Case]:
    """Return a case for each edit. Only torch gets the residual sites, which do not depend on the backend."""
    edits = ATTENTION_EDITS + (RESIDUAL_EDITS if unedited.backend == TORCH else [])
    return [replace(unedited, edit=edit) for edit in edits]


def _eager_checks(unedited: Case) -> Checks:
    def against_reference(case: Case) -> Result:
        errors = _long_errors(case, cases.eager_error, cases.SHAPES)
        if case.backend != TORCH_CUDNN:
            errors |= _short_errors(case, {"packed": {"packed": True}, "windowed": {"window": WINDOW}})
        return _judge(case, errors)

    def substituted_output() -> Result:
        return _judge(unedited, _long_errors(unedited, cases.substituted_output_error, cases.SHAPES))

    checks: Checks = {}
    if unedited.backend != TRANSFORMER_ENGINE:  # whose module has no backward pass to call by itself
        checks[f"{unedited.backend}: backward uses O only in rowsum(dO*O)"] = substituted_output
    return checks | {_name(case): partial(against_reference, case) for case in _edited(unedited)}


def _graph_checks(unedited: Case, dtypes: tuple[torch.dtype, ...]) -> Checks:
    def replayed(case: Case) -> Result:
        return _judge(case, _long_errors(case, cases.graph_error, [case.shape]))

    checked = [case for dtype in dtypes for case in _edited(replace(unedited, dtype=dtype))]
    return {_name(case): partial(replayed, case) for case in checked}


def _long_errors(case: Case, error_of: Callable[[Case], float], shapes: Iterable[str]) -> dict[str, float]:
    errors = {f"{shape} heads": error_of(replace(case, shape=shape)) for shape in shapes}
    if case.edit.value_site and case.backend != TRANSFORMER_ENGINE:
        errors["wrapped"] = error_of(replace(case, wrapped=True))
    return errors


def _short_errors(case: Case, layouts: Mapping[str, dict]) -> dict[str, float]:
    """The errors of the start-up check, by layout."""
    from ...mcore.selfcheck import worst_error

    return {
        name: worst_error(replace(_problem(case), **layout), case.edit, case.edit.sites[0])
        for name, layout in layouts.items()
    }


def _problem(case: Case) -> "Problem":
    from ...mcore import selfcheck

    backend = selfcheck.TRANSFORMER_ENGINE if case.backend == TRANSFORMER_ENGINE else selfcheck.TORCH
    return selfcheck.Problem(backend, torch.device(case.device), case.dtype)


def _judge(case: Case, errors: dict[str, float]) -> Result:
    from ...mcore.selfcheck import tolerance

    limit, worst = tolerance(_problem(case)), max(errors, key=errors.__getitem__)
    finite = {name: error if math.isfinite(error) else None for name, error in errors.items()}  # for JSON
    return Result(
        Status.PASSED if all(error <= limit for error in errors.values()) else Status.FAILED,
        f"error {errors[worst]:.1e} ({worst}); limit {limit:.0e}",
        {"error": finite[worst], "limit": limit, "errors": finite},
    )


def _name(case: Case) -> str:
    edit = case.edit
    words = [str(case.dtype).removeprefix("torch."), edit.sites[0]]
    if edit.value_site:
        words.append(edit.scope)
    if not edit.is_none:
        words.append(f"scales {edit.parallel_scale:g} and {edit.perp_scale:g}")
    return f"{case.backend}: {', '.join(words)}"
