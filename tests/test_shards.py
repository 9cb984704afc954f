"""The runner of the slow tests. It ends all its descendants, so it never runs in pytest's own process."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import yaml

from scripts import shards


def limited(code, **limits):
    """The usage of a made-up test file, and what that printed."""
    runner = (
        f"import json, sys; from scripts import shards; vars(shards).update({limits}); "
        f"print(json.dumps(vars(shards.run_limited([sys.executable, '-uc', {code!r}], 'file'))))"
    )
    *printed, usage = subprocess.check_output(
        [sys.executable, "-c", runner], cwd=shards.ROOT, text=True
    ).split("\n")[:-1]
    return shards.Usage(**json.loads(usage)), printed


def test_a_file_leaves_no_process_and_no_temporary_file():
    usage, (child, path) = limited(
        "import subprocess, tempfile; "
        "print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid); "
        "print(path := tempfile.mkstemp()[1]); open(path, 'wb').write(b'x' * 10**7)"
    )
    assert (usage.outcome, usage.processes_left, usage.temporary_files) == ("passed", 1, 0.01)
    assert not psutil.pid_exists(int(child)) and not Path(path).exists()


def test_a_file_is_stopped_at_the_cap_on_memory():
    usage, _ = limited("import time; held = b'x' * 10**8; time.sleep(600)", MOST_GIGABYTES=0.05)
    assert usage.outcome == "stopped at 0.05 GB of memory"


def test_each_file_is_in_one_shard_and_the_work_is_even():
    assert shards.deal({"a": 3, "b": 9, "c": 5, "d": 4, "e": 3}, 2) == [["b", "a"], ["c", "d", "e"]]


def test_the_nightly_workflow_runs_every_shard():
    workflow = yaml.safe_load((shards.ROOT / ".github/workflows/full.yml").read_text())
    assert workflow["jobs"]["shard"]["strategy"]["matrix"]["shard"] == [*range(1, shards.SHARDS + 1)]
