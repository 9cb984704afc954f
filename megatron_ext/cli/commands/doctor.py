"""Check that this machine is set up for training, and check each backend against the dense reference."""

import argparse

from ...errors import DirgeoError
from ..shared import console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing, because this command has no options of its own."""


def run(args: argparse.Namespace) -> None:
    from ...training.checks.doctor import examine

    report = examine()
    if args.json:
        console.print_json(report)
    else:
        packages = [(name, found or "not installed") for name, found in report["versions"].items()]
        console.print_table(
            ["component", "found"], [*packages, ("GPUs", ", ".join(report["gpus"]) or "none")]
        )
        console.print_table(
            ["machine", "found", "remedy"],
            ([row["name"], row["found"], row["remedy"] or "-"] for row in report["machine"]),
        )
        console.print_table(
            ["backend", "device", "dtype", "site", "error", "limit", "result"],
            (
                [
                    *(check[key] for key in ("backend", "device", "dtype", "site")),
                    "-" if check["error"] is None else f"{check['error']:.1e}",
                    f"{check['limit']:.0e}",
                    check["problem"] or "ok",
                ]
                for check in report["checks"]
            ),
        )
    if failed := sorted({f"{c['site']} on {c['backend']}" for c in report["checks"] if c["problem"]}):
        raise DirgeoError(
            "These checks failed, so do not train with these sites and backends on this machine: "
            f"{', '.join(failed)}."
        )
