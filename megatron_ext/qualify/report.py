"""Collect the results, reach a verdict, and rewrite the JSON and the table after every change.

A check with no result yet is written as not measured, so the files are true whenever the run stops.
"""

import io
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Protocol

from ..files import staged
from ..formats import QUALIFICATION
from .stages import Result, Status

WHOLE_STAGE = "(whole stage)"
FEW_ROWS = 4
UNFINISHED = Result(Status.NOT_MEASURED, "the run did not get this far")


class Screen(Protocol):
    def note(self, message: str) -> None: ...

    def print_table(self, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None: ...


@dataclass(frozen=True)
class Conclusion:
    name: str
    exit_status: int
    meaning: str


# argparse uses status 2. An unmeasured check outranks a missed target, so status 4 always means "correct".
FAILED = Conclusion(
    "failed", 1, "A check gave a wrong result or crashed. Do not train with the setting that failed."
)
INCOMPLETE = Conclusion("incomplete", 3, "No check failed, but some were not measured.")
MISSED = Conclusion("missed target", 4, "The results are correct, but a speed or memory target was missed.")
PASSED = Conclusion("passed", 0, "The results are correct, and the targets are met.")
PASSED_IN_PART = Conclusion(
    "passed",
    0,
    "The checks that ran are correct and meet their targets. Others were unavailable or left out.",
)
CPU_ONLY = Conclusion(
    "passed on a CPU", 0, "No GPU was used, so this report says nothing about correctness or speed on a GPU."
)


@dataclass
class _StageRecord:
    results: dict[str, Result | None] = field(default_factory=lambda: {WHOLE_STAGE: None})
    limit_seconds: float | None = None
    seconds: float | None = None

    def checks(self) -> list[tuple[str, Result]]:
        return [(name, result or UNFINISHED) for name, result in self.results.items()]


class Report:
    def __init__(
        self, folder: Path, stages: Iterable[str], screen: Screen, left_out: Sequence[str] = ()
    ) -> None:
        self.screen = screen
        self.json_path, self.table_path, self.log_path = (
            folder / f"qualify.{suffix}" for suffix in ("json", "txt", "log")
        )
        self.stages, self.left_out = {name: _StageRecord() for name in stages}, left_out
        self.machine: dict[str, Any] = {}
        self.summary: dict[str, Any] = {}
        """The `job` that `layouts` ran on, and what the step's timing found, such as each `overhead`."""
        self.started = datetime.now(UTC).isoformat(timespec="seconds")
        self._write()
        self.log_path.write_text("")

    def start(self, stage: str, limit_seconds: float) -> None:
        self.stages[stage].limit_seconds = round(limit_seconds, 1)
        self.screen.note(f"{stage}: started, with {limit_seconds:.0f} s")

    def plan(self, stage: str, checks: Iterable[str]) -> None:
        self.stages[stage].results = dict.fromkeys(checks)
        self._write()

    def waiting(self, stage: str) -> list[str]:
        return [name for name, result in self.stages[stage].results.items() if result is None]

    def record(self, stage: str, check: str, result: Result) -> None:
        self.stages[stage].results[check] = result
        self.summary |= result.values.get("summary", {})
        self._write()

    def result(self, stage: str, check: str) -> Result:
        """Return a check's result, or the result of the whole stage if the stage never listed its checks."""
        results = self.stages[stage].results
        return results.get(check) or results.get(WHOLE_STAGE) or UNFINISHED

    def abandon(self, stage: str, result: Result) -> None:
        """Record `result` for each check of the stage that has no result yet."""
        self.stages[stage].results |= dict.fromkeys(self.waiting(stage), result)
        self._write()

    def finish(self, stage: str, seconds: float, log: Path) -> None:
        record = self.stages[stage]
        record.seconds = round(seconds, 1)
        self._write()
        with self.log_path.open("ab") as logs:
            logs.write(f"\n===== {stage} =====\n".encode() + log.read_bytes())
        self.screen.note(f"{stage}: {_tally(record)}, in {seconds:.0f} s")

    @property
    def verdict(self) -> Conclusion:
        found = {result.status for record in self.stages.values() for _, result in record.checks()}
        if Status.FAILED in found:
            return FAILED
        if Status.NOT_MEASURED in found or found == {Status.UNAVAILABLE}:
            return INCOMPLETE
        if Status.MISSED in found:
            return MISSED
        if not self.machine.get("gpu"):
            return CPU_ONLY
        return PASSED_IN_PART if self.left_out or Status.UNAVAILABLE in found else PASSED

    def as_json(self) -> dict[str, Any]:
        return QUALIFICATION.stamp({}) | {
            "started": self.started,
            "machine": self.machine,
            "verdict": asdict(self.verdict),
            **self.summary,
            "stages_left_out": self.left_out,
            "stages": {
                stage: {
                    "seconds": record.seconds,
                    "limit_seconds": record.limit_seconds,
                    "checks": {name: asdict(result) for name, result in record.checks()},
                }
                for stage, record in self.stages.items()
            },
        }

    def print_table(self, brief: bool = False) -> None:
        """Print the report.

        With `brief`, many rows of one stage become a single row if they all passed or have the same result.
        """
        versions = self.machine.get("versions", {})
        print(f"dirgeo qualify, started {self.started}")
        if self.machine:
            print(f"GPU: {self.machine['gpu'] or 'none'}. The edit's kernels: {self.machine['kernels']}.")
            print(", ".join(f"{name} {version}" for name, version in versions.items() if version))
        if "job" in self.summary:
            print(f"The job: {self.summary['job']['text']}.")
        rows = [
            (stage, *row)
            for stage, record in self.stages.items()
            for row in (_brief_rows(record) if brief else _rows(record))
        ]
        self.screen.print_table(["stage", "check", "result", "detail"], rows)
        if self.left_out:
            print(f"Stages left out: {', '.join(self.left_out)}.")
        if "path" in self.summary and self.machine.get("gpu") and versions.get("transformer-engine"):
            print(f"Train with --dirgeo-qkv-path {self.summary['path']}: it was fastest here.")
        print(f"Verdict: {self.verdict.name}. {self.verdict.meaning}")

    def _write(self) -> None:
        with staged(self.json_path, overwrite=True) as draft:
            draft.write_text(json.dumps(self.as_json(), indent=2, allow_nan=False) + "\n")
        with redirect_stdout(io.StringIO()) as table:
            self.print_table()
        with staged(self.table_path, overwrite=True) as draft:
            lines = (line.rstrip() + "\n" for line in table.getvalue().splitlines())
            draft.write_text("".join(lines), encoding="utf-8")


def _tally(record: _StageRecord) -> str:
    counts = Counter(result.status for _, result in record.checks())
    return ", ".join(f"{count} {status}" for status, count in counts.items())


def _rows(record: _StageRecord) -> list[tuple[str, str, str]]:
    return [(name, result.status, result.detail) for name, result in record.checks()]


def _brief_rows(record: _StageRecord) -> list[tuple[str, str, str]]:
    alike: dict[tuple[str, str], list[str]] = {}
    for name, result in record.checks():
        within_limit = result.status == Status.PASSED and "error" in result.values
        detail = "within the limit of error" if within_limit else result.detail
        alike.setdefault((result.status, detail), []).append(name)
    return [
        (name, status, detail)
        for (status, detail), names in alike.items()
        for name in (names if len(names) <= FEW_ROWS else [f"{len(names)} checks"])
    ]
