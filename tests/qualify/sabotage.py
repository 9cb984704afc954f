"""Run a script with one part of dirgeo broken: `python sabotage.py FAULT SCRIPT ARGUMENTS...`."""

import runpy
import sys

from megatron_ext.compat import prepare_megatron
from megatron_ext.geometry import torch_passes
from megatron_ext.geometry.projection import Projection


def no_edit():
    Projection.shift = 0.0


def no_own_gradient():
    """The output is right, and the loss still falls."""
    torch_passes.add_own_grads = lambda *unused, **more: None


def edit_lost_in_the_layer():
    prepare_megatron()
    from megatron_ext.mcore import spec
    from megatron_ext.mcore.local import attention

    attention.TorchAttention.start_editing = lambda *unused, **more: None
    spec.EditedResidual = lambda replaced, *unused: replaced


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")
