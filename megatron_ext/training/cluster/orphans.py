"""Stop a rank whose `deepspeed` command has exited.

That command starts an inner launcher, which starts the ranks. The command forwards signals only under
pdsh. Otherwise a signal stops only the command, and the ranks keep training until the scheduler kills them
without a save.
"""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

INNER_LAUNCHER = "deepspeed.launcher.launch"
OUTER_LAUNCHERS = {"deepspeed", "ds", "deepspeed.launcher.runner"}


def stop_with_the_launcher(exit_signal: int) -> None:
    """Send `exit_signal` to this process when either DeepSpeed launcher exits. Ignore other launchers."""
    try:
        inner = psutil.Process().parent()
        if inner is None or INNER_LAUNCHER not in inner.cmdline():
            return
        outer = inner.parent()
        started_by_deepspeed = outer and OUTER_LAUNCHERS & {Path(word).name for word in outer.cmdline()[:4]}
    except psutil.Error:
        return
    outer_id = outer.pid if outer and started_by_deepspeed else None
    threading.Thread(target=_watch, args=(inner, outer_id, exit_signal), daemon=True).start()


def _watch(inner: psutil.Process, outer_id: int | None, exit_signal: int) -> None:
    # An orphan is adopted at once, whereas a dead parent may linger as a zombie.
    with suppress(psutil.NoSuchProcess):
        while os.getppid() == inner.pid and outer_id in (None, inner.ppid()):
            time.sleep(1)
    os.kill(os.getpid(), exit_signal)
