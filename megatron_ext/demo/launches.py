"""Train tiny models side by side through the `deepspeed` launcher, with their output in log files."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ..analysis.comparison.runs import CHECKPOINTS, TENSORBOARD
from ..errors import DirgeoError
from .corpus import DemoCorpus

LOG = "train.log"

# A Llama-style model of a million parameters. In fp32, which on a GPU too means torch's attention.
MODEL = """
--num-layers 4 --hidden-size 128 --num-attention-heads 4 --ffn-hidden-size 352 --swiglu
--normalization RMSNorm --position-embedding-type rope --disable-bias-linear
--seq-length 256 --max-position-embeddings 256
--attention-dropout 0 --hidden-dropout 0 --transformer-impl local --micro-batch-size 8 --global-batch-size 8
--lr 2e-3 --min-lr 2e-4 --lr-decay-style cosine --lr-warmup-fraction 0.05 --adam-beta2 0.95 --weight-decay 0.1
--full-validation --multiple-validation-sets --eval-iters 1
--eval-micro-batch-size 1 --eval-global-batch-size 1
--tokenizer-type HuggingFaceTokenizer --num-workers 0 --log-interval 1 --log-timers-to-tensorboard
"""


@dataclass(frozen=True)
class Launch:
    """One training run of the demo's model."""

    site: str
    seed: int
    folder: Path

    def command(self, corpus: DemoCorpus, steps: int) -> list[str]:
        """The seed alone fixes the first weights and the order of the data, as an edit adds no parameter."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0]
        device = ["--include", f"localhost:{visible}"] if visible.isdecimal() else ["--num_gpus", "1"]
        # A cluster's own hostfile would spread this over its nodes.
        launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--hostfile", os.devnull, *device]
        interval = max(steps // 5, 1)
        flags = {
            "--dirgeo-site": self.site,
            "--dirgeo-log-interval": interval,
            "--seed": self.seed,
            "--train-iters": steps,
            "--eval-interval": interval,
            "--tokenizer-model": corpus.tokenizer,
            "--train-data-path": corpus.training,
            "--valid-data-path": corpus.validation,
            "--data-cache-path": self.folder / "data-cache",
            "--save": self.folder / CHECKPOINTS,
            "--tensorboard-dir": self.folder / TENSORBOARD,
        }
        pairs = (str(word) for pair in flags.items() for word in pair)
        return [*launcher, "--module", "megatron_ext.training", *MODEL.split(), *pairs]


def train_together(
    launches: Sequence[Launch], corpus: DemoCorpus, steps: int, on_step: Callable[[Launch, int, float], None]
) -> None:
    """`on_step` is told each run's latest step and training loss, about once a second."""
    with ExitStack() as stack:
        threads = max((os.cpu_count() or 1) // len(launches), 1)
        running = {
            launch: stack.enter_context(_started(launch, launch.command(corpus, steps), min(threads, 4)))
            for launch in launches
        }
        while running:
            time.sleep(1)
            for launch, process in list(running.items()):
                code, log = process.poll(), (launch.folder / LOG).read_text(errors="replace")
                if found := re.findall(r"iteration +(\d+)/.*lm loss: (\S+)", log[-20_000:]):
                    on_step(launch, int(found[-1][0]), float(found[-1][1]))
                if code:
                    raise DirgeoError(f"Training {launch.site} failed. See {launch.folder / LOG}")
                if code == 0:
                    del running[launch]


@contextmanager
def _started(launch: Launch, command: list[str], threads: int) -> Iterator[subprocess.Popen[bytes]]:
    launch.folder.mkdir(parents=True)
    with (launch.folder / LOG).open("w") as log:
        print(shlex.join(command), file=log, flush=True)
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)
    try:
        yield process
    finally:
        # The launcher passes no signal on to its ranks, so the whole group is stopped.
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
