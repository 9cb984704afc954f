"""Follow each tutorial as a reader would: in an empty folder, at its own size, with the published models."""

import json
import os
import subprocess
import sys

import pytest

from tests.docs.pages import PAGES, TUTORIALS, shell_blocks

pytestmark = pytest.mark.slow


def follow(name, folder):
    """Return what the commands printed. The tests' own environment takes the place of `make setup`."""
    lines = [line for block in shell_blocks(PAGES[f"docs/tutorials/{name}.md"]) for line in block]
    lines.remove("make setup")
    (folder / ".venv").symlink_to(sys.prefix)
    variables = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    options = {"cwd": folder, "env": variables, "stdin": subprocess.DEVNULL, "timeout": 1800}
    run = subprocess.run(["bash", "-ec", "\n".join(lines)], capture_output=True, text=True, **options)
    print(run.stdout, run.stderr[-4000:])
    assert run.returncode == 0
    return run.stdout


def test_each_tutorial_is_followed_here():
    assert TUTORIALS == ["docs/tutorials/edit-and-score.md", "docs/tutorials/text-to-verdict.md"]


def test_from_text_to_a_verdict(tmp_path):
    printed = follow("text-to-verdict", tmp_path)
    _, edited = json.loads((tmp_path / "first-ab/ab/results.json").read_text())["arms"]
    assert edited["verdict"] in ("helps", "hurts", "cannot tell")
    assert " ".join(printed.split()).count(edited["verdict_sentence"]) == 2  # from `ab` and from `compare`
    assert (tmp_path / "first-ab/ab/report.html").exists()


def test_from_a_pretrained_model_to_an_edited_and_scored_one(tmp_path):
    printed = follow("edit-and-score", tmp_path)
    rows = json.loads((tmp_path / "first-edit/scores.json").read_text())["rows"]
    stock, gentle, harsh = (row["summary"]["next-word"]["value"] for row in rows)
    assert printed.count("The capital of France is") == 3
    assert abs(gentle - stock) < 0.04 and harsh < stock - 0.08
