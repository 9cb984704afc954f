"""Build the flags and the launcher for the demo's tiny models."""

import os
import sys

from .corpus import DemoCorpus

# A Llama-style model of a million parameters. It is in fp32, so it uses torch's attention even on a GPU.
MODEL = """
--num-layers 4 --hidden-size 128 --num-attention-heads 4 --ffn-hidden-size 352 --swiglu
--normalization RMSNorm --position-embedding-type rope --disable-bias-linear
--seq-length 256 --max-position-embeddings 256
--attention-dropout 0 --hidden-dropout 0 --transformer-impl local --micro-batch-size 8 --global-batch-size 8
--lr 2e-3 --min-lr 2e-4 --lr-decay-style cosine --lr-warmup-fraction 0.05 --adam-beta2 0.95 --weight-decay 0.1
--full-validation --multiple-validation-sets --eval-iters 1
--eval-micro-batch-size 1 --eval-global-batch-size 1
--tokenizer-type HuggingFaceTokenizer --num-workers 0 --log-interval 1 --log-timers-to-tensorboard
"""


def deepspeed_launcher() -> list[str]:
    """Return the launcher for one rank. A cluster's own hostfile would spread the run over its nodes."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0]
    device = ["--include", f"localhost:{visible}"] if visible.isdecimal() else ["--num_gpus", "1"]
    return [sys.executable, "-m", "deepspeed.launcher.runner", "--hostfile", os.devnull, *device]


def demo_flags(corpus: DemoCorpus, steps: int) -> list[str]:
    """Return Megatron's flags for training the demo's tiny model on `corpus` for `steps` steps."""
    interval = max(steps // 5, 1)
    flags = {
        "--dirgeo-log-interval": interval,
        "--train-iters": steps,
        "--eval-interval": interval,
        "--tokenizer-model": corpus.tokenizer,
        "--train-data-path": corpus.training,
        "--valid-data-path": corpus.validation,
    }
    return [*MODEL.split(), *(str(word) for pair in flags.items() for word in pair)]
