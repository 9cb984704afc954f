"""Time the host's share of a kernel launch, for each site's launches in the forward and backward passes.

A sample is 1,000 launches, so the milliseconds in the table are microseconds per launch. The tensors hold so
few tokens that a GPU is always ahead of the host. Without a GPU, Triton launches into a stand-in for NVIDIA's
driver, which returns at once: the real driver's own time is then missing from every variant.
"""

from collections.abc import Callable
from importlib import import_module
from itertools import cycle, islice
from typing import Any
from unittest import mock

import torch

from megatron_ext.geometry import dispatch
from megatron_ext.geometry.triton import launch_cache, operators, passes, tiles
from megatron_ext.qualify.speed import operation
from megatron_ext.qualify.speed.timing import Call

from .timing import argument_parser, compare, report

SITES = ("value-full", "value-exclude-self", "residual")
SHAPE, TOKENS, LAUNCHES = "1.4B", 64, 1000


def launches_of(site: str, device: str) -> list[tuple[Any, ...]]:
    """The arguments of each launch that one edited layer makes. No kernel runs."""
    launches = []
    with (
        mock.patch.object(operators, "launch", lambda *arguments: launches.append(arguments)),
        mock.patch.object(dispatch, "_triton_passes", passes),
        mock.patch.object(dispatch, "_on_recent_gpu", lambda x: True),
        mock.patch.object(torch, "compile"),  # only the other variants need it, and its import is slow
        mock.patch.object(torch.compiler, "reset"),
    ):
        operation.variants(site, SHAPE, TOKENS, torch.bfloat16, device)["dirgeo"]()
    return launches


def variants(site: str, device: str) -> dict[str, Call]:
    launches = list(islice(cycle(launches_of(site, device)), LAUNCHES))

    def each_by(launch: Callable[..., object]) -> Call:
        def run() -> None:
            for arguments in launches:
                launch(*arguments)

        return run

    def as_if_new(*arguments: Any) -> None:
        launch_cache.known.clear()
        tiles.launch(*arguments)

    return {
        "Triton's own path": each_by(tiles.launch_through_triton),
        "repeated": each_by(tiles.launch),
        "first with a new shape": each_by(as_if_new),
    }


def main() -> None:
    parser = argument_parser(__doc__, rounds=15)
    options = parser.parse_args()
    driver = "NVIDIA's driver"
    if options.device == "cpu":
        driver = "a stand-in driver"
        try:
            import_module("tests.support.cuda_driver").StandInDriver()
        except RuntimeError as error:
            parser.error(str(error))
    results = {}
    for site in SITES:
        case = f"{LAUNCHES:,} launches of {site}, into {driver}"
        results[case] = compare(case, variants(site, options.device), options)
    settings = {"driver": driver, "triton": import_module("triton").__version__, "shape": SHAPE}
    report("launch_time", results, settings, options)


if __name__ == "__main__":
    main()
