"""What the fork server does once, so that a launch costs under a second and not twenty.

The patches of `prepare_megatron` are not applied here, so a test's `before` can still leave one out. The
tests that start a real launcher run with none of the shortcuts below.
"""

import argparse
import atexit
import contextlib
import gc
import importlib
import io
import os
from functools import cache, partial
from importlib import metadata

gc.disable()  # imports make little garbage, and looking for it takes a fifth of their time
os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")

from megatron_ext.compat import apply_patches  # noqa: E402
from megatron_ext.compat.without_gpu.libraries import hide_gpu_libraries  # noqa: E402

MODULES = (
    "megatron.training",
    "megatron.core.tokenizers.text",
    "megatron.training.models.gpt",
    "torch.utils.tensorboard",
    "torch.utils.serialization",
    "tensorboard.backend.event_processing.event_file_loader",
    "torch._dynamo",
    "deepspeed",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.superoffload.superoffload_stage3",
    "pytest",
    "megatron_ext.training.launch",
    "megatron_ext.training.zero.engine",
    *(f"megatron_ext.compat.fixes.{name}" for name in ("checkpoints", "data", "layers", "optimizers")),
    "megatron_ext.compat.without_gpu.cuda_calls",
    "megatron_ext.convert.verify.megatron_side",
    "megatron_ext.convert.to_hf",
    "tests.support.layouts",
)


def import_everything():
    for name in MODULES:
        importlib.import_module(name)
    from transformers import CONFIG_MAPPING

    from megatron_ext.matching.choice import CONVERTIBLE

    for family in CONVERTIBLE:  # a launch asks each whether it can hold the model
        CONFIG_MAPPING[family]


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


def ask_about_the_machine():
    """DeepSpeed starts programs for that: Python and gcc in each process, and numactl for each gradient."""
    from deepspeed import ops
    from deepspeed.ops.op_builder import builder
    from deepspeed.utils import numa

    builder._cpu_info()
    numa.get_numa_cores = cache(numa.get_numa_cores)
    numa.get_numa_cores()
    assert ops.__compatible_ops__


def use_libyaml():
    """PyYAML's parser and emitter in C. Those in Python take 0.1 s for each run_config.yaml."""
    import yaml

    def safe_dump(data, stream=None, **options):
        # Megatron adds its representers to SafeDumper for the length of a call.
        tables = {x: getattr(yaml.SafeDumper, x) for x in ("yaml_representers", "yaml_multi_representers")}
        return yaml.dump(data, stream, type("Dumper", (yaml.CSafeDumper,), tables), **options)

    yaml.safe_load, yaml.safe_dump = partial(yaml.load, Loader=yaml.CSafeLoader), safe_dump


def keep_the_event_file_open():
    """TensorBoard opens its file again for each record."""
    from tensorboard.compat.tensorflow_stub.io import gfile

    open_file = gfile.GFile
    gfile.GFile = lambda path, mode: open(path, mode, 0) if mode == "wb" else open_file(path, mode)  # noqa: PTH123, SIM115


def leave_the_arguments_out_of_tensorboard():
    """Writing 900 records and reading them back takes an eighth of a launch. See `log_arguments`."""
    from megatron.training import training

    training.write_args_to_tensorboard = lambda: None


def remember_what_never_changes():
    """Each launch would classify every setting again, and torch would scan every installed package."""
    from megatron_ext.settings.definition import SETTINGS, part_of

    for name in SETTINGS:
        part_of(name)
    metadata.entry_points = cache(metadata.entry_points)
    metadata.entry_points(group="torch.distributed.backends")


apply_patches("fixes.imports")
hide_gpu_libraries()
with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
    import_everything()
remember_flag_help()
ask_about_the_machine()
use_libyaml()
keep_the_event_file_open()
leave_the_arguments_out_of_tensorboard()
remember_what_never_changes()
gc.freeze()
gc.enable()
atexit.register(gc.unfreeze)  # or Triton's bindings report what is frozen as leaked
