"""Each command refuses, before its work, to replace what the user added or changed."""

import shutil
from pathlib import Path

import pytest

from megatron_ext.cli.main import main
from megatron_ext.files import ownership
from tests.support.hf_models import save_tiny_model
from tests.support.snapshots import snapshot

RELEASE = Path(__file__).parents[1] / "released/915f326.tar.xz"
TEXT = "--input text.jsonl --max-tokens 32"
KEEP = "--make wanda-2of4 --calibration text.jsonl --calibration-windows 1 --keep-models kept"
COMMANDS = {
    "export runs/edited/checkpoints out --no-verify": "out",
    "import runs/edited/hf out --no-verify": "out",
    "edit runs/none/hf out --site value-full": "out",
    "compare runs/none runs/edited --output out": "out",
    f"sweep runs/none/hf {TEXT} --site value-full --parallel-scales 0 --perp-scales 1 --output out": "out",
}
SLOW_COMMANDS = {
    f"profile runs/none/hf {TEXT} --output out": "out",
    f"compression runs/none/hf {TEXT} {KEEP} --output out": "kept/wanda-2of4",
}


@pytest.fixture
def dirgeo(tmp_path, monkeypatch, capsys):
    shutil.unpack_archive(RELEASE, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)

    def run(command, refusal=None):
        before = snapshot(tmp_path)
        status, errors = main(command.split()), capsys.readouterr().err
        assert status == bool(refusal), errors
        assert not refusal or (refusal in errors and snapshot(tmp_path) == before), errors

    return run


@pytest.mark.parametrize(
    ("command", "folder"),
    [*COMMANDS.items(), *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW_COMMANDS.items())],
    ids=lambda text: text.split()[0],
)
def test_a_folder(dirgeo, command, folder):
    dirgeo(command)
    command, ours = f"{command} --overwrite", Path(folder, ownership.contents(Path(folder))[-1])
    (mine := ours.with_stem(f"{ours.stem}-2")).touch()
    dirgeo(command, f"{mine.name} was not written by dirgeo")
    mine.unlink()
    ours.write_bytes(ours.read_bytes() + b"\n")
    dirgeo(command, f"{ours.name} has changed")
    ours.rename("moved")
    dirgeo(command)


def test_a_stock_model_is_not_ours(dirgeo):
    save_tiny_model(Path("out"))
    dirgeo("edit runs/none/hf out --site value-full --overwrite", "config.json was not written by dirgeo")


@pytest.mark.parametrize("model", ["new", "runs/edited/hf"])
def test_card_and_refresh_keep_an_export_replaceable(dirgeo, model):
    export = f"export runs/edited/checkpoints {model} --no-verify --overwrite"
    if not Path(model).exists():
        dirgeo(export)
    dirgeo(f"card {model} --license mit")
    dirgeo(f"refresh {model}")
    dirgeo(export)
    with Path(model, "README.md").open("a") as card:
        card.write("Our own words.\n")
    dirgeo(f"card {model} --license mit")
    dirgeo(export, "README.md has changed")


def test_the_files_of_eval(dirgeo):
    command = "eval runs/none --tasks quiz.jsonl --overwrite --output"
    dirgeo(f"{command} text.jsonl", "text.jsonl was not written by dirgeo")
    Path("scores.png").write_text("my own plot")
    dirgeo(f"{command} scores.json", "scores.png was not written by dirgeo")


def test_a_demo(dirgeo):
    Path("ab/.dirgeo-demo").touch()
    dirgeo("demo --output ab --overwrite", "none-seed1235/")
