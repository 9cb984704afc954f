"""Time what a resume checks before its first step, for one huge shard and for many small ones.

A real launch saves a checkpoint. A second one resumes it with another seed and a longer run, so that every
check has work to do, and stops before Megatron builds its indexes. It is one rank, which reads every shard.
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy

from megatron_ext.compat import prepare_megatron
from megatron_ext.compat.patching import wrap

CORPORA = {"1 shard of a billion tokens": (1, 10**9), "1,000 shards of 100,000 tokens": (1000, 10**5)}
DOCUMENT, BATCH, LIMIT = 1000, 10**7, 2.0
FLAGS = """--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 256
    --micro-batch-size 2 --lr 1e-3 --train-iters 2000 --eval-iters 0 --eval-interval 9999 --num-workers 0
    --tokenizer-type NullTokenizer --vocab-size 96 --split 1,0,0 --dirgeo-site value-full --save-interval 1
    --max-position-embeddings 256 --exit-interval 1"""
RESUME = "--seed 7 --train-iters 4000 --dirgeo-change seed"


def write_shards(folder: Path, count: int, tokens: int) -> list[str]:
    from megatron_ext.data.encoder import Encoded
    from megatron_ext.data.writer import write_dataset
    from megatron_ext.shard_record import SUFFIX, ShardRecord
    from megatron_ext.tokenizer import TokenizerDigest

    draw, size = numpy.random.default_rng(0), min(tokens, BATCH)
    prefixes = [str(folder / f"shard-{number}") for number in range(count)]
    for prefix in prefixes:
        ids = draw.integers(95, size=size, dtype="uint16")
        batch = Encoded(ids, numpy.full(size // DOCUMENT, DOCUMENT), 0)
        write_dataset([batch] * (tokens // size), Path(f"{prefix}.bin"), Path(f"{prefix}.idx"), "uint16")
        ShardRecord(TokenizerDigest(96, 95), []).write(Path(f"{prefix}{SUFFIX}"), Path(f"{prefix}.bin"))
    return prefixes


def launch(flags: list[str], log: Path, results: Any = None) -> None:
    """Run the launch script's `main`. With `results`, time the checks and stop after them."""
    from megatron.training.callbacks import Callback

    from megatron_ext.training import configure, main
    from megatron_ext.training.checks import preflight
    from megatron_ext.training.resume import loading

    spent = {"wall": 0.0, "cpu": 0.0}

    def timed(function: Any, *args: Any, **kwargs: Any) -> Any:
        wall, cpu = time.perf_counter(), time.process_time()
        result = function(*args, **kwargs)
        spent.update(
            wall=spent["wall"] + time.perf_counter() - wall, cpu=spent["cpu"] + time.process_time() - cpu
        )
        return result

    class Stop(Callback):
        def on_data_init_start(self, context: Any) -> None:
            results.put(spent)
            sys.exit()

    checks = {
        configure: ("_find_start", "_check", "_check_declarations"),
        preflight: ("check_shards",),
        preflight.Preflight: ("settle_definition",),
        preflight.SafeSaving: ("claim",),
        loading: ("compare_request",),
    }
    for module, names in checks.items():
        for name in names:
            wrap(module, name)(timed)
    sys.argv[1:] = flags
    with log.open("w") as stream, contextlib.redirect_stdout(stream):
        main([Stop()] if results else [])


def measure(folder: Path, count: int, tokens: int) -> dict[str, float]:
    """Each launch needs a process of its own, since Megatron's state is global."""
    blend = [word for prefix in write_shards(folder, count, tokens) for word in ("1", prefix)]
    flags = [
        *FLAGS.split(),
        "--data-path",
        *blend,
        "--load",
        str(folder / "run"),
        "--save",
        str(folder / "run"),
    ]
    context, log = multiprocessing.get_context("fork"), folder / "log"
    results = context.SimpleQueue()
    for arguments in (flags, log), ([*flags, *RESUME.split()], log, results):
        process = context.Process(target=launch, args=arguments)
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(log.read_text()[-2000:])
    if "the data does not go on" not in log.read_text():
        sys.exit("The resume did not notice its new seed.")
    return results.get()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--folder", type=Path, help="where to write 2 GB of tokens (default: a temporary folder)"
    )
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUDA does not survive a fork, and the checks do not use it
    prepare_megatron()
    slowest = 0.0
    for name, (count, tokens) in CORPORA.items():
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            spent = measure(Path(folder), count, tokens)
        print(f"{name}: {spent['wall']:.2f} s, of which {spent['cpu']:.2f} s on the CPU", flush=True)
        slowest = max(slowest, spent["wall"])
    sys.exit(f"That is over the limit of {LIMIT:g} s." if slowest > LIMIT else 0)


if __name__ == "__main__":
    main()
