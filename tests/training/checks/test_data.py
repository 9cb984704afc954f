"""Data that does not fit the run is refused before step 1."""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy
import pytest

from megatron_ext.data.encoder import Encoded
from megatron_ext.data.writer import write_dataset
from tests.support.layouts import TP
from tests.support.ranks import on_ranks
from tests.support.training import VOCABULARY

EDIT = "--dirgeo-site value-full --num-layers 1"


def write(prefix, ids, length=16):
    batch = Encoded(numpy.asarray(ids, "uint16"), [length] * (len(ids) // length), 0)
    on_ranks(lambda: write_dataset([batch], Path(f"{prefix}.bin"), Path(f"{prefix}.idx"), "uint16"))
    return prefix


def copy(tokens, prefix):
    for suffix in "bin", "idx":
        shutil.copyfile(f"{tokens}.{suffix}", f"{prefix}.{suffix}")
    return prefix


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--split 998,1,1",
            "--split 998,1,1 leaves the validation split empty",
        ),
        ("--split 900,99,1 --eval-iters 1", "has only 200 documents"),
        ("--split 100,0,0 --eval-iters 1", "no validation data"),
        ("--split 0,100,0", "no training data"),
        ("--data-path {0} {0} --eval-iters 50 --dirgeo-validation-tokens 0", "The validation data has 4"),
        ("--data-path {0} {0} --split 50,49,1 --eval-iters 2", "The test data has"),
        ("--multiple-validation-sets --eval-iters 1", "Add --full-validation"),
        (
            "--vocab-size 90 --padded-vocab-size 32",
            "has the token id 95, which is outside the vocabulary of 32",
        ),
        # This id lies inside the vocabulary's padding.
        ("--vocab-size 90", "has the token id 95, which is outside the vocabulary of 90"),
    ],
)
def test_what_would_hang_crash_late_or_train_on_nothing(train, tokens, flags, expected):
    assert expected in train.refusal(EDIT, flags.format(tokens))


def test_a_rank_without_data_stops_with_the_same_message(train, tokens):
    assert "The training data has" in train.refusal(
        EDIT, TP, "--train-iters 99 --data-path", tokens, tokens, ranks=2
    )


def test_every_shard_is_looked_at_whichever_rank_has_it(train, tokens, tmp_path):
    ids = numpy.ones(3200)
    ids[1777] = 500
    message = train.refusal(EDIT, TP, "--data-path", tokens, write(tmp_path / "other", ids), tokens, ranks=2)
    assert "other has the token id 500" in message
    os.truncate(f"{copy(tokens, tmp_path / 'cut')}.bin", 100)
    assert "cut.bin has only 100 of its" in train.refusal(
        EDIT, "--data-path", tokens, tmp_path / "cut", tokens
    )
    Path(f"{copy(tokens, tmp_path / 'bad')}.idx").write_text("text")
    assert "bad is not a complete .idx and .bin pair" in train.refusal(EDIT, "--data-path", tmp_path / "bad")


def test_an_id_that_the_sample_missed_stops_the_step_that_reads_it(train):
    def without_the_first_check():
        from megatron_ext.compat import prepare_megatron

        prepare_megatron()
        mock.patch("megatron_ext.training.checks.shards.check_ids").start()

    outcome = train.start(EDIT, TP, "--vocab-size 60", ranks=2, before=without_the_first_check)[0].wait()
    assert (
        outcome.failed and "dirgeo: A sample has the token id" in outcome.log and "lm loss" not in outcome.log
    )


def test_a_wrong_end_token_is_refused_where_it_is_read(train):
    assert train(EDIT, "--train-iters 1 --vocab-size 200").losses
    masked = EDIT, "--train-iters 1 --vocab-size 200 --eod-mask-loss"
    assert f"end token is 199. Pass --null-tokenizer-eod-id {VOCABULARY - 1}." in train.refusal(*masked)


def test_a_resume_has_data_for_what_is_left_of_it(train, tmp_path):
    first = "--global-batch-size 64 --eval-iters 2 --eval-interval 1 --train-iters 3 --save-interval 3 --save"
    train(EDIT, first, tmp_path / "run")
    for fewer in "--eval-iters 1 --eval-interval 6", "--eval-iters 0":
        assert (
            len(
                train(
                    EDIT,
                    fewer,
                    "--global-batch-size 64 --override-opt-param-scheduler --load",
                    tmp_path / "run",
                ).losses
            )
            == 3
        )
    smaller = "--global-batch-size 2 --train-iters 30 --override-opt-param-scheduler --load"
    assert (
        len(train(EDIT, smaller, tmp_path / "run", "--exit-interval 14").losses) == 11
    )  # past the first epoch


def test_a_blend_has_data_for_a_late_first_validation_and_a_changed_batch(train, tokens, tmp_path):
    def by_samples():
        del sys.argv[(at := sys.argv.index("--train-iters")) : at + 2]

    blend = EDIT, f"--data-path 1 {tokens} 1 {tokens}"
    train(*blend, "--train-iters 4 --eval-interval 2 --eval-iters 2 --start-eval-at-iter 2")
    run = *blend, "--train-samples 96 --save-interval 4"
    train(*run, "--exit-interval 4 --save", tmp_path / "run", before=by_samples)
    other = "--global-batch-size 6 --dirgeo-change global-batch-size --load", tmp_path / "run"
    assert len(train(*run, *other, before=by_samples).losses) == (96 - 32) // 6


def test_the_classic_flags_use_their_own_vocabulary_and_no_hub(train, tmp_path):
    words = [*map(chr, range(33, 127)), "ab", "<|endoftext|>"]
    (tmp_path / "v.json").write_text(json.dumps({word: index for index, word in enumerate(words)}))
    (tmp_path / "m.txt").write_text("#version: 0.2\na b\n")

    def describe(context):
        from megatron.training import get_tokenizer

        return get_tokenizer().vocab_size, get_tokenizer().eod, get_tokenizer().tokenize("ab!")

    def offline():
        mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True).start()

    flags = EDIT, "--tokenizer-type GPT2BPETokenizer --vocab-file", tmp_path / "v.json", "--merge-file"
    run = *flags, tmp_path / "m.txt", "--save-interval 3 --save", tmp_path / "run"
    whole = train(*run, "--padded-vocab-size 256", inspect=describe, before=offline)
    assert whole.values == [(96, 95, [94, 0])]
    # As a checkpoint of release 0.1 does, this one has more rows than its vocabulary needs.
    assert train(*run[:-2], "--ckpt-step 3 --load", tmp_path / "run").losses == whole.losses[3:]
    assert "--vocab-file and --merge-file" in train.refusal(*flags, tmp_path / "absent.txt")


def test_a_folder_that_cannot_be_written_gets_a_sentence(train, tmp_path):
    (tmp_path / "a file").touch()
    assert "Cannot write --save" in train.refusal(EDIT, "--save-interval 9 --save", tmp_path / "a file/run")

    def read_only_cache():
        mock.patch("numpy.save", side_effect=OSError(30, "Read-only file system", "cache")).start()

    assert "Pass --data-cache-path" in train.refusal(EDIT, before=read_only_cache)
