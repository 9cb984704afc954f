"""Write the task files that the tests of `dirgeo eval` score."""

import json
import random
from pathlib import Path


def questions(count=24):
    generator = random.Random(0)

    def word():
        return "".join(generator.choices("abcdefgh", k=generator.randint(2, 5)))

    queries = ["{{ 7 * 7 }}", "42", *(" ".join(word() for _ in range(n % 3 + 1)) for n in range(count - 2))]
    return [
        {"query": q, "choices": [word(), word(), word()], "gold": generator.randrange(3)} for q in queries
    ]


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def write_yaml_task(path, data="quiz.jsonl", **changes):
    config = {
        "task": Path(path).stem,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(Path(data).absolute())}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "query",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    Path(path).write_text(json.dumps(config | changes))
