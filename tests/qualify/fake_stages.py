"""Stages whose checks pass, fail, crash or hang on demand."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from megatron_ext.qualify.stages import Result, Status


def passes():
    return Result(Status.PASSED, "fine")


def raises():
    raise RuntimeError("broken kernel\nwith a long explanation")


def hangs(note):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    Path(note).write_text(str(child.pid))
    time.sleep(600)


def around(context, trouble, *arguments):
    """A check in trouble, between two that pass."""
    middle = {
        "raises": raises,
        "hangs": lambda: hangs(*arguments),
        "crashes": lambda: os.kill(os.getpid(), signal.SIGSEGV),
        "is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    }
    return {"before": passes, trouble: middle[trouble], "after": passes}
