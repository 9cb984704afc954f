"""What the fork server imports once, so that a rank starts in a second and not in twenty."""

import argparse
import atexit
import contextlib
import gc
import importlib
import io
import os

os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")

from megatron_ext.compat import muon
from megatron_ext.compat.without_gpu.gpu_libraries import hide_gpu_libraries

MODULES = (
    "megatron.training",
    "megatron.core.tokenizers.text",
    "torch.utils.tensorboard",
    "megatron.training.models.gpt",
    "tensorboard.backend.event_processing.event_file_loader",
    "torch._dynamo",
    "deepspeed",
    "pytest",
)

muon.install()
hide_gpu_libraries()
with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
    for name in MODULES:
        importlib.import_module(name)


def remember_flag_help():
    """Building Megatron's parser reads the source of every config class: half a second a launch."""
    from megatron.training.argument_utils import ArgumentGroupFactory
    from megatron.training.arguments import add_megatron_arguments

    read, known = ArgumentGroupFactory._get_field_docstrings, {}

    def remembered(factory, config_class):
        if config_class not in known:
            known[config_class] = read(factory, config_class)
        return dict(known[config_class])

    ArgumentGroupFactory._get_field_docstrings = remembered
    add_megatron_arguments(argparse.ArgumentParser())


remember_flag_help()
gc.freeze()
atexit.register(gc.unfreeze)  # or Triton's bindings report what is frozen as leaked
