"""`dirgeo eval RUN` scores each checkpoint once, and keeps no score of what has changed."""

import json
import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_ext.analysis.evaluation import Evaluation
from megatron_ext.cli.main import main
from megatron_ext.convert import export_checkpoint, import_model
from megatron_ext.experiments import checkpoint_scores
from megatron_ext.hf import read_config
from megatron_ext.hf.as_trained import trained_context
from tests.analysis.eval_tasks import questions, write_lines
from tests.support.hf_models import byte_tokenizer
from tests.support.training import Trainer


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Saved at step 2 with its edit, at 4 in mid-ramp, and at 6 without the edit."""
    folder = tmp_path_factory.mktemp("scored")
    byte_tokenizer().save_pretrained(folder / "tokenizer")
    flags = "--dirgeo-site value-full --dirgeo-ramp-out 3 5 --num-layers 1 --save-interval 2"
    tokenizer = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model", folder / "tokenizer"
    write_lines(folder / "text.jsonl", [{"text": str(question)} for question in questions(40)])
    preprocess = f"--input {folder}/text.jsonl --tokenizer {folder}/tokenizer --output-prefix {folder}/own"
    assert main(["preprocess", *preprocess.split(), "--workers", "1"]) == 0
    Trainer(folder / "own_text_document", folder)(
        flags, "--max-position-embeddings 64", *tokenizer, "--save", folder / "run"
    )
    return folder / "run"


@pytest.fixture(autouse=True)
def exported(trained, tmp_path, monkeypatch):
    """The steps that have been exported so far."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained, "run")
    write_lines("quiz.jsonl", questions(4))
    steps = []

    def counted(folder, *args, **kwargs):
        steps.append(int(folder.name[-1]))
        return export_checkpoint(folder, *args, **kwargs)

    monkeypatch.setattr(checkpoint_scores, "export_checkpoint", counted)
    monkeypatch.setattr("megatron_ext.analysis.report.plots.figure_bytes", lambda *_: b"a plot")
    return steps


def reach(step):
    Path("run/latest_train_state.pt").unlink(missing_ok=True)
    Path("run/latest_checkpointed_iteration.txt").write_text(str(step))


def evaluate(*flags, run="run"):
    return main(["eval", run, "--tasks", "quiz.jsonl", "--output", "along.json", "--no-verify", *flags])


def steps():
    return [row.step for row in Evaluation.load("along.json").rows]


def test_only_new_and_changed_checkpoints_are_scored(exported, capsys):
    reach(2)
    assert evaluate() == 0 and steps() == exported == [2]
    reach(6)
    shutil.rmtree("run/iter_0000002")  # as a limit on the number of checkpoints does
    Path("run").rename("moved")
    assert evaluate(run="moved") == 0 and steps() == exported == [2, 4, 6]
    printed = capsys.readouterr()
    assert "value-full, parallel scale 0.5" in printed.out and "it/s" not in printed.err
    Path("moved").rename("run")
    with Path("run/iter_0000004/run_config.yaml").open("a") as file:
        file.write("# saved again\n")
    assert evaluate() == 0 and exported == [2, 4, 6, 4]
    reach(4)  # the run has gone back
    assert evaluate() == 0 and steps() == [2, 4] and len(exported) == 4


def test_scores_of_other_tasks_or_runs_are_neither_reused_nor_lost(exported, monkeypatch, capsys):
    reach(2)
    assert evaluate() == 0
    before = Path("along.json").read_bytes()
    write_lines("quiz.jsonl", [question | {"gold": 0} for question in questions(4)])
    assert evaluate() == 1 and "tasks or the settings have changed" in capsys.readouterr().err
    write_lines("quiz.jsonl", questions(4))
    monkeypatch.setattr(checkpoint_scores, "history_of", lambda *_: type("History", (), {"run": "another"}))
    assert evaluate() == 1 and "Pass that run too" in capsys.readouterr().err
    assert Path("along.json").read_bytes() == before and exported == [2]
    assert evaluate("--overwrite") == 0 and exported == [2, 2]


