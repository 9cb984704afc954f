"""Raise this process's limits on open files and locked memory, as far as is possible without privileges.

Under Slurm and ssh, a job gets the low soft limits of a login. Data loader workers inherit the raised limits.
"""

import resource

USUAL_OPEN_FILES = 65536
"""The number of open files to allow in addition to the data files.

We do not simply use the hard limit. In a container it can be a billion, and some programs loop over every
possible file descriptor.
"""
MORE_OPEN_FILES = (
    "Raise the hard limit. With docker run, pass `--ulimit nofile=1048576`. For ssh, set `nofile` in "
    "/etc/security/limits.conf. For slurmd or containerd, set LimitNOFILE in its service."
)


def allow_open_files(for_data: int) -> int:
    """Raise the limit to `for_data` files plus the usual number, if possible. Return the resulting limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, min(hard, for_data + USUAL_OPEN_FILES))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit


def allow_locked_memory() -> None:
    """Raise the limit on locked memory, because InfiniBand locks the memory that it sends from."""
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))
