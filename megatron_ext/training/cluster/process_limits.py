"""Raise this process's limits on open files and locked memory, as far as needs no privilege.

Slurm and ssh hand a job the low soft limits of a login. The data loader's workers inherit the raised ones.
"""

import resource

USUAL_OPEN_FILES = 65536
"""For all but the data. A container's hard limit can be a billion, and some programs visit each one."""
MORE_OPEN_FILES = (
    "Raise the hard limit. With docker run, pass `--ulimit nofile=1048576`. For ssh, set `nofile` in "
    "/etc/security/limits.conf. For slurmd or containerd, set LimitNOFILE in its service."
)


def allow_open_files(for_data: int) -> int:
    """Make room for that many files beside the usual ones, if possible. Return the limit now in force."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, min(hard, for_data + USUAL_OPEN_FILES))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit


def allow_locked_memory() -> None:
    """InfiniBand locks the memory that it sends from."""
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))
