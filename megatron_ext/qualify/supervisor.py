"""Run each stage in a process of its own, within its share of the time limit."""

import json
import os
import signal
import site
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass
from itertools import batched
from pathlib import Path

from .report import Report
from .stages import Job, Result, Stage, Status

WORKER = Path(__file__).with_name("worker.py")
PACKAGES = Path(__file__).parents[2]
"""The folder that holds this package: a checkout, or site-packages."""
POLL_SECONDS = 0.1
ONE_RANK = {
    # A stage runs as one rank and uses no network, even inside a larger job.
    "RANK": "0",
    "LOCAL_RANK": "0",
    "WORLD_SIZE": "1",
    "LOCAL_WORLD_SIZE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
}
STAGE_ENVIRONMENT = {
    # One core a stage.
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    # A killed stage must leave its log behind.
    "PYTHONUNBUFFERED": "1",
}
STOPPED_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGALRM)


@dataclass(frozen=True)
class Workers:
    python: Sequence[str]
    """The command that runs a script."""
    jobs: int
    require_gpu: bool
    job: Job | None = None


def run_stages(stages: Sequence[Stage], report: Report, deadline: float, workers: Workers) -> None:
    """Finish by `deadline`. Time that a stage does not use is shared among the later ones."""
    alone = [stage for stage in stages if stage.timed or stage.whole_job]
    groups = [*batched((stage for stage in stages if stage not in alone), workers.jobs), *zip(alone)]
    weights = [max(stage.weight for stage in group) for group in groups]
    for index, group in enumerate(groups):
        seconds = max(deadline - time.monotonic(), 0) * weights[index] / sum(weights[index:])
        with ExitStack() as stack:
            running = [stack.enter_context(closing(_Process(s, seconds, report, workers))) for s in group]
            while running := [process for process in running if not process.has_ended()]:
                time.sleep(POLL_SECONDS)


class _Process:
    """A running stage, whose events are passed on to the report."""

    def __init__(self, stage: Stage, seconds: float, report: Report, workers: Workers) -> None:
        self.stage, self.seconds, self.report = stage, seconds, report
        # The tasks of a job save their checkpoints in the scratch folder of rank 0, so all must see it.
        is_shared = stage.whole_job and workers.job and workers.job.rank == 0
        self.scratch = tempfile.TemporaryDirectory(
            prefix="dirgeo-qualify-",
            dir=report.json_path.parent.resolve() if is_shared else None,
            ignore_cleanup_errors=True,
        )
        self.events, self.log = Path(self.scratch.name, "events"), Path(self.scratch.name, "log")
        self.events.touch()
        self.events_read, self.has_planned, self.is_closed = 0, False, False
        self.started = time.monotonic()
        order = {
            "stage": asdict(stage),
            "deadline": self.started + seconds,
            "scratch": self.scratch.name,
            "events": str(self.events),
            "require_gpu": workers.require_gpu,
            "python": workers.python,
            "job": workers.job and asdict(workers.job),
        }
        # On PYTHONPATH, site-packages would come before the standard library.
        checkout = None if str(PACKAGES) in site.getsitepackages() else str(PACKAGES)
        path = os.pathsep.join(filter(None, [checkout, os.environ.get("PYTHONPATH")]))
        environment = os.environ | ({} if stage.whole_job else ONE_RANK) | STAGE_ENVIRONMENT
        report.start(stage.name, seconds)
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*workers.python, str(WORKER), json.dumps(order)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment | {"PYTHONPATH": path},
                start_new_session=True,
            )

    def has_ended(self) -> bool:
        code = self.process.poll()
        self._read_events()
        if code is not None:
            self._explain_exit(code)
            self.close()
        elif time.monotonic() - self.started > self.seconds:
            self.close(f"cut at the stage's limit of {self.seconds:.0f} s")
        return self.is_closed

    def close(self, reason: str = "interrupted") -> None:
        """End the process and its children. `reason` is given to the checks that have no result."""
        if self.is_closed:
            return
        self.is_closed = True
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a process can be stuck inside the GPU's driver
            self.process.wait(3)
        self._read_events()
        self.report.abandon(self.stage.name, Result(Status.NOT_MEASURED, reason))
        self.report.finish(self.stage.name, time.monotonic() - self.started, self.log)
        self.scratch.cleanup()

    def _read_events(self) -> None:
        *lines, _unfinished = self.events.read_text().split("\n")
        for line in lines[self.events_read :]:
            match json.loads(line):
                case {"machine": machine}:
                    self.report.machine = machine
                case {"planned": names}:
                    self.has_planned = True
                    self.report.plan(self.stage.name, names)
                case {"check": name, "result": result}:
                    self.report.record(self.stage.name, name, Result(**result))
                case {"abandoned": result}:
                    self.report.abandon(self.stage.name, Result(**result))
            self.events_read += 1

    def _explain_exit(self, code: int) -> None:
        """Record why the process ended. A crash fails the running correctness check, but a kill does not."""
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
        reason = f"the stage ended with {how}"
        waiting = self.report.waiting(self.stage.name)
        if waiting and self.has_planned and not self.stage.timed and code not in STOPPED_FROM_OUTSIDE:
            self.report.record(self.stage.name, waiting[0], Result(Status.FAILED, reason))
        self.report.abandon(self.stage.name, Result(Status.NOT_MEASURED, reason))
