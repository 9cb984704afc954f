"""Every known route to the unedited model applies the edit, or is refused."""

import copy
import json
import subprocess
import sys

import pytest
import transformers
from torch.testing import assert_close

from megatron_ext import Edit
from megatron_ext.cli.main import main
from megatron_ext.hf import load_model
from tests.hf.exports import CLOSE, EDIT, remote, save_edited_model
from tests.support.hf_models import densely_edited, save_tiny_model, tiny_model, tokens


@pytest.mark.parametrize("load", [remote, load_model])
@pytest.mark.parametrize("edit", [EDIT, Edit("residual-attn")], ids=["value", "residual"])
def test_a_stock_class_refuses_the_config_of_a_loaded_model(tmp_path, load, edit):
    save_edited_model(folder := tmp_path / "model", edit=edit)
    config = load(folder).config
    for build in (
        lambda: transformers.LlamaForCausalLM(config),
        lambda: transformers.LlamaModel(copy.deepcopy(config)),
        lambda: transformers.MistralForCausalLM(config),
        lambda: transformers.LlamaForCausalLM.from_pretrained(folder, config=config),
        lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(config.to_dict())),
    ):
        with pytest.raises(ValueError, match="this model is edited"):
            build()
    tiny_model("llama")  # a stock model of its own config is not affected


def test_a_stock_head_that_builds_its_base_by_the_auto_class_gets_the_edit(tmp_path):
    save_edited_model(folder := tmp_path / "model")
    loaded = remote(folder)
    tagger = transformers.LlamaForTokenClassification(loaded.config)
    tagger.model.load_state_dict(loaded.model.state_dict())
    assert_close(tagger.model(tokens())[0], loaded.model(tokens())[0])


@pytest.mark.parametrize(
    "override",
    [{"architectures": ["Qwen3ForCausalLM"]}, {"model_type": "qwen3"}],
    ids=lambda x: next(iter(x)),
)
def test_the_config_refuses_the_stock_names_that_an_engine_goes_by(tmp_path, override):
    save_edited_model(folder := tmp_path / "model", "qwen3")
    with pytest.raises(ValueError, match="from --hf-overrides"):
        remote(folder, transformers.AutoConfig).update(override)  # as vLLM applies hf_overrides


def test_a_subclass_of_the_users_saves_and_loads(tmp_path):
    expected = save_edited_model(tmp_path / "model")
    mine = type("MyModel", (type(load_model(tmp_path / "model")),), {})
    mine.from_pretrained(tmp_path / "model").save_pretrained(tmp_path / "mine")
    assert_close(remote(tmp_path / "mine")(tokens()).logits, expected, **CLOSE)


@pytest.mark.parametrize(
    "change",
    [
        lambda config: setattr(config, "dirgeo_edit", Edit("none").to_dict()),
        lambda config: config.dirgeo_edit.update(parallel_scale=1.0),
        lambda config: config.dirgeo_edit["sites"].pop(),
        lambda config: delattr(config, "dirgeo_edit"),
    ],
    ids=["replaced", "a scale", "a site", "deleted"],
)
def test_an_edit_that_is_changed_after_loading_is_refused(tmp_path, change):
    expected = save_edited_model(tmp_path / "model")
    model = remote(tmp_path / "model")
    change(model.config)
    for use in (
        lambda: model(tokens()),
        lambda: model.model(tokens()),
        lambda: model.save_pretrained(tmp_path / "x"),
    ):
        with pytest.raises(ValueError, match="dirgeo_edit was changed after"):
            use()
    model.config.dirgeo_edit = EDIT.to_dict()
    assert_close(model(tokens()).logits, expected, **CLOSE)


def test_the_remedy_of_passing_another_edit_at_load_works(tmp_path):
    save_edited_model(tmp_path / "model")
    model = remote(tmp_path / "model", dirgeo_edit=Edit("value-full").to_dict())
    assert_close(
        model(tokens()).logits,
        densely_edited(tiny_model("llama"), Edit("value-full"))(tokens()).logits,
        **CLOSE,
    )


def test_refresh_replaces_the_code_and_nothing_else(tmp_path, capsys):
    expected = save_edited_model(folder := tmp_path / "model")
    before = {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}
    (folder / "hooks.py").write_text("from .handover import Handover\nraise SystemExit('old')")
    (folder / "handover.py").write_text("# An earlier release carried this.")
    (folder / "vllm_edit.py").unlink()
    assert main(["refresh", str(folder), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["edit"] == EDIT.to_dict()
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {
        name: x[0] for name, x in before.items()
    }
    assert (folder / "model.safetensors").stat().st_mtime_ns == before["model.safetensors"][1]
    assert_close(remote(folder)(tokens()).logits, expected, **CLOSE)
    save_tiny_model(tmp_path / "stock")
    assert main(["refresh", str(tmp_path / "stock")]) == 1 and "stock model" in capsys.readouterr().err


@pytest.mark.slow
def test_under_transformers_4_the_message_names_the_version(tmp_path):
    save_edited_model(tmp_path / "model")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target"]
    subprocess.run(
        [*install, tmp_path / "old", "transformers==4.57.6", "huggingface-hub<1", "tokenizers==0.22.1"],
        check=True,
    )
    script = (
        "import os, sys; sys.path.insert(0, 'old'); os.environ['HF_MODULES_CACHE'] = 'modules'\n"
        "import transformers; transformers.AutoConfig.from_pretrained('model', trust_remote_code=True)"
    )
    result = subprocess.run(
        [sys.executable, "-I", "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert "found transformers==4.57.6" in result.stderr, result.stderr[-2000:]
    assert result.stderr.rstrip().endswith("pip install 'transformers>=5.17'")
