"""A resume reads on where it stopped, or is refused with how much text it would repeat."""

import random
import re
import shutil
from dataclasses import replace
from functools import partial

import numpy
import pytest

from megatron_ext.training.resume.data_order import Cursor, DataOrder, Shard, go_on, repeated_tokens
from tests.support.layouts import EngineTrainer
from tests.support.patches import leave_out
from tests.support.ranks import on_ranks
from tests.training.resume.corpus import note_samples, samples_in, texts_of, write_shard, write_shards

SIZES = (12000, 6000, 9000)
ORDER = DataOrder((Shard("data/a", "a", 100_000),), None, "1,0,0", 1, 100, 800, 0.005)


def megatrons_samples(order, size=None):
    """The training samples that Megatron builds for an order, lengthened to `size`."""
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.tokenizers import MegatronTokenizer

    from megatron_ext.training.resume.data_position import with_more_epochs

    config = GPTDatasetConfig(
        random_seed=order.seed,
        sequence_length=order.sequence_length,
        blend=([shard.path for shard in order.shards], order.weights and list(order.weights)),
        split=order.split,
        tokenizer=MegatronTokenizer.from_pretrained(metadata_path={"library": "null-text"}, vocab_size=10**5),
        mid_level_dataset_surplus=order.surplus,
        **dict.fromkeys(("reset_position_ids", "reset_attention_mask", "eod_mask_loss"), False),
        create_attention_mask=False,
    )
    dataset = BlendedMegatronDatasetBuilder(GPTDataset, [order.size, 0, 0], lambda: True, config).build()[0]
    if size and size > order.size and order.repeats_shards:
        dataset = with_more_epochs(dataset, order, size)
    return [tuple(dataset[i]["tokens"].tolist()) for i in range(min(size or order.size, len(dataset)))]


def random_resumes(folder):
    """Every token of these shards has an id of its own, so that repeats can be counted exactly."""
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    from megatron_ext.training.resume.data_position import read_shard

    ids = numpy.split(numpy.arange(sum(SIZES)), numpy.cumsum(SIZES)[:-1])
    paths = [write_shard(folder / str(number), each, "int32") for number, each in enumerate(ids)]
    indexes = {path: IndexedDataset(path) for path in paths}
    choices = {
        "blend": [
            ([0], None),
            ([0, 1], None),
            ([0, 1], (1.0, 1.0)),
            ([0, 1], (3.0, 1.0)),
            ([1, 2], (1.0, 2.0)),
        ],
        "split": ["1,0,0", "7,3,0"],
        "seed": [1, 2],
        "length": [25, 40],
        "size": [200, 260, 450, 700, 1100],
    }

    def order_of(blend, split, seed, length, size):
        shards = tuple(read_shard(paths[i], indexes[paths[i]].index, split) for i in blend[0])
        return DataOrder(shards, blend[1], split, seed, length, size, 0.05)

    results = []
    for seed in range(24):
        draw = random.Random(seed)
        flags = {name: draw.choice(values) for name, values in choices.items()}
        name = draw.choice(["size", *choices])
        old, new = order_of(**flags), order_of(**flags | {name: draw.choice(choices[name])})
        before, stock = megatrons_samples(old), megatrons_samples(new)
        position = draw.randrange(90, 150)
        order, note = go_on(Cursor(old, position), Cursor(new, position), len(stock) - position)
        after = megatrons_samples(order, len(stock))
        read = {token for sample in before[:position] for token in sample}
        repeats = sum(token in read for sample in after[position:] for token in sample)
        estimate = repeated_tokens(Cursor(old, position), Cursor(order, position), len(after) - position)
        common = min(len(before), len(stock))
        goes_on = after[:common] == before[:common]
        results.append(
            (
                seed,
                name,
                note,
                order.size != new.size,
                goes_on,
                stock[:common] == before[:common],
                repeats,
                estimate,
            )
        )
    return results


def test_the_verdict_and_the_estimate_agree_with_megatrons_own_datasets(tmp_path):
    [results] = on_ranks(lambda: random_resumes(tmp_path))
    kinds = set()
    for seed, changed, note, is_resized, goes_on, megatron_would, repeats, estimate in results:
        kind = "broken" if note else "kept" if is_resized else "silent"
        kinds.add(kind)
        assert (goes_on, megatron_would) == (kind != "broken", kind == "silent"), (seed, note)
        assert changed != "size" or goes_on
        if kind == "broken":
            assert estimate == pytest.approx(repeats, rel=0.15, abs=300), (seed, changed)
    assert kinds == {"silent", "kept", "broken"}


def test_each_further_epoch_has_every_sample_once_in_another_order():
    def epochs():
        from megatron_ext.training.resume.data_position import Epochs

        class Numbers(list):
            index_split = unique_identifiers = None

        longer = [Epochs(Numbers(range(count)), 4 * count) for count in (1, 30, 64, 97)]
        return [numpy.reshape([each[i] for i in range(len(each))], (4, -1)).tolist() for each in longer]

    for rows in on_ranks(epochs)[0]:
        assert all(sorted(row) == rows[0] for row in rows)
        assert len(set(map(tuple, rows))) == min(len(rows[0]), 4)


