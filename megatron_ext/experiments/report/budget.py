"""Show what `dirgeo ab --dry-run` has found: the runs, and the sizes that would reach the target."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ...analysis.report.page import Table
from ..budget import ProposedSize, gpu_hours, ladder_for_target
from ..folder import Plan, Reporting
from ..planning import PlannedRun
from ..processes import is_done
from .numbers import counted, device_time, rounded, short_count
from .tables import filled_table


def budget_of(
    plan: Plan, runs: Sequence[PlannedRun], reporting: Reporting
) -> tuple[dict[str, Any], list[Table]]:
    """Return the JSON and the tables."""
    listed: list[dict[str, Any]] = [
        {
            "name": run.folder.name,
            "tokens": entry.tokens,
            "done": is_done(run.folder),
            "gpu_hours": gpu_hours(entry, reporting.overheads),
        }
        for run in runs
        for entry in [plan.runs[run.folder.name]]
    ]
    left = [run for run in listed if not run["done"]]
    sizes = ladder_for_target(plan, reporting)
    data = {
        "runs": listed,
        "runs_to_train": len(left),
        "tokens_to_train": _total([run["tokens"] for run in left]),
        "gpu_hours_to_train": _total([run["gpu_hours"] for run in left]),
        "sizes_for_target": [asdict(size) for size in sizes],
    }
    return data, [_runs_table(data, reporting), *([_sizes_table(sizes)] if sizes else [])]


def _total(values: Sequence[float | None]) -> float | None:
    return None if None in values else sum(filter(None, values))


def _runs_table(data: dict[str, Any], reporting: Reporting) -> Table:
    rows = [
        {
            "run": run["name"],
            "tokens": f"{run['tokens']:,}" if run["tokens"] else "",
            "GPU-hours": rounded(run["gpu_hours"]) if run["gpu_hours"] else "",
            "state": "done" if run["done"] else "to train",
        }
        for run in data["runs"]
    ]
    caption = f"{data['runs_to_train']} of {len(rows)} runs to train. "
    if (tokens := data["tokens_to_train"]) is None:
        return filled_table(rows, f"{caption}To count their tokens, pass --global-batch-size.")
    caption += f"They have {tokens:,} tokens"
    if hours := data["gpu_hours_to_train"]:
        device = reporting.overheads.device
        caption += (
            f", and take about {device_time(hours)} at the speed that `dirgeo qualify` measured on {device}."
        )
    elif tokens and not reporting.overheads.flops_per_second:
        caption += ". For their GPU-hours, run `dirgeo qualify` and pass --overhead qualify.json."
    else:
        caption += "."
    return filled_table(rows, caption)


def _sizes_table(sizes: Sequence[ProposedSize]) -> Table:
    rows = [
        {
            "size": size.name or "these flags",
            "state": "to add" if size.is_new else "planned",
            "parameters": f"about {short_count(size.parameters)}",
            "tokens a run": short_count(size.tokens),
            "FLOPs a run": f"{size.flops:.1e}",
            "seeds": str(size.seeds),
            "runs": str(size.runs),
            "GPU-hours": rounded(size.gpu_hours) if size.gpu_hours else "",
        }
        for size in sizes
    ]
    runs, tokens = sum(size.runs for size in sizes), sum(size.runs * size.tokens for size in sizes)
    hours = _total([size.gpu_hours for size in sizes])
    caption = (
        f"These sizes and seeds reach --target, with {counted(runs, 'run')} and {short_count(tokens)} tokens"
        f"{f', in about {device_time(hours)}' if hours else ''}. A larger size would narrow the forecast."
    )
    return filled_table(rows, caption)
