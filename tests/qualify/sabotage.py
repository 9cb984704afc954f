"""Run a script with one part of dirgeo broken: `python sabotage.py FAULT SCRIPT ARGUMENTS...`."""

import os
import runpy
import signal
import sys
import time

import torch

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


def no_joint_sum():
    """Each rank projects its own heads, so the result depends on the layout."""
    Projection.sum_over_ranks = lambda projection, partial: partial


def no_joint_sum_in_the_backward_pass():
    """The first loss is right, and the later ones still fall."""
    _in_the_backward_pass(lambda projection, partial: partial)


def one_rank_hangs():
    total = Projection.sum_over_ranks

    def hang_on_rank_one(projection, partial):
        if projection.group and projection.group.rank() == 1:
            time.sleep(600)
        return total(projection, partial)

    _in_the_backward_pass(hang_on_rank_one)


def one_rank_crashes():
    total = Projection.sum_over_ranks

    def crash_on_rank_one(projection, partial):
        if projection.group and projection.group.rank() == 1:
            os.kill(os.getpid(), signal.SIGSEGV)
        return total(projection, partial)

    _in_the_backward_pass(crash_on_rank_one)


def no_fork():
    """No fault: the ranks start from a server that has not imported Megatron, as they do on a GPU."""
    from megatron_ext.qualify.layouts import launches

    starter = launches._starter
    launches._starter = lambda on_gpu: starter(on_gpu=True)


def _in_the_backward_pass(replacement):
    total = Projection.sum_over_ranks

    def choose(projection, partial):
        is_backward = torch._C._current_graph_task_id() != -1
        return (replacement if is_backward else total)(projection, partial)

    Projection.sum_over_ranks = choose


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")