@pytest.mark.parametrize(
    ("change", "position", "expected"),
    [
        (
            {"seed": 2},
            400,
            "About 16,000 of the 40,000 remaining tokens would be repeats.* pass --seed 1 in place of 2",
        ),
        ({"sequence_length": 50, "split": "9,1"}, 400, "--seq-length 100 in .* and pass --split 1,0,0"),
        ({"shards": (Shard("data/a", "longer", 200_000),)}, 400, "About 8,000 .* as it was saved \\(data/a,"),
        (
            {"shards": (Shard("data/b", "b", 100_000),)},
            400,
            "not read any of these files.* first 400 samples",
        ),
        ({"shards": (*ORDER.shards, Shard("b", "b", 100_000))}, 400, "About 20,000 .* more if the new files"),
        ({"cyclic": (2, 1, True)}, 400, "pass --dataloader-type single"),
        ({}, 300, "About 10,000 .* drop --override-ckpt-iteration"),
        ({"phase_start": 400}, 0, "About 40,000 .* from --phase-transition-iterations"),
    ],
)
def test_a_break_has_the_cost_and_the_remedy(change, position, expected):
    _, note = go_on(Cursor(ORDER, 400), Cursor(replace(ORDER, **change), position), 400)
    assert re.search(expected, str(note)), note


def test_a_new_phase_on_new_data_is_no_fault_and_the_old_data_is_remembered():
    other = replace(ORDER, shards=(Shard("data/b", "b", 100_000),), phase_start=400)
    second, note = go_on(Cursor(ORDER, 400), Cursor(other, 0), 400)
    assert note is None and DataOrder.from_dict(second.to_dict()) == second
    _, note = go_on(Cursor(second, 400), Cursor(replace(ORDER, seed=5, phase_start=800), 0), 100)
    assert "About 4,000 of the 10,000" in str(note)


@pytest.mark.parametrize(
    ("blend", "layout", "ranks"),
    [
        ("3 {0}/shard-0 1 {0}/shard-1", "", 1),
        pytest.param("{0}/shard-0", "", 1, marks=pytest.mark.slow),
        pytest.param("{0}/shard-0 {0}/shard-1", "--tensor-model-parallel-size 2", 2, marks=pytest.mark.slow),
        pytest.param(
            "3 {0}/shard-0 1 {0}/shard-1",
            "--num-layers 4 --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1",
            2,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_run_that_is_moved_and_made_longer_reads_all_its_text_before_any_again(
    tmp_path, blend, layout, ranks
):
    data, run = tmp_path / "data", tmp_path / "run"
    train = EngineTrainer(write_shards(data, [1250, 425])[0], tmp_path)
    flags = "--dirgeo-site none --split 1,0,0 --save-interval 99 --load", run, "--save", run, layout

    def launch(folder, *more):
        return train(
            *flags, f"--data-path {blend.format(folder)}", *more, ranks=ranks, before=note_samples
        ).log

    logs = [launch(data, "--exit-interval 3")]
    moved = shutil.move(data, tmp_path / "moved")
    longer = "--train-iters 30"
    logs += [launch(moved, longer, "--exit-interval 8"), launch(moved, longer, "--exit-interval 15")]
    assert "dirgeo: WARNING" not in "".join(logs)
    assert "changed since" in logs[1] and "changed since" not in logs[2]
    read = sorted({each for log in logs for each in samples_in(log)})
    first_epoch = [sample for step, sample in read if step <= 9]
    assert len(texts_of(first_epoch)) == sum(len(texts_of([sample])) for sample in first_epoch) == 9 * 8 * 11
    assert read[-1][0] == 15


def test_phases_work_with_train_iters_and_a_checkpoint_without_a_record_is_compared_too(tmp_path):
    def unrecorded():
        from megatron_ext.compat import prepare_megatron

        prepare_megatron()
        from megatron_ext.training.checks import preflight

        preflight.ORDER_KEY = preflight.CONTENTS_KEY = "unrecorded"

    train = EngineTrainer(write_shards(tmp_path / "data", [3000])[0], tmp_path)
    run = "--dirgeo-site none --phase-transition-iterations 3 --save-interval 2 --save", tmp_path / "run"
    whole = train(*run, before=unrecorded)
    assert len(whole.losses) == 3
    inside = train(*run, "--ckpt-step 2 --load", tmp_path / "run", "--save", tmp_path / "other")
    assert inside.losses == whole.losses[2:] and "dirgeo: WARNING" not in inside.log
    assert "About 380 of the 384 remaining tokens" in train.refusal(*run)


def stock_indexes():
    from megatron_ext.compat import prepare_megatron

    prepare_megatron()
    from megatron_ext.training.checks import preflight

    preflight.key_indexes_by_content = lambda digests: None


@pytest.mark.parametrize("cached_by", [None, stock_indexes], ids=["dirgeo", "Megatron"])
def test_a_shard_that_was_written_again_is_not_read_by_its_old_indexes(tmp_path, cached_by):
    [prefix] = write_shards(tmp_path / "data", [1000])
    train, run = EngineTrainer(prefix, tmp_path), "--dirgeo-site none --num-layers 1 --train-iters 2"

    def cached():
        return sorted((tmp_path / "cache").iterdir())

    train(run, before=cached_by)
    first = cached()
    train(run)
    assert cached() == first
    on_ranks(lambda: write_shard(prefix, numpy.random.default_rng(1).integers(90, size=3000)))
    right = train(run, "--data-cache-path", tmp_path / "new").losses
    assert train(run).losses == right
    if cached_by:
        assert train(run, before=stock_indexes).losses != right


@pytest.mark.slow
def test_phases_need_their_patch(train):
    unpatched = partial(leave_out, "end_the_last_phase")
    job, _ = train.start("--dirgeo-site none --phase-transition-iterations 3", before=unpatched)
    assert "TypeError" in job.wait().log
