"""Text in which a repeat can be seen, and ways to watch a launch, to kill it and to follow its remedy."""

import os
import signal
import sys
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


def remedy_in(message):
    """The flags that a refusal tells the user to add."""
    return message.rpartition("add: ")[2].strip()


def killed_at(operation, *folders):
    """For `before`: die just before the given change of a file in `folders`, counted from the first step on.

    Python reports each open, rename and deletion, so this reaches every point of every kind of save.
    """

    def install():
        from megatron.training import training

        places, step, count = tuple(map(str, folders)), training.train_step, [None]

        def first_step(*arguments, **options):
            count[0] = count[0] or 0
            return step(*arguments, **options)

        def watch(event, details):
            is_write = (
                event == "open" and isinstance(details[2], int) and details[2] & (os.O_WRONLY | os.O_RDWR)
            )
            is_change = is_write or event in ("os.rename", "os.mkdir", "shutil.rmtree")
            # `rmtree` names each file from within its folder.
            is_inside = event == "os.remove" or (is_change and str(details[0]).startswith(places))
            if count[0] is not None and is_inside:
                count[0] += 1
                if count[0] == operation:
                    os.kill(os.getpid(), signal.SIGKILL)

        training.train_step = first_step
        sys.addaudithook(watch)

    return install


def files_in(folder):
    """Every file of the run's checkpoints, with its content."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and "dirgeo-record" not in path.parts)
    return {path: path.read_bytes() for path in paths}
