"""Point Triton to a cache that no other node writes.

The default cache is in the home folder. Nodes that share this folder race to write the cache, and a container
may have no home folder.
"""

import os
import socket
import stat
from pathlib import Path

VARIABLE = "TRITON_CACHE_DIR"
TEMPORARY_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")
"""Tried in this order, after TMPDIR."""


def use_local_triton_cache() -> None:
    """Set the variable, unless the user has chosen a place. Call it before any kernel is compiled."""
    if os.environ.get(VARIABLE) or os.environ.get("TRITON_HOME"):
        return
    # The name includes the node, because TMPDIR can be on a shared disk too.
    name = f"dirgeo-triton-{os.getuid()}-{socket.gethostname()}"
    for parent in filter(None, (os.environ.get("TMPDIR"), *TEMPORARY_FOLDERS)):
        if _make_private(folder := Path(parent, name).absolute()):
            os.environ[VARIABLE] = str(folder)
            return


def _make_private(folder: Path) -> bool:
    """Create the folder, and return whether it is safe to use.

    Triton loads code from the folder. So only this user may write to it, and its disk must allow execution.
    """
    try:
        if os.statvfs(folder.parent).f_flag & (os.ST_NOEXEC | os.ST_RDONLY):
            return False
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o022
