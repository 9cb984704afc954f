"""Run the slow tests in shards, a file at a time, and log what each file used.

Each file gets its own process and its own temporary folder, and neither outlives it. A file that passes a
limit is stopped and fails, so that it cannot bring the machine down.
"""

import argparse
import ctypes
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
LOGS, DURATIONS = ROOT / "build/shards", ROOT / "tests/durations.json"
SHARDS = 24
"""The matrix in .github/workflows/full.yml has as many."""
SHARD_SECONDS = 20 * 60
MOST_GIGABYTES, LEAST_FREE_GIGABYTES = 12, 2
FILE_SECONDS, TEST_SECONDS = 60, 8
"""A guess for a file that has not been timed: its imports, and each of its tests."""
PYTEST = (sys.executable, "-m", "pytest", "-m", "slow and not gpu and not vllm")
SET_CHILD_SUBREAPER = 36


@dataclass
class Usage:
    """What one file used. Sizes are in GB."""

    file: str
    outcome: str = "started"
    seconds: int = 0
    peak_memory: float = 0
    temporary_files: float = 0
    least_free_disk: float = 0
    peak_processes: int = 0
    processes_left: int = 0


def deal(seconds: Mapping[str, float], shards: int) -> list[list[str]]:
    """Give each file, the longest first, to the shard with the least work. A file's tests stay together."""
    dealt: list[list[str]] = [[] for _ in range(shards)]
    for file in sorted(seconds, key=lambda file: (-seconds[file], file)):
        min(dealt, key=lambda shard: sum(seconds[each] for each in shard)).append(file)
    return dealt


def expected_seconds() -> dict[str, float]:
    listing = subprocess.run([*PYTEST, "--collect-only", "--quiet"], cwd=ROOT, capture_output=True, text=True)
    if listing.returncode:
        sys.exit(listing.stdout + listing.stderr)
    names = (line for line in listing.stdout.splitlines() if line.startswith("tests/") and "::" in line)
    tests, measured = Counter(name.partition("::")[0] for name in names), _measured()
    return {file: measured.get(file, FILE_SECONDS + TEST_SECONDS * count) for file, count in tests.items()}


def run_limited(command: Sequence[str], file: str) -> Usage:
    """Run `command`, and then end every process that it has left. This process must have no other child."""
    ctypes.CDLL(None).prctl(SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans then stay our descendants
    usage, started = Usage(file, least_free_disk=float("inf")), time.monotonic()
    with tempfile.TemporaryDirectory(prefix="shard-", ignore_cleanup_errors=True) as folder:
        process = subprocess.Popen(command, cwd=ROOT, env=os.environ | {"TMPDIR": folder})
        try:
            while usage.outcome == "started":
                with suppress(subprocess.TimeoutExpired):
                    usage.outcome = f"failed with status {code}" if (code := process.wait(1)) else "passed"
                usage.seconds = round(time.monotonic() - started)
                _observe(usage, folder, process.pid)
        finally:
            usage.processes_left = _end_descendants()
        sizes = (path.lstat().st_blocks * 512 for path in Path(folder).rglob("*"))
        usage.temporary_files = round(sum(sizes) / 1e9, 2)
    return usage


def _observe(usage: Usage, folder: str, pytest: int) -> None:
    memory, processes = 0, psutil.Process().children(recursive=True)
    for process in processes:
        with suppress(psutil.Error, ChildProcessError):
            if process.status() == psutil.STATUS_ZOMBIE and process.pid != pytest:
                os.waitpid(process.pid, os.WNOHANG)  # an orphan, which init would have reaped
            memory += process.memory_full_info().pss  # forked ranks share most of their pages
    usage.peak_memory = max(usage.peak_memory, round(memory / 1e9, 2))
    usage.peak_processes = max(usage.peak_processes, len(processes))
    usage.least_free_disk = min(usage.least_free_disk, round(shutil.disk_usage(folder).free / 1e9, 1))
    if usage.outcome != "started":
        return
    if usage.peak_memory > MOST_GIGABYTES:
        usage.outcome = f"stopped at {MOST_GIGABYTES} GB of memory"
    elif usage.least_free_disk < LEAST_FREE_GIGABYTES:
        usage.outcome = f"stopped with under {LEAST_FREE_GIGABYTES} GB of disk left"
    elif usage.seconds > SHARD_SECONDS:
        usage.outcome = f"stopped after {SHARD_SECONDS} s"


def _end_descendants() -> int:
    left = psutil.Process().children(recursive=True)
    for process in left:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(left, 10)
    return len(left)


def run_shard(number: int, files: Sequence[str]) -> list[Usage]:
    LOGS.mkdir(parents=True, exist_ok=True)
    usages = []
    with (LOGS / f"{number}.jsonl").open("w") as log:

        def write(usage: Usage) -> None:
            for stream in (sys.stdout, log):
                print(json.dumps(asdict(usage)), file=stream, flush=True)
            os.fsync(log.fileno())  # if the machine goes down, the last line names the file

        for file in files:
            write(Usage(file))
            usages.append(run_limited([*PYTEST, "--quiet", file], file))
            write(usages[-1])
    if (seconds := sum(usage.seconds for usage in usages)) > SHARD_SECONDS:
        print(f"Shard {number} took {seconds} s. After all shards, --record balances them by their logs.")
    return usages


def record_durations() -> None:
    """Not after each shard: that would move files between the shards that have run and those to come."""
    logged = [
        Usage(**json.loads(line)) for log in LOGS.glob("*.jsonl") for line in log.read_text().splitlines()
    ]
    seconds = _measured() | {usage.file: usage.seconds for usage in logged if usage.outcome == "passed"}
    existing = {file: seconds[file] for file in sorted(seconds) if (ROOT / file).exists()}
    DURATIONS.write_text(json.dumps(existing, indent=2) + "\n")


def _measured() -> dict[str, int]:
    return json.loads(DURATIONS.read_text()) if DURATIONS.exists() else {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", nargs="*", type=int, metavar="SHARD", help=f"1 to {SHARDS}; default: all")
    parser.add_argument("--list", action="store_true", help="print each shard's files, and run nothing")
    parser.add_argument("--record", action="store_true", help=f"write {DURATIONS.name} from the shards' logs")
    options = parser.parse_args()
    if not all(1 <= number <= SHARDS for number in options.shards):
        parser.error(f"The shards are 1 to {SHARDS}.")
    if options.record:
        record_durations()
        return
    seconds, failures = expected_seconds(), []
    for number, files in enumerate(deal(seconds, SHARDS), 1):
        if options.shards and number not in options.shards:
            continue
        print(
            f"Shard {number}, about {sum(seconds[file] for file in files) / 60:.0f} minutes:",
            *files,
            flush=True,
        )
        if not options.list:
            failures += [usage for usage in run_shard(number, files) if usage.outcome != "passed"]
    sys.exit("\n".join(f"{usage.file}: {usage.outcome}" for usage in failures) or None)


if __name__ == "__main__":
    main()
