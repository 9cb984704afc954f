import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.serving.environment import BIN, ENGINE, variables


@pytest.fixture(scope="session")
def engine(tmp_path_factory):
    """`engine(folder, prompt, **options)` gives vLLM's two passes, or else the text of its error."""
    scratch = tmp_path_factory.mktemp("engines")
    reading, writing = os.pipe()  # since vLLM logs to standard output
    command = [BIN / "python", Path(__file__).with_name("engines.py"), str(writing)]
    environment = variables(scratch) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    pipes = {"stdin": subprocess.PIPE, "pass_fds": [writing], "text": True}
    with (
        subprocess.Popen(command, cwd=scratch, env=environment, **pipes) as process,
        os.fdopen(reading) as answers,
    ):
        os.close(writing)

        def run(folder, prompt, variables=(), **options):
            request = {"folder": str(folder), "prompt": prompt, "options": ENGINE | options}
            print(json.dumps(request | {"variables": dict(variables)}), file=process.stdin, flush=True)
            return json.loads(answers.readline())

        yield run
