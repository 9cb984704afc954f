"""Time `dirgeo eval` beside `lm_eval`, as whole commands, with the same model, task and settings.

The smaller number of questions shows the start-up, and the larger one the scoring.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from megatron_ext.cli.shared.console import print_table

WORDS = "the a of river stone bridge carries opens under light market every winter north small old road"


def write_task(folder: Path, count: int) -> Path:
    """Write questions of about the length of ARC's, with four choices each."""
    draw = random.Random(count)

    def text(least: int, most: int) -> str:
        return " ".join(draw.choices(WORDS.split(), k=draw.randint(least, most)))

    rows = (
        {"query": text(10, 40), "choices": [text(2, 8) for _ in range(4)], "gold": 0} for _ in range(count)
    )
    (data := folder / f"{count}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {
        "task": "own",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "query",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (path := data.with_suffix(".yaml")).write_text(json.dumps(task))
    return path


def seconds(*arguments: object) -> tuple[float, float]:
    """Run a module, and return its wall time and its CPU time."""

    def now() -> tuple[float, float]:
        return time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = now()
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True, capture_output=True)
    after = now()
    return after[0] - before[0], after[1] - before[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--questions", type=int, nargs="+", default=[2, 64])
    parser.add_argument("--device", default="cpu")
    args, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for count in args.questions:
            shared = "--tasks", write_task(Path(folder), count), "--device", args.device
            ours = seconds("megatron_ext.cli", "eval", args.model, *shared, "--dtype", "float32")
            model = f"pretrained={args.model},dtype=float32"
            theirs = seconds("lm_eval", "--model_args", model, *shared, "--batch_size", 8)
            for clock, a, b in zip(("wall", "CPU"), ours, theirs, strict=True):
                rows.append((count, clock, f"{a:.1f}", f"{b:.1f}", f"{a / b:.2f}"))
    print_table(("questions", "seconds", "dirgeo eval", "lm_eval", "ratio"), rows)


if __name__ == "__main__":
    main()
