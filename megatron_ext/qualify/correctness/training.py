"""Train a tiny model in bf16, through the real launch script, on data that it makes."""

import math
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy
import torch

from ...analysis.curves import read_curves
from ...compat import prepare_megatron
from ...geometry.edit import NONE, Edit
from ...run_record import TRAINING_LOSS
from ...training import main as launch
from ...versions import version_of
from ..stages import Checks, Context, Result, Status, Unavailable

VOCABULARY, DOCUMENT, STEPS = 96, 200, 30
REQUIRED_FALL = 0.5
"""The last loss must be below this share of the first. Tokens are equally frequent, so counts cannot help."""
CLOSER = 0.3
"""The limit for a layer's distance from the edited reference, divided by that from the unedited reference."""

# The recipes' model and optimizer, cut down to head and sequence sizes that every fused kernel takes.
FLAGS = f"""
--bf16 --num-layers 2 --hidden-size 256 --ffn-hidden-size 256 --num-attention-heads 4
--group-query-attention --num-query-groups 2 --normalization RMSNorm --swiglu --disable-bias-linear
--untie-embeddings-and-output-weights --position-embedding-type rope
--seq-length 64 --max-position-embeddings 64 --attention-dropout 0 --hidden-dropout 0
--micro-batch-size 2 --global-batch-size 4 --train-iters {STEPS} --lr 1e-3 --lr-decay-style constant
--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather
--tokenizer-type NullTokenizer --vocab-size {VOCABULARY} --split 90,10,0 --num-workers 0
--eval-iters 0 --eval-interval 1000 --log-interval 1
"""
# Graphs use another random number generator, so the weights are drawn on the CPU. The weights are large, so
# that the loss changes if a replay drops the edit.
IN_GRAPHS = "--train-iters 8 --save-interval 8 --use-cpu-initialization --init-method-std 0.08"
GRAPH_LIMIT = 4e-2
"""The limit for the difference in loss.

On the tests' stand-ins, rounding moves the loss by 4e-3 and a lost value edit by 2e-1.
"""
LOGS = "--tensorboard-dir"


def eager(context: Context, *sites: str) -> Checks:
    write_tokens(context.scratch / "tokens")
    from .layer_probe import LayerProbe

    edit, probe = Edit(sites), LayerProbe()

    def applies(site: str) -> Result:
        if not probe.seen:
            return Result(Status.NOT_MEASURED, "no layer ran")
        unedited = Edit([other for other in sites if other != site] or NONE)
        error, without = probe.distance(site, edit), probe.distance(site, unedited)
        detail = (
            f"error {error:.1e} against the reference, and {without:.1e} if the reference omits this site"
        )
        return Result(Status.PASSED if error < CLOSER * without else Status.FAILED, detail)

    return {
        "the loss falls": partial(_loss_falls, context.scratch, sites),
        **{f"a layer applies {site}": partial(applies, site) for site in sites},
    }


def in_graphs(context: Context, graph: str, path: str, *sites: str) -> Checks:
    """Train and save under one kind of CUDA graph, and compare the losses with those of a run without."""
    if not (context.on_gpu and version_of("transformer-engine")):
        raise Unavailable("needs Transformer Engine" if context.on_gpu else "needs a GPU")
    write_tokens(context.scratch / "tokens")
    return {f"{graph}, {path} path, {' '.join(sites)}": partial(_follows_eager, context, graph, path, sites)}


def write_tokens(prefix: Path | str, tokens: int = 20000) -> None:
    """Write an indexed dataset in which each token is followed by one of the next three."""
    prepare_megatron()
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    random = numpy.random.default_rng(0)
    builder = IndexedDatasetBuilder(f"{prefix}.bin", numpy.uint16)
    for _ in range(math.ceil(tokens / DOCUMENT)):
        walk = random.integers(VOCABULARY) + random.integers(1, 4, DOCUMENT).cumsum()
        builder.add_document(torch.from_numpy(walk % VOCABULARY), [len(walk)])
    builder.finalize(f"{prefix}.idx")


def _loss_falls(folder: Path, sites: tuple[str, ...]) -> Result:
    from megatron.training import get_args

    losses = _train(_arguments(folder, "run", sites, "--dirgeo-log-interval 2"))
    if len(losses) != STEPS or not all(map(math.isfinite, losses)):
        return Result(Status.FAILED, f"{sum(map(math.isfinite, losses))} of {STEPS} steps have a finite loss")
    limit, backend = REQUIRED_FALL * losses[0], get_args().transformer_impl
    return Result(
        Status.PASSED if losses[-1] < limit else Status.FAILED,
        f"from {losses[0]:.2f} to {losses[-1]:.2f} in {STEPS} steps ({backend}); limit {limit:.2f}",
        {"losses": losses, "backend": backend},
    )


def _follows_eager(context: Context, graph: str, path: str, sites: tuple[str, ...]) -> Result:
    """Check that the losses with CUDA graphs match the losses without them.

    Megatron can start only once in a process, so the run without graphs gets a separate process.
    """
    flags = f"{IN_GRAPHS} --dirgeo-qkv-path {path}"
    without_graphs = _arguments(context.scratch, "eager", sites, flags)
    command = [*context.python, "-m", launch.__module__, *without_graphs]
    with subprocess.Popen(command) as other:
        saving = "--save", str(context.scratch / "saved")
        losses = _train([*_arguments(context.scratch, "graphs", sites, f"{flags} {graph}"), *saving])
    if other.returncode:
        return Result(Status.NOT_MEASURED, "the run without graphs failed; see qualify.log")
    expected = _losses(without_graphs)
    error = float(numpy.abs(numpy.subtract(losses, expected)).max())
    if not math.isfinite(error):
        return Result(Status.FAILED, "a loss is not finite")
    return Result(
        Status.PASSED if error <= GRAPH_LIMIT else Status.FAILED,
        f"{len(losses)} losses are within {error:.1e} of those without graphs; limit {GRAPH_LIMIT:.0e}",
        {"losses": losses, "without_graphs": expected},
    )


def _arguments(folder: Path, name: str, sites: tuple[str, ...], flags: str) -> list[str]:
    paths = {"--data-path": "tokens", "--data-cache-path": f"{name}-cache", LOGS: f"{name}-logs"}
    words = [word for flag, path in paths.items() for word in (flag, str(folder / path))]
    return [*FLAGS.split(), *flags.split(), *words, "--dirgeo-site", *sites]


def _train(arguments: list[str]) -> list[float]:
    from megatron.training import get_tensorboard_writer

    sys.argv[1:] = arguments
    launch()
    get_tensorboard_writer().flush()
    return _losses(arguments)


def _losses(arguments: list[str]) -> list[float]:
    return list(read_curves(Path(arguments[arguments.index(LOGS) + 1]))[TRAINING_LOSS].values())
