"""Time a launch from its command to the end of step 1, beside stock Megatron with the same flags.

Both models are small enough that the step itself is short. The launches take turns, on one rank.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from megatron_ext.cli.shared.console import print_table

from .resume_checks import write_shards

FLAGS = """--seq-length 64 --max-position-embeddings 64 --micro-batch-size 1 --lr 1e-3 --train-iters 2000
    --eval-iters 0 --eval-interval 9999 --log-interval 1 --num-workers 0 --save-interval 9999 --split 1,0,0
    --tokenizer-type NullTokenizer --vocab-size 96 --position-embedding-type rope --transformer-impl local
    --no-gradient-accumulation-fusion --no-persist-layer-norm --no-masked-softmax-fusion --no-rope-fusion"""
MODELS = {
    "2 layers of 32": "--num-layers 2 --hidden-size 32 --num-attention-heads 4",
    "24 layers of 256": "--num-layers 24 --hidden-size 256 --num-attention-heads 4",
}
COMMANDS = {
    "dirgeo": "megatron_ext.training --dirgeo-site value-full",
    "stock": "benchmarks.stock_pretrain"
    + ("" if torch.cuda.is_available() else " --distributed-backend gloo"),
}


def seconds_to_first_step(words: list[str]) -> tuple[float, float]:
    """Return the wall time and the CPU time at which the launch prints its first loss."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    rank = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "RANK": "0", "WORLD_SIZE": "1"}
    command, log, started = [sys.executable, "-u", "-m", *words], [], time.monotonic()
    with psutil.Popen(
        command, env=os.environ | rank, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as launch:
        for line in launch.stdout:
            log.append(line)
            if "lm loss:" in line:
                seconds = time.monotonic() - started, sum(launch.cpu_times()[:4])
                launch.kill()
                return seconds
    sys.exit("".join(log[-30:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        [shard] = write_shards(Path(folder), 1, 10**7)
        for model, shape in MODELS.items():
            samples: dict[str, list[tuple[float, float]]] = {name: [] for name in COMMANDS}
            for _ in range(options.rounds):
                for name, command in COMMANDS.items():
                    run = tempfile.mkdtemp(dir=folder)
                    places = ["--data-path", shard, "--data-cache-path", run, "--save", f"{run}/checkpoints"]
                    samples[name].append(seconds_to_first_step(f"{command} {FLAGS} {shape}".split() + places))
            for index, clock in enumerate(("wall", "CPU")):
                ours, theirs = (statistics.median(x[index] for x in samples[name]) for name in COMMANDS)
                rows.append((model, clock, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"))
    print_table(("model", "seconds", "dirgeo", "stock Megatron", "ratio"), rows)


if __name__ == "__main__":
    main()
