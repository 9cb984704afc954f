"""The export has the run's tokenizer, its vocabulary and its end token."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from megatron_ext.errors import DirgeoError
from megatron_ext.hf import load_tokenizer
from tests.convert.conversions import FAMILIES, LAST, change_arguments, config_of, export, save_checkpoint
from tests.support.hf_models import byte_tokenizer

TEXT = "cafe\u0301 in 2024"


@pytest.fixture
def saved_tokenizer(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path / "bytes")
    return tmp_path / "bytes"


def test_the_tokenizer_of_a_real_run_survives_auto_tokenizer(train, saved_tokenizer, tmp_path):
    flags = "--window-size=-1,0 --tokenizer-type HuggingFaceTokenizer --tokenizer-model", saved_tokenizer
    save_checkpoint(train, tmp_path / "run", FAMILIES["qwen2"], *flags)
    exported = export(tmp_path / "run", tmp_path / "out", verify=False)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.encode(TEXT) == byte_tokenizer().encode(TEXT)
    assert tokenizer.eos_token_id == config_of(tmp_path / "out")["eos_token_id"] == 256
    # Some releases of transformers give every Qwen2 model the tokenizer class of Qwen2.
    assert exported.family == "Qwen2" or "Qwen2's own rules" in exported.notes[0]


def test_where_the_tokenizer_is_looked_for(checkpoint, saved_tokenizer, tmp_path):
    def exported(**options):
        export(checkpoint, tmp_path / "out", verify=False, overwrite=True, **options)
        return config_of(tmp_path / "out")

    settings = {"vocab_size": None, "special_tokens": ["<tool>"], "chat_template": "{{ messages }}"}
    change_arguments(
        checkpoint / LAST, tokenizer_type="HuggingFaceTokenizer", tokenizer_model="/gone", **settings
    )
    with pytest.raises(DirgeoError, match=r"/gone.*\n.*--tokenizer"):
        exported()
    assert exported(tokenizer="none")["vocab_size"] == 272
    assert exported(tokenizer=str(saved_tokenizer))["vocab_size"] == 257
    shutil.copytree(saved_tokenizer, checkpoint / LAST / "tokenizer", dirs_exist_ok=True)
    assert exported()["vocab_size"] == 258
    tokenizer = load_tokenizer(tmp_path / "out")
    assert (tokenizer.encode("<tool>"), tokenizer.chat_template) == ([257], "{{ messages }}")


def test_gpt2_vocabulary_and_merges(checkpoint, tmp_path):
    (tmp_path / "v.json").write_text(json.dumps({"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}))
    (tmp_path / "m.txt").write_text("#version: 0.2\na b\n")
    files = {"vocab_file": str(tmp_path / "v.json"), "merge_file": str(tmp_path / "m.txt")}
    change_arguments(checkpoint / LAST, tokenizer_type="GPT2BPETokenizer", vocab_size=None, **files)
    notes = export(checkpoint, tmp_path / "out", verify=False).notes
    assert load_tokenizer(tmp_path / "out").encode("aba") == [2, 0]
    config = config_of(tmp_path / "out")
    assert (config["eos_token_id"], config["vocab_size"]) == (3, 272)
    assert "more than padding explains" in notes[0]


def test_a_tokenizer_with_more_tokens_than_the_model_is_refused(checkpoint, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([f"<{number}>" for number in range(16)])
    tokenizer.save_pretrained(tmp_path / "large")
    with pytest.raises(DirgeoError, match="ids up to 272"):
        export(checkpoint, tmp_path / "out", tokenizer=str(tmp_path / "large"), verify=False)
