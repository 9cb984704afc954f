"""Start the processes of `dirgeo ab` as forked ranks, which spares each of them Megatron's imports."""

import os
import subprocess
from pathlib import Path

from megatron_ext.experiments import processes, rehearsal
from tests.support.ranks import Job, on_ranks
from tests.support.training import _launch


def in_this_folder(function):
    """A forked rank starts in its server's folder."""
    folder = Path.cwd()
    return lambda: os.chdir(folder) or function()


class Forked:
    """In place of `subprocess.Popen`. `before` is given each launch's flags, on its rank."""

    before = staticmethod(lambda flags: None)

    def __init__(self, command, stdout, **options):
        flags, before = command[3:], self.before
        launch = in_this_folder(lambda: _launch(flags, lambda: before(flags), None))
        self.job, self.log = Job(launch), stdout.name
        self.pid, self.returncode = self.job.processes[0].pid, None

    def poll(self):
        if self.returncode is None:
            outcome = self.job.wait()
            Path(self.log).write_text(outcome.log)
            self.returncode = outcome.codes[0]
        return self.returncode

    def __class_getitem__(cls, _):
        return cls


def fork_rehearsal(monkeypatch):
    def rehearse(commands, ranks):
        return on_ranks(in_this_folder(lambda: rehearsal.rehearse_here(commands, ranks)))[0]

    monkeypatch.setattr(rehearsal, "rehearse", rehearse)


def fork_runs(monkeypatch):
    monkeypatch.setattr(processes, "subprocess", type("Module", (), vars(subprocess) | {"Popen": Forked}))
    return Forked
