"""Train a tiny model through the real launch script's `main`."""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from megatron_ext.analysis.curves import read_curves
from megatron_ext.run_record import TRAINING_LOSS
from tests.support.ranks import Job, on_ranks

VOCABULARY = 96

# Large weights, so that attention is far from uniform and an edit moves the loss; clipping is active.
TINY = f"""
--num-layers 4 --hidden-size 32 --num-attention-heads 4 --group-query-attention --num-query-groups 2
--seq-length 16 --max-position-embeddings 16 --position-embedding-type rope --init-method-std 0.15
--micro-batch-size 2 --global-batch-size 8 --train-iters 6 --lr 3e-3 --lr-decay-style constant --clip-grad 0.5
--attention-dropout 0 --hidden-dropout 0 --eval-iters 0 --eval-interval 1000 --log-interval 1 --num-workers 0
--tokenizer-type NullTokenizer --vocab-size {VOCABULARY} --make-vocab-size-divisible-by 16 --split 90,10,0
"""


def write_tokens(prefix, seed=0, end=VOCABULARY - 1):
    """An indexed dataset that can be learnt: each token is one of three that follow the last."""

    def write():
        import numpy
        import torch
        from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

        random = numpy.random.default_rng(seed)
        builder = IndexedDatasetBuilder(f"{prefix}.bin", numpy.uint16)
        for _ in range(200):
            tokens = random.integers(1, 4, random.integers(3, 30)).cumsum() + random.integers(VOCABULARY)
            tokens = [*(tokens % (VOCABULARY - 1)), end]
            builder.add_document(torch.tensor(tokens), [len(tokens)])
        builder.finalize(f"{prefix}.idx")

    on_ranks(write)
    return prefix


@dataclass
class Result:
    log: str
    curves: dict
    values: list
    """What `inspect` returned on each rank."""

    @property
    def losses(self):
        return list(self.curves[TRAINING_LOSS].values())

    @property
    def grad_norms(self):
        return list(self.curves["grad-norm"].values())

    @property
    def geometry(self):
        return {tag: curve for tag, curve in self.curves.items() if tag.startswith("dirgeo/")}

    def assert_follows(self, other):
        assert self.losses == pytest.approx(other.losses, rel=0, abs=1e-5)
        assert self.grad_norms == pytest.approx(other.grad_norms, rel=1e-4)


class Trainer:
    """Flags are strings, split as a shell would, or paths. Later ones override `TINY`.

    `before` runs on every rank ahead of the script, to break something. `inspect` is given Megatron's
    callback context after the last step. `te` is a release of Transformer Engine to train on.
    """

    def __init__(self, tokens, folder):
        self.tokens, self.folder, self.launches = tokens, Path(folder), 0

    def arguments(self, *flags):
        """The command line of a launch, and its TensorBoard folder."""
        self.launches += 1
        board = self.folder / f"tensorboard-{self.launches}"
        parts = [TINY, "--data-path", self.tokens, "--data-cache-path", self.folder / "cache", *flags]
        words = [w for part in parts for w in (shlex.split(part) if isinstance(part, str) else [str(part)])]
        if "--multi-latent-attention" in words:
            words = [word for word in words if word != "--group-query-attention"]
        return [*words, "--tensorboard-dir", str(board)], board

    def start(self, *flags, ranks=1, before=None, inspect=None, te=None):
        arguments, board = self.arguments(*flags)
        return Job(lambda: _launch(arguments, before, inspect), ranks, te), board

    def __call__(self, *flags, **options):
        job, board = self.start(*flags, **options)
        outcome = job.wait().checked()
        return Result(outcome.log, read_curves(board), outcome.values)

    def refusal(self, *flags, **options):
        """The message of a launch that must stop before its first step, with no traceback."""
        outcome = self.start(*flags, **options)[0].wait()
        assert outcome.failed, outcome.log[-3000:]
        assert "Traceback" not in outcome.log, outcome.log[-3000:]
        assert "lm loss" not in outcome.log
        return outcome.log[outcome.log.rindex("dirgeo: ") :]


def log_arguments():
    """For `before`: write the arguments to TensorBoard, which the fork server turns off to save time."""
    from megatron.training import initialize, training

    training.write_args_to_tensorboard = initialize.write_args_to_tensorboard


def _launch(arguments, before, inspect):
    from megatron.training import get_tensorboard_writer
    from megatron.training.callbacks import Callback

    from megatron_ext.training import main

    seen = []

    class Inspector(Callback):
        def on_train_end(self, context):
            seen.append(inspect and inspect(context))

    sys.argv = ["pretrain_gpt_dirgeo.py", *arguments]
    if before:
        before()
    try:
        main([Inspector()])
    except SystemExit as stop:
        if stop.code:
            raise
    finally:
        if writer := get_tensorboard_writer():
            writer.close()  # a forked process runs no exit handlers
    return seen[0] if seen else None
