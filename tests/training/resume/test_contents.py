"""A launch knows its tokenizer and its data by their content, and not by their names."""

import json
import shutil
from pathlib import Path

import numpy
import pytest
from tokenizers import Tokenizer, models, normalizers, processors
from transformers import PreTrainedTokenizerFast

from megatron_ext.data.preprocess import preprocess
from megatron_ext.shard_record import SUFFIX, ShardRecord
from megatron_ext.tokenizer import Vocabulary
from tests.support.ranks import on_ranks
from tests.support.training import Trainer
from tests.training.resume.corpus import remedy_in, write_shard, write_shards

LETTERS = [*"abcdefghI", "ab", "<s>", "<end>"]
RUN = "--dirgeo-site none --num-layers 1 --exit-interval 1"


def tokenizer(tokens=LETTERS, merges=(("a", "b"),), lowers=False, bos=False, end="<end>", added=()):
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, list(merges)))
    if lowers:
        backend.normalizer = normalizers.Lowercase()
    if bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 10)])
    made = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end)
    made.add_tokens(list(added))
    return made


def flags_of(folder):
    return "--tokenizer-type HuggingFaceTokenizer --tokenizer-model", folder


class Plain(Trainer):
    def arguments(self, *flags):
        words, board = super().arguments(*flags)
        place = words.index("--vocab-size")
        return words[:place] + words[place + 2 :], board


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Shards `own_text_document` and `other_text_document`, each by the tokenizer of that name."""
    folder, draw = tmp_path_factory.mktemp("contents"), numpy.random.default_rng(0)
    texts = ("".join(draw.choice(LETTERS[:8], 20)) for _ in range(100))
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    for name, tokens in ("own", LETTERS), ("other", LETTERS[::-1]):
        tokenizer(tokens).save_pretrained(folder / name)
    on_ranks(
        lambda: [
            preprocess(folder / "text.jsonl", folder / x, folder / x, workers=1) for x in ("own", "other")
        ]
    )
    return folder


@pytest.fixture
def train(folder, tmp_path):
    return Plain(folder / "own_text_document", tmp_path)


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        ({}, None),
        ({"added": ["<fim>"]}, None),
        ({"tokens": ["b", "a", *LETTERS[2:]]}, "stand for other tokens"),
        ({"tokens": LETTERS[1:], "merges": ()}, "has 11 tokens, and not 12"),
        ({"end": "<s>"}, "end token is 10, and not 11"),
        ({"merges": ()}, "splits text in another way"),
        ({"lowers": True}, "splits text in another way"),
        ({"bos": True}, "other special tokens"),
    ],
)
def test_a_tokenizer_is_known_by_what_it_does(other, difference):
    recorded = Vocabulary.of(tokenizer(), True).digest()
    found = recorded.difference_to(Vocabulary.of(tokenizer(**other), True).digest(recorded.size))
    assert difference in found if difference else found is None


def test_shards_refuse_another_tokenizer_and_name_their_own(train, folder):
    message = train.refusal(RUN, *flags_of(folder / "other"), "--dirgeo-change tokenizer")
    assert "is not the one that made" in message
    assert train(RUN, message.rpartition("are: ")[2]).losses
    blend = "--vocab-size 12 --data-path", folder / "own_text_document", folder / "other_text_document"
    assert "made by different tokenizers" in train.refusal(RUN, *blend)


def test_shards_of_another_tool_work_unless_their_end_token_is_wrong(train, folder, tmp_path):
    for suffix in (".bin", ".idx"):
        shutil.copy(folder / f"other_text_document{suffix}", tmp_path / f"copy{suffix}")
    shutil.copy(folder / f"own_text_document{SUFFIX}", tmp_path / f"copy{SUFFIX}")  # of what was there before
    assert ShardRecord.read(tmp_path / "copy") is None
    data = "--data-path", tmp_path / "copy"
    assert train(RUN, *data, *flags_of(folder / "other")).losses
    wrong = RUN, *data, *flags_of(folder / "own"), "--save", tmp_path / "run"
    assert "end with id 0, and the tokenizer's end token is 11" in (message := train.refusal(*wrong))
    assert train(*wrong, remedy_in(message)).losses and train(*wrong).losses


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_checkpoint_refuses_another_tokenizer_and_outlives_its_files(train, folder, tmp_path, is_recorded):
    def as_earlier_releases():
        from megatron_ext.training.checks import preflight

        preflight.CONTENTS_KEY = "unrecorded"

    own, run = shutil.copytree(folder / "own", tmp_path / "own"), ("--save", tmp_path / "run")
    train(RUN, *flags_of(own), *run, before=None if is_recorded else as_earlier_releases)
    shutil.rmtree(own)
    other = *flags_of(folder / "other"), "--data-path", folder / "other_text_document"
    for start in run, ("--pretrained-checkpoint", run[1]):
        message = train.refusal(RUN, *other, *start)
        assert "its ids stand for other tokens" in message and "tokenizer-model" in remedy_in(message)
    assert train(RUN, "--tokenizer-type HuggingFaceTokenizer", *run).losses


def test_new_shards_from_their_start_need_no_declaration_but_validation_on_old_ones_does(tmp_path):
    old, new, held_out = write_shards(tmp_path / "data", [1000] * 3)
    train = Trainer(old, tmp_path)
    run = RUN, "--save", tmp_path / "run"
    train(*run)
    assert remedy_in(train.refusal(*run, "--data-path", new)) == "--dirgeo-change data-path"
    (tmp_path / "leak.json").write_text(json.dumps({"train": new, "valid": old, "test": None}))
    (tmp_path / "sound.json").write_text(json.dumps({"train": new, "valid": held_out, "test": None}))

    class PerSplit(Trainer):
        def arguments(self, *flags):
            words, board = super().arguments(*flags)
            for flag in ("--data-path", "--split"):
                del words[words.index(flag) : words.index(flag) + 2]
            return words, board

    train = PerSplit(old, tmp_path / "second")
    phase = *run, "--seq-length 8 --phase-transition-iterations 1 --per-split-data-args-path"
    assert f"Validation would read {old}" in train.refusal(*phase, tmp_path / "leak.json")
    assert train(*phase, tmp_path / "sound.json").losses


def test_a_shard_with_other_content_under_its_old_name_is_a_change(tmp_path):
    [prefix] = write_shards(tmp_path / "data", [1000])
    train, run = Trainer(prefix, tmp_path), (RUN, "--save", tmp_path / "run")
    train(*run)
    on_ranks(lambda: write_shard(prefix, numpy.arange(1000) % 90))
    assert "with the contents that it had then" in train.refusal(*run)
    (counts := Path(tmp_path, "counts.json")).write_text(json.dumps({prefix: [20, 21]}))
    assert "was made for an earlier version" in train.refusal(RUN, "--per-dataset-sequences-path", counts)
