"""The export has the run's tokenizer, its vocabulary and its end token."""

import json
import shutil

import pytest
import sentencepiece
from tokenizers import processors
from transformers import AutoTokenizer, GenerationConfig, GPT2Tokenizer

from megatron_ext import Edit
from megatron_ext.convert import import_model
from megatron_ext.data.encoder import load_encoder
from megatron_ext.errors import DirgeoError
from megatron_ext.families import CONVERTIBLE
from megatron_ext.hf import load_tokenizer
from megatron_ext.matching.tokenizer import is_replaced
from tests.convert.conversions import (
    FAMILIES,
    IMPORTED_RUN,
    LAST,
    change_arguments,
    config_of,
    export,
    save_checkpoint,
)
from tests.support.hf_models import byte_tokenizer, tiny_model

ANY_DATA = "--dirgeo-change tokenizer-model"  # the tests' tokens were made by no tokenizer
TEXT = "cafe\u0301 in 2024"


@pytest.fixture
def saved_tokenizer(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path / "bytes")
    return tmp_path / "bytes"


def test_the_tokenizer_of_a_real_run_survives_auto_tokenizer(train, saved_tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.convert.conversions.COMMON", "--num-layers 2 --train-iters 1 --vocab-size 257")
    flags = (
        f"{ANY_DATA} --window-size=-1,0 --tokenizer-type HuggingFaceTokenizer --tokenizer-model",
        saved_tokenizer,
    )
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
    assert "more than padding would add" in notes[0]


def test_a_tokenizer_with_more_ordinary_tokens_than_the_model_is_refused(checkpoint, tmp_path):
    tokenizer = GPT2Tokenizer({f"t{number}": number for number in range(273)}, [], unk_token="t0")
    tokenizer.save_pretrained(tmp_path / "large")
    with pytest.raises(DirgeoError, match=r"ids up to 27.*--tokenizer none"):
        export(checkpoint, tmp_path / "out", tokenizer=str(tmp_path / "large"), verify=False)
    export(checkpoint, tmp_path / "out", tokenizer="none", verify=False)


def test_added_tokens_that_have_no_rows_pass_every_stage_with_a_warning(train, tmp_path, monkeypatch):
    tiny_model("llama", vocab_size=384).save_pretrained(source := tmp_path / "source")
    (tokenizer := byte_tokenizer()).add_tokens([f"<{number}>" for number in range(257, 386)])
    tokenizer.save_pretrained(source)
    (note,) = import_model(source, tmp_path / "start", verify=False).notes
    assert "added token <384>, or any token after" in note
    monkeypatch.setattr("tests.support.training.TINY", IMPORTED_RUN)
    flags = ANY_DATA, "--dirgeo-site value-full --save-interval 1 --save", tmp_path / "run"
    log = train((tmp_path / "start/flags.txt").read_text(), *flags).log
    assert "export: as Llama, but the tokenizer's last added tokens have no rows" in log
    assert export(tmp_path / "run", tmp_path / "out", verify=False).notes == [note]
    assert (config_of(tmp_path / "out")["vocab_size"], len(load_tokenizer(tmp_path / "out"))) == (384, 386)


def test_only_the_families_that_the_docs_name_replace_a_tokenizer():
    replacing = {name for name in CONVERTIBLE if is_replaced(byte_tokenizer(), name)}
    assert replacing == {"qwen2", "qwen3_5_moe_text"}


def adding(template, folder):
    """Save a tokenizer of bytes that puts special tokens around a text."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    special = [("<s>", 257), ("<end>", 256)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        template, special_tokens=special
    )
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def sentencepiece_only(tmp_path_factory):
    """A Llama folder as older models have it, and its tokenizer as SentencePiece itself reads it."""
    folder = tmp_path_factory.mktemp("sentencepiece")
    tiny_model("llama", vocab_size=300, bos_token_id=1, eos_token_id=2).save_pretrained(folder)
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the cat sat on the mat and the dog ran to the barn"] * 20),
            model_writer=file,
            vocab_size=290,
            model_type="bpe",
            byte_fallback=True,
            normalization_rule_name="identity",
        )
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "bos_token": "<s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder, sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


def test_a_folder_with_only_a_sentencepiece_model(sentencepiece_only, tmp_path):
    (folder, original), text = sentencepiece_only, "the cat ran to 2 barns"
    assert list(load_encoder(str(folder), True, True, False).encode([text]).ids) == [
        1,
        *original.encode(text),
        2,
    ]
    imported = import_model(folder, tmp_path / "run", verify=False)
    assert "HuggingFaceTokenizer" in imported.flags and imported.notes == []
    export(tmp_path / "run", tmp_path / "out", verify=False)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode(text) == [1, *original.encode(text)]


def test_an_import_says_why_it_cannot_read_a_tokenizer(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "model")
    (tmp_path / "model/tokenizer.json").write_text("{")
    (note,) = import_model(tmp_path / "model", tmp_path / "run", verify=False).notes
    assert "can be read: Expecting" in note and "NullTokenizer" in note


LEFT_OUT = {"tokenizer_hf_no_include_special_tokens": True}
OLDER = {"legacy_tokenizer": False, "drop": list(LEFT_OUT)}


@pytest.mark.parametrize(
    ("template", "settings", "before", "after", "note"),
    [
        ("<s> $A", {}, [257], [], None),
        ("<s> $A", LEFT_OUT, [], [], "did not add <s>"),
        ("<s> $A <end>", LEFT_OUT, [], [], "did not add <s> <end>"),
        ("$A <end>", {}, [], [256], "ends every text with <end>"),
        ("<s> $A", OLDER, [], [], "did not add <s>"),
        ("<s> $A", {**OLDER, "tokenizer_hf_include_special_tokens": True}, [257], [], None),
        ("<s> $A", {**OLDER, "legacy_tokenizer": True}, [257], [], None),
    ],
)
@pytest.mark.parametrize("given", [False, True])
def test_an_export_adds_the_tokens_that_training_added(
    checkpoint, tmp_path, template, settings, before, after, note, given
):
    folder = str(adding(template, tmp_path / "tokenizer"))
    named = {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": folder, "vocab_size": None}
    change_arguments(checkpoint / LAST, **named, **settings)
    notes = export(checkpoint, tmp_path / "out", verify=False, tokenizer=folder if given else None).notes
    tokenizer = load_tokenizer(tmp_path / "out")
    assert tokenizer.encode(TEXT) == [*before, *byte_tokenizer().encode(TEXT), *after]
    assert [note in each for each in notes] == [True] * bool(note)
    bos = None if note and "did not" in note else 257
    assert (tokenizer.bos_token_id, config_of(tmp_path / "out")["bos_token_id"]) == (bos, bos)


@pytest.mark.parametrize("edit", [{}, {"dirgeo_edit": None}], ids=["edited", "stock"])
def test_a_familys_own_tokenizer_class_does_not_put_the_bos_back(sentencepiece_only, tmp_path, edit):
    folder, original = sentencepiece_only
    import_model(folder, tmp_path / "run", verify=False)
    stored = edit or {"dirgeo_edit": Edit("value-full").to_dict()}
    change_arguments(tmp_path / "run/release", tokenizer_type="SentencePieceTokenizer", **stored)
    export(tmp_path / "run", tmp_path / "out", verify=False, tokenizer=str(folder))
    assert load_tokenizer(tmp_path / "out").encode("the cat") == original.encode("the cat")


def test_generation_stops_at_the_token_that_ended_the_runs_documents(checkpoint, saved_tokenizer, tmp_path):
    def ends(tokenizer, **options):
        options |= {"verify": False, "overwrite": True, "tokenizer": str(tokenizer)}
        notes = export(checkpoint, tmp_path / "out", **options).notes
        return GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id, notes

    assert ends(saved_tokenizer) == ([256, 7], [])  # 7 is the null tokenizer's
    change_arguments(checkpoint / LAST, tokenizer_type="HuggingFaceTokenizer", vocab_size=None)
    shutil.copytree(saved_tokenizer, checkpoint / LAST / "tokenizer", dirs_exist_ok=True)
    chat = byte_tokenizer()
    chat.add_special_tokens({"eos_token": "<turn>"})
    chat.save_pretrained(tmp_path / "chat")
    assert ends(tmp_path / "chat") == ([257, 256], [])
    chat.add_tokens(["2024"])
    chat.save_pretrained(tmp_path / "chat")
    swapped = shutil.copytree(saved_tokenizer, tmp_path / "swapped")
    stored = json.loads((swapped / "tokenizer.json").read_text())
    ids = stored["model"]["vocab"]
    ids["Q"], ids["Z"] = ids["Z"], ids["Q"]  # which are not in the text that is tried
    (swapped / "tokenizer.json").write_text(json.dumps(stored))
    for other in (tmp_path / "chat", swapped):
        with pytest.raises(DirgeoError, match=r"(?s)other ids.*--ignore-setting tokenizer\."):
            ends(other)
    assert "other ids" in ends(swapped, ignore_settings=["tokenizer"])[1][0]


def test_what_an_imported_model_brought_comes_back_after_two_launches(train, tmp_path, monkeypatch):
    source, run = adding("<s> $A", tmp_path / "source"), tmp_path / "run"
    ids = {"bos_token_id": 257, "eos_token_id": [256, 9], "pad_token_id": 8}
    model = tiny_model("smollm3", vocab_size=258, no_rope_layers=[1, 1, 1], **ids)
    model.generation_config = GenerationConfig(do_sample=True, temperature=0.6, top_p=0.9, **ids)
    model.save_pretrained(source)
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.chat_template = {"default": "{{ bos_token }}{{ messages }}", "tools": "{{ tools }}"}
    tokenizer.save_pretrained(source)
    import_model(source, tmp_path / "start", verify=False)
    monkeypatch.setattr("tests.support.training.TINY", IMPORTED_RUN)
    for steps in (1, 2):
        flags = f"--dirgeo-site value-full --train-iters 2 --exit-interval {steps} --save-interval 1"
        train((tmp_path / "start/flags.txt").read_text(), ANY_DATA, flags, "--save", run, "--load", run)

    assert export(run, tmp_path / "back", verify=False).checkpoint.name == LAST
    first, last = (
        json.loads((x / "generation_config.json").read_text()) for x in (source, tmp_path / "back")
    )
    assert first == last and last["temperature"] == 0.6
    assert ids.items() <= config_of(tmp_path / "back").items()
    back = load_tokenizer(tmp_path / "back")
    assert (back.special_tokens_map, back.chat_template) == (
        tokenizer.special_tokens_map,
        tokenizer.chat_template,
    )
    assert back.encode(TEXT) == tokenizer.encode(TEXT)

    byte_tokenizer().save_pretrained(tmp_path / "other")
    notes = export(run, tmp_path / "again", verify=False, tokenizer=str(tmp_path / "other")).notes
    assert any("generation settings are left out" in note for note in notes)
    assert GenerationConfig.from_pretrained(tmp_path / "again").eos_token_id == 256
