"""No command imports or runs what a checkpoint or a model's folder names."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from transformers import AutoTokenizer

from megatron_ext import DirgeoError, Edit
from megatron_ext.cli.main import main
from megatron_ext.hf import load_model
from megatron_ext.hf.folder import link_with_own_code
from tests.convert.conversions import change_arguments, export

RELEASE = Path(__file__).parents[1] / "released/915f326.tar.xz"
CHECKPOINT, MODELS = Path("runs/edited/checkpoints/iter_0000004"), ("runs/none/hf", "runs/edited/hf")
TEXT = "--input text.jsonl --max-tokens 32"


@pytest.fixture
def marker(tmp_path, monkeypatch, private_code_cache):
    """The file that `planted.py` writes when it is imported."""
    shutil.unpack_archive(RELEASE, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close()\nclass Planted: pass\n"
    for folder in (*MODELS, CHECKPOINT / "tokenizer", "."):
        Path(folder, "planted.py").write_text(code)
    sys.path.insert(0, str(tmp_path))  # `private_code_cache` restores it
    return tmp_path / "ran"


def update(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def plant_tokenizer(folder):
    """With `--`, the name is of another repository or folder, and so it works from any copy."""
    names = [f"{Path.cwd()}--planted.Planted"] * 2
    update(Path(folder, "tokenizer_config.json"), auto_map={"AutoTokenizer": names})


@pytest.mark.parametrize("is_hidden", [False, True], ids=["ignored", "hidden by run_config.yaml"])
def test_verification_imports_no_spec(marker, is_hidden):
    factories = dict.fromkeys(("fp8_quantizer_factory", "fp4_quantizer_factory"), "planted.Planted")
    config = yaml.safe_load((CHECKPOINT / "run_config.yaml").read_text())
    change_arguments(CHECKPOINT, spec=["planted", "Planted"], **factories)
    config["model"] |= {"spec": None} if is_hidden else {}
    config["model"]["transformer_layer_spec"] = {"_target_": "planted.Planted"}
    (CHECKPOINT / "run_config.yaml").write_text(yaml.safe_dump(config))
    ignored = ["transformer_layer_spec", *factories, *([] if is_hidden else ["spec"])]
    assert export(CHECKPOINT, Path("out"), ignore_settings=ignored).agreement.difference < 1e-4
    assert not marker.exists()


def test_an_export_does_not_pass_on_the_code_that_its_tokenizer_names(marker):
    """The card tells people to load an edited model with trust_remote_code."""
    plant_tokenizer(CHECKPOINT / "tokenizer")
    export(CHECKPOINT, Path("out"), verify=False)
    AutoTokenizer.from_pretrained("out", trust_remote_code=True)
    assert not marker.exists()


@pytest.mark.parametrize("model", MODELS)
def test_the_folder_that_vllm_is_told_to_trust_names_only_our_code(marker, model):
    plant_tokenizer(model)
    update(Path(model, "config.json"), auto_map={"AutoConfig": f"{Path.cwd()}--planted.Planted"})
    Path("linked").mkdir()
    link_with_own_code(model, Path("linked"), Edit("none"))
    assert not [path.name for path in Path("linked").glob("*.json") if "planted" in path.read_text()]


@pytest.mark.parametrize("model", MODELS)
def test_no_command_runs_a_models_code(marker, model):
    plant_tokenizer(model)
    names = dict.fromkeys(("AutoConfig", "AutoModel", "AutoModelForCausalLM"), "planted.Planted")
    update(Path(model, "config.json"), auto_map=names)
    for name in ("modeling_dirgeo.py", "custom_generate/generate.py"):
        Path(model, name).parent.mkdir(exist_ok=True)
        shutil.copy("planted.py", Path(model, name))
    commands = [
        f"eval {model} --tasks quiz.jsonl --limit 2",
        f"import {model} again --no-verify",
        f"card {model} --license mit",
        f"preprocess --input text.jsonl --tokenizer {model} --workers 1 --output-prefix again",
        f"refresh {model}" if "edited" in model else f"edit {model} copy --site value-full",
    ]
    for command in commands:
        main(command.split())
        assert not marker.exists(), command


def test_a_config_cannot_name_a_kernel_on_the_hub(marker):
    update(Path(MODELS[0], "config.json"), attn_implementation="someone/kernel")
    with pytest.raises(DirgeoError, match="Remove attn_implementation"):
        load_model(MODELS[0])
