"""Run launches on the job's ranks. After a crash or a hang, report which ranks stopped, and where."""

import multiprocessing
import secrets
import socket
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.context import ForkContext, ForkServerContext
from pathlib import Path

from ...errors import DirgeoError
from .meeting import POLL_SECONDS, Mailbox, Meeting, name_ranks
from .rank import Rank, RankEnding

GRACE_SECONDS = 1
"""The time that a rank gets to write its stack, or to end by itself, before it is killed."""
LOGS_SHOWN = 3


@dataclass(eq=False)
class PlannedLaunch:
    name: str
    """Unique, and valid as a folder name."""
    ranks: int
    flags: list[str]
    after: "PlannedLaunch | None" = None
    """The launch that writes the checkpoint that this launch loads."""
    has_ended: bool = False
    fault: str | None = None


class Launcher:
    """Starts launches in their order, `lanes` at a time. With one lane, a job's tasks keep in step."""

    def __init__(
        self,
        meeting: Meeting,
        launches: Sequence[PlannedLaunch],
        scratch: Path,
        lanes: int,
        hang_seconds: float,
    ) -> None:
        self.meeting, self.scratch, self.lanes, self.hang_seconds = meeting, scratch, lanes, hang_seconds
        self.starter = _starter(on_gpu=meeting.gpus > 0)
        self.waiting, self.running = list(launches), list[_Running]()
        self.lost: str | None = None

    def finish(self, wanted: PlannedLaunch) -> None:
        """Work until `wanted` has ended."""
        while not wanted.has_ended:
            if self.lost:
                raise DirgeoError(f"The job has lost contact with {self.lost}.")
            self._start_ready()
            time.sleep(POLL_SECONDS)
            for running in self.running:
                running.watch()
                self.lost = self.lost or running.lost
            self.running = [running for running in self.running if not running.launch.has_ended]

    def _start_ready(self) -> None:
        for launch in list(self.waiting):
            if len(self.running) == self.lanes or (launch.after and not launch.after.has_ended):
                continue
            self.waiting.remove(launch)
            if launch.after and launch.after.fault:
                launch.has_ended, launch.fault = True, launch.after.fault
            else:
                self.running.append(_Running(launch, self))


def _starter(on_gpu: bool) -> ForkContext | ForkServerContext:
    """Choose how to start the ranks: by fork on a CPU, and by a fork server on a GPU.

    Forking saves each rank the time of its imports. But CUDA does not survive a fork, and this process has
    already started CUDA.
    """
    if not on_gpu:
        return multiprocessing.get_context("fork")
    starter = multiprocessing.get_context("forkserver")
    starter.set_forkserver_preload(["torch", "torch._dynamo"])  # importing Megatron can start CUDA
    return starter


def _free_port() -> int:
    """Return a free port below the range that the kernel assigns.

    Another launch's connection could take a port in that range while the ranks start.
    """
    while True:
        port = 10000 + secrets.randbelow(20000)
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            return port


class _Running:
    """This process's ranks of one launch. The launch ends once every rank of it has reported."""

    def __init__(self, launch: PlannedLaunch, launcher: Launcher) -> None:
        meeting = launcher.meeting
        self.launch, self.leads, self.hang_seconds = launch, meeting.leads, launcher.hang_seconds
        self.reports = Mailbox(meeting.store, launch.name, launch.ranks)
        if self.leads:
            self.reports.store.set("port", str(_free_port()))
        port, folder = int(self.reports.store.get("port")), launcher.scratch / "ranks" / launch.name
        self.ranks = {
            rank: Rank(
                launcher.starter,
                launch.flags,
                meeting.environment(rank, launch.ranks, port),
                folder / str(rank),
            )
            for rank in meeting.own_ranks
            if rank < launch.ranks
        }
        self.phases: dict[int, str] = {}
        self.last_progress = time.monotonic()
        self.lost: str | None = None

    def watch(self) -> None:
        self._report_endings()
        if (phases := {number: rank.phase for number, rank in self.ranks.items()}) != self.phases:
            self.phases, self.last_progress = phases, time.monotonic()
        is_stalled = time.monotonic() - self.last_progress > self.hang_seconds
        if self.ranks and (is_stalled or self.reports.store.check(["stop"])):
            self._stop_ranks()
        elif self.reports.is_full():
            self._end(self._fault())
        elif is_stalled and self.leads:
            self.lost = self.reports.silent_ranks()
            self._end(f"nothing was heard from {self.lost} for {self.hang_seconds:.0f} s")

    def _report_endings(self) -> None:
        for number, rank in list(self.ranks.items()):
            if ending := rank.ending():
                del self.ranks[number]
                self.reports.post(number, ending)
                if ending.fault:
                    self.reports.store.set("stop", "")

    def _stop_ranks(self) -> None:
        self.reports.store.set("stop", "")
        for rank in self.ranks.values():
            rank.ask_for_stack()
        time.sleep(GRACE_SECONDS)
        while self.ranks:
            number, rank = self.ranks.popitem()
            self.reports.post(number, rank.stop())

    def _end(self, fault: str | None) -> None:
        self.launch.has_ended, self.launch.fault = True, fault and f"{self.launch.name}: {fault}"

    def _fault(self) -> str | None:
        """Describe the launch's crash or hang, if any, and copy the ranks' logs into the stage's log.

        The first crash is the cause of the others.
        """
        endings = {rank: RankEnding(*fields) for rank, fields in self.reports.read().items()}
        troubled = sorted(
            (rank for rank, ending in endings.items() if ending.fault or ending.place),
            key=lambda rank: (not endings[rank].fault, endings[rank].time),
        )
        if not troubled:
            return None
        for rank in troubled[:LOGS_SHOWN]:
            print(f"\n----- {self.launch.name}: the end of the log of rank {rank} -----\n{endings[rank].log}")
        if (first := endings[troubled[0]]).fault:
            return f"rank {troubled[0]} failed {first.phase}: {first.fault}"
        ranks_by_place = defaultdict(list)
        for rank in sorted(troubled):
            ranks_by_place[f"{endings[rank].phase}, in {endings[rank].place}"].append(rank)
        # If a few ranks wait at another place than the rest, they are the likely cause.
        rarest_first = sorted(ranks_by_place.items(), key=lambda item: len(item[1]))
        places = "; ".join(f"{name_ranks(ranks)} {place}" for place, ranks in rarest_first[:4])
        return f"it hung, with no progress for {self.hang_seconds:.0f} s: {places}"
