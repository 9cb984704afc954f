"""What the fork server imports once, so that a rank starts in a second and not in twenty."""

import contextlib
import gc
import importlib
import io
import os

os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")

from megatron_ext.compat.gpu_libraries import hide_gpu_libraries

MODULES = (
    "megatron.training",
    "megatron.core.tokenizers.text",
    "torch.utils.tensorboard",
    "torch._dynamo",
    "deepspeed",
    "pytest",
)

hide_gpu_libraries()
with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
    for name in MODULES:
        importlib.import_module(name)
gc.freeze()
