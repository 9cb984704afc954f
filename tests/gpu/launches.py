"""Run the launch script in a process of its own.

The `train` fixture cannot: it forks, which CUDA does not survive, and so hides the GPU.
"""

import os
import subprocess
import sys
from pathlib import Path

from megatron_ext.analysis.curves import read_curves
from megatron_ext.qualify.correctness.training import VOCABULARY
from tests.support.training import Result

SCRIPT = Path(__file__).parents[2] / "pretrain_gpt_dirgeo.py"
# Head and sequence sizes that every fused kernel takes.
MODEL = f"""
--num-layers 2 --hidden-size 256 --num-attention-heads 4 --num-query-groups 2
--seq-length 64 --max-position-embeddings 64 --position-embedding-type rope --init-method-std 0.05
--micro-batch-size 2 --global-batch-size 8 --train-iters 6 --lr 1e-3 --lr-decay-style constant
--attention-dropout 0 --hidden-dropout 0 --eval-iters 0 --eval-interval 1000 --log-interval 1 --num-workers 0
--tokenizer-type NullTokenizer --vocab-size {VOCABULARY} --split 90,10,0
"""


def python(*arguments, **variables):
    """What a successful run printed to standard output."""
    command, environment = [sys.executable, *arguments], os.environ | {"OMP_NUM_THREADS": "1"} | variables
    run = subprocess.run(
        command, cwd=SCRIPT.parent, env=environment, capture_output=True, text=True, timeout=600
    )
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr[-4000:]
    return run.stdout


def launch(data, board, flags, *paths, **variables):
    grouped = [] if "--multi-latent-attention" in flags else ["--group-query-attention"]
    places = "--data-path", data, "--data-cache-path", data.with_name("cache"), "--tensorboard-dir", board
    log = python(SCRIPT, *MODEL.split(), *grouped, *places, *flags.split(), *paths, **variables)
    return Result(log, read_curves(board), [])
