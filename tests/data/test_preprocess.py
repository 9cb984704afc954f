import json
import shlex
import tracemalloc
from array import array
from pathlib import Path

import numpy
import pytest
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from megatron.core.tokenizers.text.libraries.huggingface_tokenizer import HuggingFaceTokenizer

from megatron_ext import DirgeoError
from megatron_ext.cli.main import main
from megatron_ext.data.documents import ReadOptions
from megatron_ext.data.encoder import Encoded
from megatron_ext.data.preprocess import preprocess
from megatron_ext.data.writer import write_dataset


def stored(prefix):
    dataset = IndexedDataset(str(prefix))
    return [dataset[index].tolist() for index in range(len(dataset))]


def test_any_number_of_workers_gives_the_bytes_of_megatrons_builder(jsonl, texts, tokenizer, out):
    vocabulary = json.loads((tokenizer / "tokenizer.json").read_text())["model"]["vocab"]
    builder = IndexedDatasetBuilder(str(out / "stock.bin"), numpy.uint16)
    for text in texts:
        ids = [vocabulary[word] for word in [*text.split(), "</s>"]]
        builder.add_document(ids, [len(ids)])
    builder.finalize(str(out / "stock.idx"))

    path = jsonl(texts)
    for workers in (1, 3):
        fractions = []
        preprocess(
            path,
            tokenizer,
            out / str(workers),
            workers=workers,
            on_progress=lambda _, fraction, seen=fractions: seen.append(fraction),
        )
        for suffix in ("bin", "idx"):
            assert (out / f"{workers}_text_document.{suffix}").read_bytes() == (
                out / f"stock.{suffix}"
            ).read_bytes()
        assert fractions == sorted(fractions) and 0 < fractions[0] < 0.5 and fractions[-1] == 1


@pytest.mark.parametrize(
    ("settings", "arguments", "before", "after"),
    [
        ({}, {}, [], [1]),
        ({}, {"append_eod": False}, [], []),
        ({"template": "<s> $A"}, {}, [0], [1]),
        ({"template": "<s> $A </s>"}, {}, [0], [1]),
        ({"template": "<s> $A </s>"}, {"special_tokens": False}, [], [1]),
        ({"template": "</s> $A"}, {}, [1], [1]),
        ({"eos_token": None, "sep_token": "</s>"}, {}, [], [1]),
        ({"eos_token": None}, {"append_eod": False}, [], []),
        ({"split_special_tokens": True}, {}, [], [1]),
    ],
    ids=str,
)
def test_ids_are_megatrons_with_one_end_token(make_tokenizer, jsonl, out, settings, arguments, before, after):
    folder = make_tokenizer(**settings)
    texts = ["the cat sat the cat sat dog", "café </s> 三"]
    result = preprocess(jsonl([texts[0], "", "\u200b", texts[1]]), folder, out / "x", workers=1, **arguments)
    megatron = HuggingFaceTokenizer(str(folder), include_special_tokens=False)
    assert after in ([], [megatron.eod])
    assert stored(result.outputs[0].prefix) == [before + megatron.text_to_ids(text) + after for text in texts]
    assert (result.ids_before_document, result.ids_after_document) == (before, after)
    assert (result.outputs[0].documents, result.outputs[0].empty) == (2, 2)


@pytest.mark.parametrize(("size", "dtype"), [(65_535, "uint16"), (65_536, "int32")])
def test_the_dtype_holds_added_tokens(make_tokenizer, jsonl, out, size, dtype):
    result = preprocess(jsonl(["<new>"]), make_tokenizer(size=size, added=["<new>"]), out / "x")
    assert (result.vocab_size, result.dtype) == (size + 1, dtype)
    assert stored(result.outputs[0].prefix) == [[size, 1]]


def test_the_writer_keeps_nothing_for_each_document(out):
    batch = Encoded(array("i", [7] * 2000), [2] * 1000, 0)
    tracemalloc.start()
    try:
        write_dataset([batch] * 1000, out / "x.bin", out / "x.idx", "int32")
        assert tracemalloc.get_traced_memory()[1] < 4_000_000  # an int32 a document would be that much
    finally:
        tracemalloc.stop()
    dataset = IndexedDataset(str(out / "x"))
    assert (len(dataset), dataset.index.sequence_pointers[-1]) == (1_000_000, 8 * 999_999)


