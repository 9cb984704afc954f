"""Give the benchmarks their options, and report their timings as a table, JSON and a plot."""

import argparse
import json
import platform
import re
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from megatron_ext.cli.shared import console
from megatron_ext.cli.shared.progress import ProgressDisplay
from megatron_ext.files import staged
from megatron_ext.qualify.speed import timing
from megatron_ext.qualify.speed.timing import Call, Timing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1


def argument_parser(description: str | None, rounds: int = 30) -> argparse.ArgumentParser:
    """The options that every benchmark takes."""
    parser = argparse.ArgumentParser(description=description)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    devices = sorted({"cpu", default})
    parser.add_argument("--device", choices=devices, default=default, help=f"default: {default}")
    parser.add_argument("--rounds", type=_rounds, default=rounds, help="samples of each variant")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path(__file__).parent / "results",
        help="the folder for the JSON and the plot, which replace the last run's",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    return parser


def compare(title: str, variants: Mapping[str, Call], options: argparse.Namespace) -> dict[str, Timing]:
    with ProgressDisplay() as progress:
        show = partial(progress.stage, title)
        return timing.compare(variants, options.device, options.rounds, progress=show)


def report(
    name: str,
    cases: Mapping[str, Mapping[str, Timing]],
    settings: Mapping[str, object],
    options: argparse.Namespace,
) -> None:
    """Print the results of `compare`, by case, and write `name`.json and `name`.png."""
    machine = _machine(options.device)
    result = {
        "version": FORMAT_VERSION,
        "machine": machine,
        "torch": torch.__version__,
        "settings": {**settings, "rounds": options.rounds},
        "cases": {case: {k: asdict(t) for k, t in timings.items()} for case, timings in cases.items()},
    }
    stem = options.output / name
    with staged(Path(f"{stem}.json"), overwrite=True) as draft:
        draft.write_text(json.dumps(result, indent=2, default=str) + "\n")
    if can_plot := find_spec("matplotlib"):  # the offline bundle has no room for it
        with staged(Path(f"{stem}.png"), overwrite=True) as draft:
            _plot(cases, f"{name} on {machine}").savefig(draft, dpi=130)
    if options.json:
        console.print_json(result)
    else:
        console.print_table(
            ["case", "variant", "ms: median (quartiles)", "ratio to the first", "peak MiB"],
            (
                [case, variant, f"{t.milliseconds:.3f}", f"{t.ratio:.3f}", _mebibytes(t.peak_bytes)]
                for case, timings in cases.items()
                for variant, t in timings.items()
            ),
        )
    console.note(f"Measured on {machine}. Wrote {stem}.json" + (f" and {stem}.png" if can_plot else ""))


def _rounds(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"a spread needs 2 rounds or more, not {text!r}")
    return int(text)


def _mebibytes(count: int | None) -> str:
    return "-" if count is None else f"{count / 2**20:.0f}"


def _machine(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.machine()} (threads: {torch.get_num_threads()})"


def _plot(cases: Mapping[str, Mapping[str, Timing]], title: str) -> "Figure":
    from matplotlib.figure import Figure  # here, since its import is slow

    heights = [len(timings) + 2 for timings in cases.values()]
    figure = Figure(figsize=(8, 0.8 + 0.28 * sum(heights)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = figure.subplots(len(cases), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (case, timings) in zip(panels, cases.items(), strict=True):
        times = [t.milliseconds for t in timings.values()]
        bars = axes.barh(
            list(timings),
            [t.median for t in times],
            xerr=[[t.median - t.low for t in times], [t.high - t.median for t in times]],
            color=["0.6"] + ["C0"] * (len(times) - 1),
        )
        axes.bar_label(bars, [f"{t.ratio.median:.3f}×" for t in timings.values()], padding=4)
        axes.set_title(case, loc="left", fontsize="medium", parse_math=False)
        axes.set_xlim(0, 1.15 * max(t.high for t in times))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("milliseconds: median and quartiles; labels give the ratio to the first bar")
    return figure
