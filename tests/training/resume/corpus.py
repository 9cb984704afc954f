"""Text in which a repeat can be seen, and a way to see what a launch reads."""

from pathlib import Path

import numpy

from megatron_ext.data.encoder import Encoded
from megatron_ext.data.writer import write_dataset
from tests.support.ranks import on_ranks
from tests.support.training import VOCABULARY

DOCUMENT, RUN = 25, 6


def write_shard(prefix, ids, dtype="uint16"):
    batch = Encoded(numpy.asarray(ids, dtype), [DOCUMENT] * (len(ids) // DOCUMENT), 0)
    write_dataset([batch], Path(f"{prefix}.bin"), Path(f"{prefix}.idx"), dtype)
    return str(prefix)


def write_shards(folder, sizes):
    """Shards of random tokens, so that no run of `RUN` tokens occurs twice."""
    folder.mkdir()
    draw = numpy.random.default_rng(0)
    ids = [draw.integers(VOCABULARY - 1, size=size) for size in sizes]
    return on_ranks(lambda: [write_shard(folder / f"shard-{i}", each) for i, each in enumerate(ids)])[0]


def note_samples():
    """For `before`: print each sample that is read, after the number of its step."""
    from megatron.core.datasets.gpt_dataset import GPTDataset
    from megatron.training.global_vars import get_train_state

    read = GPTDataset.__getitem__

    def noted(dataset, index):
        sample = read(dataset, index)
        print("sample", get_train_state().iteration + 1, *sample["tokens"].tolist())
        return sample

    GPTDataset.__getitem__ = noted


def samples_in(log):
    rows = [list(map(int, line.split()[1:])) for line in log.splitlines() if line.startswith("sample ")]
    return [(step, tuple(tokens)) for step, *tokens in rows]


def texts_of(samples):
    return {sample[start : start + RUN] for sample in samples for start in range(len(sample) - RUN + 1)}
