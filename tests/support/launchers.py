"""Start the launch script as a user would, in processes of its own."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.ranks import ROOT

BIN = Path(sys.executable).parent
SCRIPT = ROOT / "pretrain_gpt_dirgeo.py"


@contextmanager
def running(command, log, **environment):
    """The process, in a group of its own that is killed on the way out."""
    with log.open("w") as file:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=file,
            stderr=subprocess.STDOUT,
            env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
            cwd=log.parent,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_all(commands, folder, **environment):
    """Run the commands side by side, to a successful end."""
    if not commands:
        return
    log = folder / f"launcher-{len(commands)}.log"
    with running(commands[0], log, **environment) as process:
        run_all(commands[1:], folder, **environment)
        assert process.wait(900) == 0, log.read_text()[-4000:]


def wait_for(condition, seconds=600, interval=0.1):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(interval)
