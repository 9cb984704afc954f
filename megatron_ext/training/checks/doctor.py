"""Examine the machine and check every backend against the dense reference, for `dirgeo doctor`."""

import os
import platform
import sys
import warnings
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import torch

from ...compat import prepare_megatron, require_pinned_megatron
from ...errors import explaining, summarize
from ...geometry.edit import NONE, SCOPES, TRAINING_SITES, Edit
from ...versions import describe_versions, installed_versions
from .machine import examine_machine, require_importable_transformer_engine

if TYPE_CHECKING:
    from ...mcore.selfcheck import Problem


def examine() -> dict[str, Any]:
    require_importable_transformer_engine()
    machine = [asdict(finding) for finding in examine_machine()]
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    # Megatron prints a long warning for each missing library. The report says the same in one line.
    with redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        checks = [_check(problem, site) for problem in _problems() for site in TRAINING_SITES if site != NONE]
    return {
        "versions": {"python": platform.python_version(), **installed_versions()},
        "gpus": gpus,
        "checks": checks,
        "machine": machine,
    }


def _problems() -> list["Problem"]:
    with explaining("Megatron does not import", f"Installed: {describe_versions()}."):
        require_pinned_megatron()
        prepare_megatron()
        from megatron.core.extensions.transformer_engine import HAVE_TE
    from ...mcore.selfcheck import TOLERANCE, TORCH, TRANSFORMER_ENGINE, Problem

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    problems = [Problem(TORCH, device, dtype) for dtype in TOLERANCE]
    if HAVE_TE:
        # As under --attention-backend fused, which exclude-self trains with.
        os.environ.update(NVTE_FLASH_ATTN="0", NVTE_FUSED_ATTN="1", NVTE_UNFUSED_ATTN="0")
        problems += [Problem(TRANSFORMER_ENGINE, device, dtype) for dtype in (torch.float16, torch.bfloat16)]
    return problems


def _check(problem: "Problem", site: str) -> dict[str, Any]:
    from ...mcore.selfcheck import TOLERANCE, worst_error

    limit, error = TOLERANCE[problem.dtype], None
    try:
        error = max(
            worst_error(replace(problem, packed=packed), Edit(site, scope=scope), site)
            for scope in SCOPES
            for packed in (False, True)
        )
        trouble = None if error <= limit else "differs from the reference"
    except Exception as failure:  # one broken backend must not hide the state of the others
        trouble = f"{type(failure).__name__}: {summarize(failure)}"
    return {
        "backend": problem.backend,
        "device": problem.device.type,
        "dtype": str(problem.dtype).removeprefix("torch."),
        "site": site,
        "error": error,
        "limit": limit,
        "problem": trouble,
    }
