"""The model card has what the Hub shows: the base model, its licence, the tokens, scores and runtimes."""

import json

from huggingface_hub import ModelCard

from megatron_ext import Edit
from megatron_ext.analysis.evaluation.results import Evaluation, Row, Score
from megatron_ext.cli.main import main
from megatron_ext.convert import import_model
from megatron_ext.hf import read_config, save_edited
from tests.convert.conversions import export
from tests.support.hf_models import save_tiny_model

HEADER = "---\nlicense: other\nlicense_name: own\nbase_model: an/ancestor\n---\n"


def card_of(folder):
    return ModelCard.load(folder / "README.md")


def test_the_base_model_and_its_licence_are_inherited(tmp_path, monkeypatch):
    save_tiny_model(snapshot := tmp_path / "cache/models--some--base/snapshots" / ("0" * 40))
    (snapshot / "README.md").write_text(HEADER)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    save_edited("some/base", tmp_path / "edited", Edit("value-full"))
    import_model(tmp_path / "edited", tmp_path / "run", verify=False)
    export(tmp_path / "run", tmp_path / "out", verify=False)
    for card in card_of(tmp_path / "edited"), card_of(tmp_path / "out"):
        assert (card.data.base_model, card.data.license, card.data.license_name) == (
            "some/base",
            "other",
            "own",
        )
        assert "| vLLM | Yes" in card.text and "| llama.cpp and Ollama | No" in card.text
    save_edited(snapshot, tmp_path / "of a folder", Edit("drop-diagonal"))
    card = card_of(tmp_path / "of a folder")
    assert (card.data.base_model, card.data.license) == (None, "other")
    assert "| vLLM | No" in card.text and str(tmp_path) not in card.content


def test_tokens_and_scores(checkpoint, tmp_path, capsys):
    export(checkpoint, out := tmp_path / "out", verify=False)
    assert "on 128 tokens, in 2 steps" in card_of(out).text
    (out / "README.md").write_text(card_of(out).content + "\n## Mine\n")

    def amend(value, model, edit, *flags):
        scores = {"a|<b>": Score("acc", value, 0.01, 5, 40, "", {}, None)}
        Evaluation([Row(str(model), edit, "float32", scores)], {}, {}).save(tmp_path / "scores.json", True)
        return main(["card", str(out), "--scores", str(tmp_path / "scores.json"), *flags])

    edit = read_config(out)[1]
    assert amend(0.25, out, Edit("none")) == 1 and "Run `dirgeo eval`" in capsys.readouterr().err
    assert amend(0.25, "moved", edit) == 1 and "--scored-as" in capsys.readouterr().err
    assert amend(0.25, "moved", edit, "--scored-as", "moved", "--license", "mit", "--json") == 0
    assert json.loads(capsys.readouterr().out)["license"] == "mit"
    assert amend(0.75, out, edit) == 0
    card = card_of(out)
    (result,) = card.data.eval_results
    assert (result.dataset_name, result.metric_value, card.data.license) == ("a|<b>", 0.75, "mit")
    assert r"| a\|\<b\> | acc | 0.75 | 0.73 to 0.77 | 5 | 40 |" in card.text
    assert card.text.count("## Scores") == 1 and "## Mine" in card.text
