"""Run a function on the ranks of a CPU job.

Megatron's process groups and our patches are process-wide, so they never enter pytest's own process. Ranks
are forked from a server that has done the imports. With `te`, a release of Transformer Engine, they come
from a server that has imported that release too: see `tests.support.on_te`.
"""

import os
import secrets
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from unittest import mock

import dill
import multiprocess
from multiprocess import connection, forkserver

from tests.support.on_te import releases

CONTEXT = multiprocess.get_context("forkserver")
ROOT = Path(__file__).parents[2]
_SERVERS = {}


@dataclass
class Outcome:
    codes: list
    log: str
    values: list

    @property
    def failed(self):
        return any(self.codes)

    def checked(self):
        assert not self.failed, f"exit codes {self.codes}\n{self.log[-6000:]}"
        return self


def free_port():
    """Below the range that the kernel hands out, where any connection could take it before the job does."""
    while True:
        port = 10000 + secrets.randbelow(20000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Job:
    """The running ranks. `wait` ends the others when one fails, as a launcher does."""

    def __init__(self, function, ranks=1, te=None):
        if te not in _SERVERS:
            _SERVERS[te] = _start_server(te)
        server = _SERVERS[te]
        self.scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self.scratch.name)
        shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        self.processes = [
            CONTEXT.Process(target=_rank, args=(function, rank, shared, self.folder, te))
            for rank in range(ranks)
        ]
        # multiprocess knows of only one server.
        with mock.patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process):
            for process in self.processes:
                process.start()

    @property
    def log(self):
        return "".join(path.read_text(errors="replace") for path in sorted(self.folder.glob("*.log")))

    def wait(self, grace=1):
        deadline = time.monotonic() + 180
        while None in (codes := [process.exitcode for process in self.processes]):
            if any(codes):
                deadline = min(deadline, time.monotonic() + grace)
            if time.monotonic() > deadline:
                self.kill()
            connection.wait([each.sentinel for each in self.processes if each.exitcode is None], 0.05)
        results = [self.folder / f"{rank}.result" for rank in range(len(codes))]
        with self.scratch:
            return Outcome(
                codes, self.log, [dill.loads(r.read_bytes()) if r.exists() else None for r in results]
            )

    def kill(self):
        for process in self.processes:
            process.kill()


def on_ranks(function, ranks=1, te=None):
    """What `function()` returns on each rank."""
    return Job(function, ranks, te).wait().checked().values


@cache
def shared_servers():
    """Start the servers that nearly every worker of xdist needs, and return their addresses."""
    wanted = [None, *([releases.CI_RELEASE] if releases.folder_of(releases.CI_RELEASE).exists() else [])]
    _SERVERS.update({te: _start_server(te) for te in wanted})
    return {te: server._forkserver_address for te, server in _SERVERS.items()}


def use_shared_servers(addresses):
    _SERVERS.update({te: _SharedServer(address) for te, address in addresses.items()})


class _SharedServer(forkserver.ForkServer):
    """A server that another process has started, and keeps alive."""

    def __init__(self, address):
        super().__init__()
        self._forkserver_address, self._forkserver_alive_fd = address, os.open(os.devnull, os.O_WRONLY)

    def ensure_running(self):
        pass


def end_rare_servers():
    """A server holds 1 GB, and only a few files use any release but CI's."""
    for te in _SERVERS.keys() - {None, releases.CI_RELEASE}:
        server = _SERVERS.pop(te)
        os.kill(server._forkserver_pid, signal.SIGKILL)  # or it would wait for a rank's stray children
        server._stop()


def _preloads(te):
    return [*(["tests.support.on_te.preload"] if te else []), "tests.support.preload"]


def _start_server(te):
    if te:
        releases.unpacked_or_skip(te)
    # The server takes its import path from the environment, not from this process.
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if str(ROOT) not in paths:
        os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, paths)])
    server = forkserver.ForkServer()
    server.set_forkserver_preload(_preloads(te))
    with mock.patch.dict(os.environ, {releases.VARIABLE: te} if te else {}):
        server.ensure_running()
    return server


def _rank(function, rank, shared, folder, te):
    os.environ.update(shared, RANK=str(rank), LOCAL_RANK=str(rank))
    with (folder / f"{rank}.log").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    sys.stdout.reconfigure(line_buffering=True)
    if te:  # a rank is given the import path of pytest's process
        sys.path.append(str(releases.unpacked(te)))
    for name in _preloads(te):  # the server hides an ImportError, and would run the test without TE
        import_module(name)
    (folder / f"{rank}.result").write_bytes(dill.dumps(function()))
