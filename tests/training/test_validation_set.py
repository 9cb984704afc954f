"""Every validation reads the same tokens."""

import json
from collections import Counter

import numpy
import pytest

from megatron_ext.run_record import VALIDATION_LOSS
from tests.support.training import write_tokens

FROZEN = (
    "--dirgeo-site none --num-layers 1 --lr 0 --min-lr 0 --train-iters 4 --eval-interval 2 --eval-iters 2"
)
slow = pytest.mark.slow


def validations(train, *flags, ranks=1):
    """Return the launch's result, and for each validation the tokens that its model was scored on."""
    path = train.folder / f"read-{train.launches}"

    def before():
        from megatron.training import training

        from megatron_ext.training.step import forward

        next_batch, evaluate, count = forward.next_batch, training.evaluate, [0, False]

        def noted(*arguments):
            batch = next_batch(*arguments)
            if count[1] and batch.labels is not None:
                with path.open("a") as file:
                    print(json.dumps([count[0], batch.labels[batch.loss_mask > 0].tolist()]), file=file)
            return batch

        def counted(*arguments, **options):
            count[:] = count[0] + 1, True
            result = evaluate(*arguments, **options)
            count[1] = False
            return result

        forward.next_batch, training.evaluate = noted, counted

    def digest(context):
        from megatron.training import get_args

        return get_args().dirgeo_validated_digest

    result, read = train(FROZEN, *flags, ranks=ranks, before=before, inspect=digest), {}
    for number, labels in map(json.loads, path.read_text().splitlines()):
        read.setdefault(number, []).extend(labels)
    return result, list(read.values())


def test_the_step_seed_batch_context_and_a_resume_change_no_token(train, tmp_path):
    first, read = validations(train, "--save", tmp_path / "run", "--save-interval 2")
    text = read[0]
    assert len(text) == 2 * 8 * 16 and read == [text] * 3
    assert len(set(first.curves[VALIDATION_LOSS].values())) == 1
    other = "--seed 7 --global-batch-size 6 --seq-length 12 --dirgeo-validation-tokens 256"
    second, read = validations(train, other)
    assert read == [text] * 3 and second.values == first.values
    resumed = "--load", tmp_path / "run", "--ckpt-step 2 --eval-global-batch-size 6"
    third, read = validations(train, *resumed)
    assert read == [text] * 2
    assert third.curves[VALIDATION_LOSS][4] == pytest.approx(first.curves[VALIDATION_LOSS][4], abs=1e-5)
    longer, read = validations(train, "--eval-iters 3")
    assert read[0][:256] == text and longer.values != first.values


def test_the_text_is_whole_documents_of_the_validation_split(train, tokens):
    _, (text, *_) = validations(train, "--dirgeo-validation-tokens 200")
    stored = numpy.fromfile(f"{tokens}.bin", numpy.uint16).tolist()

    def documents(ids):
        return " ".join(map(str, ids)).split(" 95 ")

    held_out = documents([*stored, 0])[180:200]
    read = documents(text)[1:-1]  # the first lacks its first token, and the last is cut
    assert len(read) > 5 and len(set(read)) == len(read) and set(read) <= set(held_out)


def test_zero_tokens_give_megatrons_own_samples(train):
    result, read = validations(train, "--dirgeo-validation-tokens 0")
    assert read[0] != read[1] and result.values == [None]


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ("--dataloader-type cyclic", 2),
        pytest.param("--num-workers 1", 2, marks=slow),
        pytest.param(
            "--num-layers 2 --pipeline-model-parallel-size 2 --eval-micro-batch-size 1", 2, marks=slow
        ),
        pytest.param("--dataloader-inter-document-masking", 1, marks=slow),
        pytest.param("--num-experts 2 --disable-bias-linear", 1, marks=slow),
    ],
)
def test_other_loaders_and_layouts_read_the_same_tokens(train, flags, ranks):
    _, (text, *_) = validations(train, "--dirgeo-validation-tokens 300")
    _, read = validations(train, "--dirgeo-validation-tokens 300", flags, ranks=ranks)
    assert [Counter(x) for x in read] == [Counter(text)] * 3


def test_a_blend_keeps_its_weights_and_other_data_has_another_digest(train, tokens, tmp_path):
    other = write_tokens(tmp_path / "other", seed=1)
    (own, (first, *_)), (foreign, (second, *_)) = (
        validations(train, "--dirgeo-validation-tokens 2000 --data-path", x) for x in (tokens, other)
    )
    assert own.values != foreign.values
    _, (text, *_) = validations(train, "--dirgeo-validation-tokens 2000 --data-path 3", tokens, "1", other)

    def runs(ids):
        return [tuple(ids[i : i + 5]) for i in range(len(ids) - 4) if 95 not in ids[i : i + 5]]

    counts = [sum(x in known for x in runs(text)) for known in (set(runs(first)), set(runs(second)))]
    assert counts[0] / sum(counts) == pytest.approx(0.75, abs=0.06)


@slow
def test_full_validation_reads_every_token_once_on_any_number_of_ranks(train):
    full = "--full-validation --multiple-validation-sets --eval-micro-batch-size 1 --eval-global-batch-size"
    _, alone = validations(train, full, "1")
    _, shared = validations(train, full, "3 --global-batch-size 6 --seed 5 --seq-length 14", ranks=3)
    assert [Counter(x) for x in (*alone, *shared)] == [Counter(alone[0])] * 6
    assert alone[0].count(95) == 20
