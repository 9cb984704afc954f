"""Peak memory of `dirgeo preprocess` for an input, and for ten times that input.

The documents are short, because what grows with their number is the likeliest leak. Linux only.
"""

import argparse
import json
import random
import string
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path

import psutil
import pyarrow.json
import pyarrow.parquet

from megatron_ext.cli.shared import console

from .memory import peak_resident_mib


@dataclass(frozen=True)
class Run:
    documents: int
    tokens: int
    main_mib: int
    workers_mib: int
    seconds: int


def write_corpus(path: Path, documents: int) -> None:
    """Made-up words with Zipf's frequencies, about 100 characters per document."""
    generator = random.Random(0)
    words = [
        "".join(generator.choices(string.ascii_lowercase, k=generator.randint(2, 8))) for _ in range(50_000)
    ]
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    lines = path.with_suffix(".jsonl")
    with lines.open("w") as file:
        for _ in range(documents):
            text = " ".join(generator.choices(words, cum_weights=weights, k=generator.randint(4, 28)))
            print(json.dumps({"text": text}), file=file)
    if path.suffix == ".parquet":
        # One row group, the hardest layout to stream.
        pyarrow.parquet.write_table(pyarrow.json.read_json(lines), path, row_group_size=documents)


def measure(corpus: Path, tokenizer: str, workers: int) -> Run:
    command = [sys.executable, "-m", "megatron_ext.cli", "preprocess", "--json", "--input", str(corpus)]
    command += ["--tokenizer", tokenizer, "--workers", str(workers), "--output-prefix", str(corpus)]
    start = time.monotonic()
    peaks: dict[int, int] = {}
    worker_pids = set()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):  # a process has just ended
                children = psutil.Process(process.pid).children()
                worker_pids |= {c.pid for c in children if "megatron_ext.data.workers" in c.cmdline()}
                for pid in (process.pid, *worker_pids):
                    peaks[pid] = peak_resident_mib(pid)
            time.sleep(0.1)
        printed, _ = process.communicate()
    if process.returncode:
        sys.exit(process.returncode)
    [output] = json.loads(printed)["outputs"]
    main_mib = peaks.pop(process.pid)
    seconds = round(time.monotonic() - start)
    return Run(output["documents"], output["tokens"], main_mib, sum(peaks.values()), seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=200_000, help="in the smaller input")
    parser.add_argument("--format", choices=["jsonl", "parquet"], default="jsonl")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    args = parser.parse_args()
    runs = []
    for documents in (args.documents, 10 * args.documents):
        with tempfile.TemporaryDirectory() as folder:
            corpus = Path(folder, f"corpus.{args.format}")
            console.note(f"Writing and preprocessing {documents:,} documents")
            write_corpus(corpus, documents)
            runs.append(measure(corpus, args.tokenizer, args.workers))
    if args.json:
        console.print_json([asdict(run) for run in runs])
    else:
        console.print_table(
            ["documents", "tokens", "main process, MiB", "all workers, MiB", "seconds"],
            ([f"{value:,}" for value in asdict(run).values()] for run in runs),
        )


if __name__ == "__main__":
    main()
