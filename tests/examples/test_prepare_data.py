"""Data sets cannot be downloaded in a test, so `hf` is a stand-in that copies from a folder."""

import os

import pyarrow
import pyarrow.parquet
import pytest

from tests.examples.scripts import (
    RECIPES,
    STAND_INS,
    environment,
    lines,
    printed_command,
    run,
    with_stand_ins,
)

SCRIPT = RECIPES / "prepare-data.sh"


def publish(folder, count):
    folder.mkdir(parents=True)
    for index in range(count):
        pyarrow.parquet.write_table(pyarrow.table({"text": ["some text"] * 100}), folder / f"{index}.parquet")


def test_goes_on_after_a_failure_and_shows_only_the_whole_corpus(tmp_path, output):
    publish(tmp_path / "HuggingFaceFW/fineweb/sample/100BT", 3)
    variables = with_stand_ins(HUB=tmp_path, OUTPUT_DIR=tmp_path, DATA_PATH=f"{output}/")
    assert run(SCRIPT, "fineweb", FAILING="1.parquet", **variables).returncode
    assert not output.exists()
    assert "was begun with" in run(SCRIPT, "fineweb", TOKENIZER="other", **variables).stderr
    assert run(SCRIPT, "fineweb", **variables).returncode == 0
    assert len(list(output.glob("*.idx"))) == 3
    assert len(lines(tmp_path / "commands")) == 4
    assert "exists" in run(SCRIPT, "fineweb", **variables).stderr


@pytest.mark.slow
def test_makes_a_folder_that_the_recipes_take(tmp_path, output, tokenizer):
    publish(tmp_path / "Skylion007/openwebtext/plain_text", 1)
    (tmp_path / "hf").symlink_to(STAND_INS / "hf")
    variables = {
        "PATH": f"{tmp_path}{os.pathsep}{environment()['PATH']}",
        "HUB": tmp_path,
        "DATA_PATH": output,
    }
    result = run(SCRIPT, "openwebtext", "--workers", "1", TOKENIZER=tokenizer, **variables)
    assert result.returncode == 0, result.stderr
    assert "1,000" in result.stdout and ".partial" not in result.stdout
    words = printed_command(RECIPES / "296m.sh", OUTPUT_DIR="run", **variables)
    assert {"2000", f"{output}/0_text_document", str(tokenizer)} <= set(words)
