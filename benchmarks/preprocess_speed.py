"""CPU time and memory of `dirgeo preprocess` on one core, start-up included, beside Megatron's way.

The text is the installed packages' Python files, each taken once. Megatron's `tools/preprocess_data.py` is
not in its wheel, so its steps are run here in one process, with Megatron's own tokenizer and builder.
"""

import argparse
import filecmp
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from megatron_ext.cli.shared import console

MEGATRONS_STEPS = """
import json, sys
from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder
from megatron.core.tokenizers.text.libraries.huggingface_tokenizer import HuggingFaceTokenizer
source, name, prefix = sys.argv[1:]
tokenizer = HuggingFaceTokenizer(name)
builder = IndexedDatasetBuilder(f"{prefix}_text_document.bin", DType.optimal_dtype(tokenizer.vocab_size))
for line in open(source):
    ids = [*tokenizer.text_to_ids(json.loads(line)["text"]), tokenizer.eod]
    builder.add_document(ids, [len(ids)])
builder.finalize(f"{prefix}_text_document.idx")
"""


@dataclass(frozen=True)
class Run:
    text: str
    tool: str
    cpu_seconds: float
    peak_mib: int
    same_bytes: bool


def write_corpus(path: Path, megabytes: int) -> str:
    seen, size = set(), 0
    with path.open("w") as file:
        for source in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")):
            text = source.read_text(errors="replace")
            if text.strip() and hash(text) not in seen and size < megabytes * 1e6:
                seen.add(hash(text))
                size += len(text.encode())
                print(json.dumps({"text": text}), file=file)
    return f"{size / 1e6:.0f} MB"


def measure(command: list[str], checkout: Path) -> tuple[float, int]:
    """Return the CPU seconds of the command and its workers, and the most memory that they held together."""
    before, peak = os.times(), 0
    variables = os.environ | {"PYTHONPATH": str(checkout), "TOKENIZERS_PARALLELISM": "false"}
    with subprocess.Popen(command, cwd=checkout, env=variables, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):  # a process has just ended
                parent = psutil.Process(process.pid)
                peak = max(peak, sum(each.memory_info().rss for each in (parent, *parent.children())))
            time.sleep(0.2)
    if process.returncode:
        sys.exit(process.returncode)
    after = os.times()
    seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return round(seconds, 1), peak >> 20


def compare(text: str, corpus: Path, tokenizer: str, other: Path | None) -> list[Run]:
    ours = [sys.executable, "-m", "megatron_ext.cli", "preprocess", "--workers", "1", "--input", str(corpus)]
    ours += ["--tokenizer", tokenizer, "--output-prefix"]
    here = Path(__file__).parents[1]
    tools = {"dirgeo": (ours, here), **({f"dirgeo in {other}": (ours, other.resolve())} if other else {})}
    tools["Megatron's steps"] = [sys.executable, "-c", MEGATRONS_STEPS, str(corpus), tokenizer], here
    runs = []
    for number, (tool, (command, checkout)) in enumerate(tools.items()):
        seconds, peak = measure([*command, f"{corpus}-{number}"], checkout)
        files = ([f"{corpus}-{n}_text_document.{suffix}" for n in (0, number)] for suffix in ("bin", "idx"))
        runs.append(Run(text, tool, seconds, peak, all(filecmp.cmp(a, b, shallow=False) for a, b in files)))
        console.note(str(runs[-1]))
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--checkout", type=Path, help="also run the dirgeo of this folder")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        line, corpus = Path(folder, "line.jsonl"), Path(folder, "corpus.jsonl")
        line.write_text('{"text": "One line of text."}\n')
        runs = compare("one line", line, args.tokenizer, args.checkout)
        runs += compare(write_corpus(corpus, args.megabytes), corpus, args.tokenizer, args.checkout)
    if args.json:
        console.print_json([asdict(run) for run in runs])
    else:
        columns = ["text", "tool", "CPU seconds", "peak MiB", "same bytes"]
        console.print_table(columns, (list(asdict(run).values()) for run in runs))


if __name__ == "__main__":
    main()
