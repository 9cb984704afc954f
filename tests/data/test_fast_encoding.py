"""fastokens must give the ids of `tokenizers`, or not be used."""

import json
import os
import random
import subprocess
import sys
from itertools import batched

import numpy
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from megatron_ext import DirgeoError
from megatron_ext.data import preprocess as module
from megatron_ext.data.documents import ReadOptions
from megatron_ext.data.fast_encoding import PATTERNS, FastEncoding, OtherIdsError, encode_with
from megatron_ext.data.preprocess import preprocess

CHARACTERS = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
PIECES = [*"aAsS1'./ \n\r\t\x04\x85\xa0éſK世", "  ", "'re", "'LL", "e\u0301", "<end>", "<end", "<a b>", "123"]


def byte_level(family, without=""):
    """Each pair of bytes at the edge of a character merges, so that any other split gives other ids."""
    alphabet = sorted({*pre_tokenizers.ByteLevel.alphabet()} - {*without})
    pairs = {pair for edge in "aAs1.'ĠĊ" for x in alphabet for pair in ((edge, x), (x, edge))}
    merges = sorted(pairs, key=lambda pair: (all(x.isascii() or x in "ĠĊ" for x in pair), pair))
    vocabulary = {token: number for number, token in enumerate([*alphabet, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=family == "Llama 3"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not PATTERNS[family])
    if pattern := PATTERNS[family]:
        split = pre_tokenizers.Split(Regex(pattern), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, tokenizer.pre_tokenizer])
    if family == "Qwen":
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens(["<end>", "<a b>"])
    if family == "Llama 3":
        first = [("<end>", tokenizer.token_to_id("<end>"))]
        tokenizer.post_processor = processors.TemplateProcessing(single="<end> $A", special_tokens=first)
    return tokenizer


def differing(tokenizer, texts):
    """The texts that would be stored with other ids if no sample caught them."""
    fast, found = FastEncoding.of(tokenizer, True), []
    for batch in map(list, batched(texts, 2000)):
        ours, theirs = fast._unchecked(batch), encode_with(tokenizer, batch, True)
        if not all(map(numpy.array_equal, ours, theirs)):
            each = (numpy.split(ids, lengths.cumsum()) for ids, lengths in (ours, theirs))
            found += [text for text, x, y in zip(batch, *each, strict=False) if not numpy.array_equal(x, y)]
    return found


def in_context(characters):
    return (f"a{x}a A{x}A 1{x}1.{x}.'{x} {x}\n{x}\u0323 a\u0301{x}" for x in characters)


@pytest.mark.parametrize("family", PATTERNS)
def test_hard_text(family):
    draw = random.Random(0)
    mixed = ["".join(draw.choices(PIECES, k=draw.randint(1, 12))) for _ in range(3000)]
    runs = [f"a{piece * 20_000}a" for piece in (" ", "\n", " \n", "a", "1", "<end>")]
    characters = in_context(CHARACTERS[:0x400] + CHARACTERS[0x400:0x33000:97])
    assert not differing(byte_level(family), [*mixed, *runs, *characters])


@pytest.mark.slow
@pytest.mark.parametrize("family", PATTERNS)
def test_all_of_unicode(family):
    """The planes that have no letters get less context."""
    used = [x for x in CHARACTERS if x < "\U00034000" or "\U000e0000" <= x < "\U000e0200"]
    rest = ("a" + "a".join(run) for run in batched(CHARACTERS[0x33000:], 64))
    assert not [f"{ord(text[1]):x}" for text in differing(byte_level(family), [*in_context(used), *rest])]


def test_a_byte_that_has_no_token():
    assert not differing(byte_level("GPT-2", without="Ą"), ["a b", "a\x04b", "c", "\x04", "d"])


@pytest.mark.parametrize("option", ["lstrip", "rstrip", "single_word", "normalized"])
def test_added_tokens_with_options(option):
    tokenizer, draw = byte_level("Qwen"), random.Random(0)
    tokenizer.add_tokens([AddedToken("<é>", **{"normalized": False, option: True})])
    texts = ["".join(draw.choices([*PIECES, "<é>", "<e\u0301>"], k=4)) for _ in range(3000)]
    assert FastEncoding.of(tokenizer, True) is None or not differing(tokenizer, texts)


def test_other_kinds_are_left_to_tokenizers(tokenizer):
    lowering = byte_level("GPT-2")
    lowering.normalizer = normalizers.Lowercase()
    for other in (lowering, Tokenizer.from_file(str(tokenizer / "tokenizer.json"))):
        assert FastEncoding.of(other, True) is None


def test_a_difference_in_a_sample_is_noticed():
    fast = FastEncoding.of(byte_level("GPT-2"), True)
    fast.encode(["a1234"])
    fast._reference.add_tokens(["234"])
    with pytest.raises(OtherIdsError):
        fast.encode(["a1234"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=byte_level("Llama 3"), eos_token="<end>")
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("byte-level"))
    return folder


def written(out, name):
    return [(out / f"{name}_text_document.{suffix}").read_bytes() for suffix in ("bin", "idx", "dirgeo")]


def test_the_files_are_the_same_and_the_command_never_imports_torch(jsonl, texts, folder, out):
    source = jsonl(texts[:10_000])
    preprocess(source, folder, out / "slow", workers=1, fastokens=False)
    command = [sys.executable, "-m", "megatron_ext.cli", "preprocess", "--workers", "1", "--json"]
    command += ["--input", source, "--tokenizer", folder, "--output-prefix", out / "fast"]
    run = subprocess.run(command, env=os.environ | {"PYTHONVERBOSE": "1"}, capture_output=True, text=True)
    assert json.loads(run.stdout)["outputs"][0]["documents"] == 10_000
    assert "import 'fastokens'" in run.stderr and "import 'torch'" not in run.stderr
    assert "PyTorch was not found" not in run.stderr
    assert written(out, "fast") == written(out, "slow")


def test_after_a_difference_it_starts_again_without_fastokens(jsonl, texts, folder, out, monkeypatch):
    source, encode = jsonl(texts[:5000]), module.encode_in_order
    preprocess(source, folder, out / "slow", workers=1, fastokens=False)

    def differs_late(encoder, batches, workers):
        yield from encode(encoder, batches, workers)
        if encoder.uses_fastokens:
            raise OtherIdsError

    monkeypatch.setattr(module, "encode_in_order", differs_late)
    assert preprocess(source, folder, out / "again", workers=1).outputs[0].documents == 5000
    assert written(out, "again") == written(out, "slow")
    reading, writing = os.pipe()
    os.write(writing, b"a cat\n")
    os.close(writing)
    with pytest.raises(DirgeoError, match="--no-fastokens"):
        preprocess(f"/dev/fd/{reading}", folder, out / "pipe", options=ReadOptions(format="text"))
    os.close(reading)
