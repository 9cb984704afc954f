"""A Slurm of one node, with its own munge and configuration.

Slurm and srun listen on every interface, so all of it runs in a network namespace that has only loopback.
Its daemons find a job's processes by walking /proc, and kill them as root. In a PID namespace they can see no
other process, and all end with it.
"""

import os
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.examples.scripts import environment, require, run
from tests.support.launchers import wait_for
from tests.support.ranks import ROOT

CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MailProg=/bin/true
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=1000
PartitionName=low Nodes=localhost Default=YES PriorityTier=1 GraceTime=300
PartitionName=high Nodes=localhost PriorityTier=2
"""
NAMESPACES = "unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"


class Cluster:
    def __init__(self, folder, holder):
        self.folder = folder
        pids = f"--pid=/proc/{holder.pid}/ns/pid_for_children"
        self.inside = ["nsenter", f"--target={holder.pid}", "--net", "--uts", "--mount", pids, f"--wd={ROOT}"]
        self.variables = {"SLURM_CONF": folder / "slurm.conf"}

    def __call__(self, *command, **variables):
        result = run(*self.inside, *command, cwd=ROOT, **self.variables, **variables)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def state(self, job):
        return self("squeue", "--noheader", "--states=all", "--format=%T", f"--job={job}")

    def outcome(self, job):
        ended = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED")
        wait_for(lambda: self.state(job) in ended, seconds=1200, interval=1)
        return self.state(job)


@contextmanager
def one_node_slurm():
    require("munged", "slurmctld", "slurmd", "sbatch", "unshare", "nsenter", "ip")
    if run(*NAMESPACES, "true").returncode:
        pytest.skip("needs root, for the namespaces")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp")))
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def serve(*command, **variables):
            daemon = subprocess.Popen(command, env=environment(**variables), stdout=log, stderr=log)
            stack.callback(daemon.wait)
            stack.callback(daemon.kill)  # the holder's end takes everything in the namespace with it
            return daemon

        # With no second address, glibc takes the machine to have no IPv4 and resolves nothing.
        setup = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost"
        # bash stays, because the first process must reap the others' orphans.
        holder = serve(*NAMESPACES, "bash", "-c", f"{setup} && touch {folder}/up && sleep 1d; exit")
        wait_for((folder / "up").exists, seconds=60)
        cluster = Cluster(folder, holder)

        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(os.urandom(64))
        folder.chmod(0o755)  # munged wants its socket within everyone's reach
        files = {"socket": "munge", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        options = (f"--{option}={folder / name}" for option, name in files.items())
        serve(*cluster.inside, "munged", "--foreground", *options)
        wait_for((folder / "munge").exists, seconds=60)
        for daemon in ("slurmctld", "slurmd"):
            serve(*cluster.inside, daemon, "-D", **cluster.variables)
        stack.callback(_cancel_all, cluster)
        yield cluster


def _cancel_all(cluster):
    print((cluster.folder / "daemons.log").read_text()[-3000:])  # pytest shows it after a failure
    cluster("scancel", "--user=root")
    wait_for(lambda: not cluster("squeue", "--noheader"), seconds=120, interval=1)
