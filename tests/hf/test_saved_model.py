import ast
import copy
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

from megatron_ext import DirgeoError, Edit, geometry
from megatron_ext.families import FAMILIES
from megatron_ext.hf import apply_edit, attach_edit, load_model, load_tokenizer, read_config
from tests.hf.exports import CLOSE, EDIT, remote, save_edited_model
from tests.support.hf_models import byte_tokenizer, save_tiny_model, tiny_model, tokens


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_keeps_its_edit_and_tensor_names_through_saving_again(family, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    expected = save_edited_model(first, family)
    installed = load_model(first)
    assert_close(installed(tokens()).logits, expected, **CLOSE)
    installed.save_pretrained(second)
    assert load_file(second / "model.safetensors").keys() == load_file(first / "model.safetensors").keys()
    assert_close(remote(second)(tokens()).logits, expected, **CLOSE)
    assert installed.config._experts_implementation == tiny_model(family).config._experts_implementation


@pytest.mark.parametrize("family", FAMILIES)
def test_read_config_returns_the_stock_config(family, tmp_path):
    save_tiny_model(tmp_path, family)
    stock, edit = read_config(tmp_path)
    assert edit.is_none
    attach_edit(tmp_path, EDIT)
    config, edit = read_config(tmp_path)
    assert (type(config), config.to_dict(), edit) == (type(stock), stock.to_dict(), EDIT)


def test_a_moved_model_needs_only_torch_and_transformers(tmp_path):
    expected = save_edited_model(tmp_path / "made", "qwen3_moe")
    moved = shutil.move(tmp_path / "made", tmp_path / "moved v1.0")
    save_file({"ids": tokens(), "logits": expected}, tmp_path / "expected.safetensors")
    script = Path(__file__).with_name("load_alone.py")
    subprocess.run([sys.executable, "-I", script, moved, tmp_path], check=True, cwd=tmp_path)
    assert read_config(tmp_path / "tuned")[1] == EDIT


def test_the_carried_code_is_flat_python_3_10_with_the_packages_own_mathematics(tmp_path):
    save_edited_model(tmp_path)
    carried = {path.name: path.read_text() for path in tmp_path.rglob("*.py")}
    for name in "projection.py", "torch_passes.py", "attention.py":
        assert carried[name] == Path(geometry.__file__).with_name(name).read_text()
    last_resort = Path(geometry.__file__).parents[1].glob("hf/carried/*megatron_gpt*.py")
    for text in (*carried.values(), *(path.read_text() for path in last_resort)):
        ast.parse(text, feature_version=(3, 10))
    assert all(path.is_file() for path in tmp_path.iterdir())
    package = Path(geometry.__file__).parents[1]
    own = {path.name for path in package.glob("hf/carried/*.py") if "megatron_gpt" not in path.name}
    own -= {"__init__.py"}
    shared = {path.name for path in package.glob("geometry/*.py")} | {"errors.py", "formats.py"}
    assert own <= carried.keys() <= own | shared | {"edit_points.py", "families.py"}
    assert [family for family in FAMILIES if repr(family) in carried["families.py"]] == ["llama"]


@pytest.mark.parametrize(
    "options", [{}, {"attn_implementation": "sdpa"}, {"experts_implementation": "eager"}]
)
@pytest.mark.parametrize("stock", ["LlamaForCausalLM", "LlamaModel", "LlamaForSequenceClassification"])
def test_a_stock_class_refuses_the_folder(stock, options, tmp_path):
    save_edited_model(tmp_path / "first", edit=Edit("residual-attn"))
    load_model(tmp_path / "first").save_pretrained(tmp_path / "second")
    for folder in "first", "second":
        with pytest.raises(ValueError, match="this model is edited"):
            getattr(transformers, stock).from_pretrained(tmp_path / folder, **options)


def test_auto_classes_give_the_edit_or_refuse(tmp_path):
    expected = save_edited_model(folder := tmp_path / "model")
    with pytest.raises(ValueError, match="trust_remote_code"):
        AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
    with pytest.raises(ValueError, match="Unrecognized configuration class"):
        remote(folder, transformers.AutoModelForMaskedLM)
    with pytest.raises(ValueError, match="this model is edited"):
        transformers.LlamaForCausalLM(remote(folder, AutoConfig))
    model = remote(folder)
    assert_close(model.lm_head(remote(folder, AutoModel)(tokens()).last_hidden_state), expected, **CLOSE)
    rebuilt = AutoModelForCausalLM.from_config(model.config, trust_remote_code=True)
    rebuilt.load_state_dict(model.state_dict())
    assert_close(rebuilt(tokens()).logits, expected, **CLOSE)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_asking_for_an_implementation_keeps_the_edit(implementation, tmp_path):
    expected = save_edited_model(tmp_path / "model")
    model = remote(tmp_path / "model", attn_implementation=implementation)
    assert_close(model(tokens()).logits, expected, **CLOSE)


def test_other_implementations_are_refused_by_name(tmp_path):
    save_edited_model(tmp_path / "model")
    with pytest.raises(ValueError, match="does not work with attn_implementation='flex_attention'"):
        remote(tmp_path / "model", attn_implementation="flex_attention")


def test_copies_keep_the_edit(tmp_path):
    expected = save_edited_model(tmp_path)
    model = load_model(tmp_path)
    # Not pickle.dumps, which fails on tensors once another test has imported Megatron.
    torch.save(model, pickled := io.BytesIO())
    for clone in copy.deepcopy(model), torch.load(io.BytesIO(pickled.getvalue()), weights_only=False):
        assert_close(clone(tokens()).logits, expected, **CLOSE)


def test_two_models_with_different_edits_live_side_by_side(tmp_path):
    edits = {"a": Edit("value-full"), "b": Edit("drop-diagonal")}
    expected = {name: save_edited_model(tmp_path / name, edit=edit) for name, edit in edits.items()}
    models = {name: remote(tmp_path / name) for name in edits}
    for name, model in models.items():
        assert_close(model(tokens()).logits, expected[name], **CLOSE)


def test_edits_do_not_stack(tmp_path):
    save_edited_model(folder := tmp_path / "model")
    with pytest.raises(DirgeoError, match="already has the edit value-exclude-self"):
        attach_edit(folder, Edit("value-full"))
    for model in load_model(folder), remote(folder):
        with pytest.raises(DirgeoError, match="already has the edit value-exclude-self"):
            apply_edit(model, Edit("value-full"))


def test_none_and_a_refused_edit_leave_the_folder_alone(tmp_path):
    save_tiny_model(tmp_path)
    before = contents(tmp_path)
    attach_edit(tmp_path, Edit("none"))
    with pytest.raises(DirgeoError, match="none of the model's 3 layers"):
        attach_edit(tmp_path, Edit("value-full", layers="3"))
    assert contents(tmp_path) == before


def test_a_tokenizer_that_only_the_model_type_named_survives(tmp_path):
    tiny_model("gpt2").save_pretrained(folder := tmp_path / "model")
    byte_tokenizer().backend_tokenizer.model.save(str(folder))
    stock = AutoTokenizer.from_pretrained(folder)
    attach_edit(folder, EDIT)
    for tokenizer in remote(folder, AutoTokenizer), load_tokenizer(folder):
        assert (tokenizer("a b").input_ids, tokenizer.eos_token) == (stock("a b").input_ids, "<|endoftext|>")


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3", "gemma3_text"])
def test_a_missing_tokenizer_is_an_error_not_an_empty_one(family, tmp_path):
    tiny_model(family).config.save_pretrained(tmp_path)
    with pytest.raises(DirgeoError, match="no tokenizer"):
        load_tokenizer(tmp_path)
    attach_edit(tmp_path, EDIT)
    assert not (tmp_path / "tokenizer_config.json").exists()


def test_loading_never_runs_the_folders_code(tmp_path):
    expected = save_edited_model(tmp_path)
    (tmp_path / "modeling_dirgeo.py").write_text("raise SystemExit('ran')")
    assert load_tokenizer(tmp_path).eos_token == "<end>"
    assert_close(load_model(tmp_path, torch.float64)(tokens()).logits.float(), expected, **CLOSE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dirgeo_edit": None}, "stored edit is damaged"),
        ({"dirgeo_edit": {"version": 2}}, "Upgrade dirgeo"),
        ({"model_type": "llama"}, "would run it without the edit"),
        ({"num_hidden_layers": 4}, "wrong shape .* such as model.layers.3"),
        ({"intermediate_size": 8}, "wrong shape .* such as model.layers.0.mlp"),
        ({"hidden_size": "wide"}, "Cannot read the config"),
    ],
)
def test_a_damaged_config_is_refused(change, message, tmp_path):
    save_edited_model(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(DirgeoError, match=message):
        load_model(tmp_path)


def test_other_folders_are_refused(tmp_path):
    with pytest.raises(DirgeoError, match="not a folder with a config"):
        load_model(tmp_path / "absent")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("1")
    with pytest.raises(DirgeoError, match="dirgeo export"):
        load_model(tmp_path)
    save_tiny_model(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(DirgeoError, match="is truncated or damaged"):
        load_model(tmp_path)


def test_an_edit_that_reaches_no_attention_of_a_hybrid_is_refused_before_it_is_saved(tmp_path):
    save_tiny_model(tmp_path, "qwen3_next")
    before = contents(tmp_path)
    with pytest.raises(DirgeoError, match="layers 0 have no softmax attention"):
        attach_edit(tmp_path, Edit(["value-full", "residual-mlp"], layers="0"))
    assert contents(tmp_path) == before
