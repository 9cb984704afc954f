import json
import random
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from megatron_ext.cli.main import main
from megatron_ext.demo import corpus
from megatron_ext.demo.corpus import PASSAGE_CHARS, read_passages
from megatron_ext.files import ownership
from tests.support.training import read_curves


def test_own_text_is_cut_into_passages_and_none_is_lost(tmp_path):
    lines = [f"line {number} of my notes" for number in range(6000)] + ["x" * 5000]
    (text := tmp_path / "notes.txt").write_text("\r\n".join(lines), encoding="utf-16")
    passages = read_passages([text])
    assert max(map(len, passages)) <= PASSAGE_CHARS
    assert sum(map(len, passages)) == len("\n".join(lines)) + 1


@pytest.mark.parametrize("words", [["one ", "two ", "three, ", "four\n"], [*"山川草木日月", "。"]])
def test_the_length_of_a_choice_does_not_give_the_answer_away(tmp_path, words):
    passages = ["".join(random.Random(seed).choices(words, k=2000)) for seed in range(3)]
    tokenizer = corpus._train_tokenizer(passages, tmp_path, corpus.VOCABULARY)
    for question in corpus._questions(passages, tokenizer):
        prompt = question["query"] + " " * (not question["query"][-1].isspace())
        assert len(set(question["choices"])) == 4
        assert len({(len(x), len(tokenizer.encode(prompt + x))) for x in question["choices"]}) == 1


def test_mistakes_touch_nothing(tmp_path, capsys):
    (text := tmp_path / "short.txt").write_text("Too little.")
    assert main(["demo", "--text", str(text), "--output", str(tmp_path / "out")]) == 1
    assert "needs 100,000" in capsys.readouterr().err
    assert main(["demo", "--output", str(tmp_path), "--overwrite"]) == 1
    assert list(tmp_path.iterdir()) == [text]


@pytest.mark.slow
def test_the_demo_on_own_text_in_a_folder_with_an_awkward_name(tmp_path):
    text, out = Path(sysconfig.get_path("stdlib"), "argparse.py"), tmp_path / "my [demo]"
    (copy := tmp_path / "text.txt").write_text(text.read_text() * 2)
    command = [sys.executable, "-m", "megatron_ext.cli", "demo", "--steps", "8", "--json"]
    result = json.loads(subprocess.check_output([*command, "--text", copy, "--output", out], cwd=tmp_path))
    assert [arm["edit"]["sites"] for arm in result["arms"]] == [
        ["none"],
        ["value-full"],
        ["value-exclude-self"],
    ]
    assert all(arm["loss"]["mean"] < arm["loss_curve"]["1"] for arm in result["arms"])
    assert all(arm["zero_shot"]["mean"]["score"] for arm in result["arms"])
    assert all(result["samples"].values())
    assert [warning[:15] for warning in result["warnings"]] == ["One paired seed"]
    # One seed gives one start: the first layer has seen no edit when it is first measured.
    first = [read_curves(out / site / "tensorboard") for site in result["samples"]]
    assert len({curves["dirgeo/value-parallel-ratio/layer-00"][1] for curves in first}) == 1
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert not ownership.foreign_in(out)