def test_following_ends_with_the_run_and_feeds_its_boards(exported, monkeypatch):
    for tracker in Path("run").glob("latest_*"):
        tracker.unlink()
    saves = iter((2, 2, 6))
    monkeypatch.setattr(checkpoint_scores, "time", type("Clock", (), {"sleep": lambda _: reach(next(saves))}))
    monkeypatch.setattr(
        "megatron_ext.experiments.score_boards.EVENT_FILES", "none"
    )  # keep out of the original's
    for _ in range(2):
        assert evaluate("--follow", "--tensorboard") == 0 and exported == [2, 4, 6]
    result, board = Evaluation.load("along.json"), EventAccumulator("run/tensorboard/scores").Reload()
    logged = [(point.step, point.value) for point in board.Scalars("scores/quiz")]
    assert logged == [(row.step, row.scores["quiz"].value) for row in result.rows]


def test_a_checkpoint_that_was_cut_short_is_passed_over(capsys):
    next(Path("run/iter_0000002").glob("*.distcp")).unlink()
    reach(4)
    assert evaluate() == 0 and steps() == [4]
    assert evaluate("--wandb") == 1 and "without --wandb-project" in capsys.readouterr().err


@pytest.mark.slow
def test_scores_go_to_weights_and_biases(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    read = checkpoint_scores.saved_arguments
    project = {"wandb_project": "own", "wandb_exp_name": "first"}
    monkeypatch.setattr(
        checkpoint_scores, "saved_arguments", lambda x: type(read(x))(**vars(read(x)) | project)
    )
    assert evaluate("--wandb") == 0
    (log,) = Path("run/wandb").glob("offline-*/*.wandb")
    content = log.read_bytes()
    assert b"first-scores" in content and content.count(b"scores/quiz") >= 3 and b"--tasks" not in content


def test_an_export_records_its_trained_positions_and_its_card_the_edit():
    for step, sentence in (2, None), (4, "saved during that ramp"), (6, "ramped out from step 3 to step 5."):
        export_checkpoint("run", out := Path(f"at-{step}"), iteration=step, verify=False)
        card = (out / "README.md").read_text()
        assert ("trained with the edit `value-full" in card) == bool(sentence) and (sentence or "") in card
    config = json.loads((out / "config.json").read_text())
    assert (config["max_position_embeddings"], config["dirgeo_trained_as"]["context"]) == (64, 16)
    assert main(["eval", str(out), "--tasks", "quiz.jsonl", "--output", "one.json"]) == 0
    (row,) = Evaluation.load("one.json").rows
    assert (row.exported_step, row.context) == (6, 16)
    assert main(["card", str(out.rename("moved")), "--scores", "one.json"]) == 0
    Path("moved/config.json").write_text(json.dumps(config | {"layer_norm_epsilon": 0.1}))
    assert main(["card", "moved", "--scores", "one.json"]) == 1


def test_an_export_remembers_an_earlier_edit_and_a_longer_context(trained):
    flags = "--load run --save on --dirgeo-site residual-mlp --dirgeo-change-edit"
    flags += " --seq-length 8 --dirgeo-change seq_length"
    shared = "--num-layers 1 --max-position-embeddings 64 --train-iters 7 --save-interval 1"
    tokenizer = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model", trained.parent / "tokenizer"
    Trainer(trained.parent / "own_text_document", Path.cwd())(flags, shared, *tokenizer)
    export_checkpoint("on", out := Path("out"), verify=False)
    assert (
        "without an edit, and from step 7 on with the edit `residual-mlp" in (out / "README.md").read_text()
    )
    assert json.loads((out / "config.json").read_text())["dirgeo_trained_as"]["context"] == 16
    import_model(out, "imported", verify=False)
    export_checkpoint("imported", "back", verify=False)
    assert trained_context(read_config("back")[0]) == 16