def test_overwriting_is_asked_for_and_drops_megatrons_stale_cache(jsonl, tokenizer, out):
    prefix = preprocess(jsonl(["a"]), tokenizer, out / "x.v1").outputs[0].prefix
    cached = prefix / "cache/GPTDataset_indices/0-GPTDataset-train-sample_index.npy"
    cached.parent.mkdir(parents=True)
    cached.touch()
    with pytest.raises(DirgeoError, match="--overwrite"):
        preprocess(jsonl(["1"]), tokenizer, out / "x.v1")
    with pytest.raises(DirgeoError, match="line 20001"):
        preprocess(jsonl(["1"] * 20_000 + [None]), tokenizer, out / "x.v1", overwrite=True, workers=1)
    assert stored(prefix) == [[3, 1]] and cached.exists()
    preprocess(jsonl(["1"]), tokenizer, out / "x.v1", overwrite=True)
    assert stored(prefix) == [[4, 1]] and not cached.exists()


def test_megatrons_spelling_of_the_flags(jsonl, tokenizer, out, capsys):
    path = jsonl(["the cat", None, " "])
    flags = "--json-keys text title --workers 2 --append-eod --log-interval 1 --skip-bad --json"
    flags += f" --tokenizer-type HuggingFaceTokenizer --tokenizer-model {tokenizer}"
    assert main(["preprocess", "--input", str(path), "--output-prefix", f"{out}/x", *flags.split()]) == 0
    printed = capsys.readouterr()
    text, title = json.loads(printed.out)["outputs"]
    assert [text[count] for count in ("documents", "tokens", "empty", "bad")] == [1, 3, 1, 1]
    assert Path(title["prefix"]).name == "x_title_document"
    assert stored(title["prefix"]) == [[6, 1]] * 3
    assert "1 documents, 3 tokens, 100% read" in printed.err
    assert "input.jsonl, line 2: 'text' is null" in printed.err


def test_the_printed_flags_survive_a_shell(jsonl, tokenizer, out, capsys, monkeypatch):
    monkeypatch.chdir(out)
    flags = ["--input", str(jsonl(["a"])), "--tokenizer", str(tokenizer), "--output-prefix", "[my] $data/x"]
    assert main(["preprocess", *flags]) == 0
    assert shlex.split(capsys.readouterr().out.splitlines()[-1]) == [
        *("--data-path", f"{out}/[my] $data/x_text_document"),
        *("--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", str(tokenizer)),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_wikitext(test_data, out, name):
    path = test_data / "wikitext-2/valid.txt"
    result = preprocess(path, name, out / "wiki", options=ReadOptions(text_unit="line"), workers=2)
    megatron = HuggingFaceTokenizer(name)
    lines = [line for line in path.read_text(encoding="utf-8").split("\n") if line.strip()]
    assert stored(result.outputs[0].prefix) == [[*megatron.text_to_ids(line), megatron.eod] for line in lines]


@pytest.mark.parametrize("suffix", ["bin", "idx"])
def test_overwriting_spares_what_is_not_ours(jsonl, tokenizer, out, suffix):
    def refused():
        with pytest.raises(DirgeoError, match="--overwrite does not replace"):
            preprocess(jsonl(["a"]), tokenizer, out / "x", overwrite=True)
        assert mine.read_text() == "mine"

    (mine := out / f"x_text_document.{suffix}").write_text("mine")
    refused()
    mine.unlink()
    prefix = preprocess(jsonl(["a"]), tokenizer, out / "x").outputs[0].prefix
    (notes := prefix / "cache/GPTDataset_indices/notes.txt").parent.mkdir(parents=True)
    notes.touch()
    Path(f"{prefix}.dirgeo").unlink()  # as an earlier release left them
    preprocess(jsonl(["1"]), tokenizer, out / "x", overwrite=True)
    assert notes.exists()
    mine.write_text("mine")
    refused()
