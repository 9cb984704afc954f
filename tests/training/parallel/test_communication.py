"""What an edit adds to a step's collectives, counted where every one of them passes: torch's dispatcher."""

from collections import Counter

import pytest

from megatron_ext.geometry.edit import SCOPES
from tests.support.layouts import FULL_RECOMPUTE, SP, TP

COLLECTIVES = Counter()
LAYERS, TOKENS = 2, 16 * 2
ONE_MICRO_BATCH = "--global-batch-size 2 --train-iters 1"


def count_collectives():
    import torch
    from megatron.training import training
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "c10d" in op.namespace:
                way = "forward" if torch._C._current_graph_task_id() == -1 else "backward"
                size = sum(x.numel() for x in tree_leaves(args) if isinstance(x, torch.Tensor))
                COLLECTIVES[op.name(), way, size] += 1
            return op(*args, **kwargs or {})

    step = training.train_step

    def counted_step(*args, **kwargs):
        with Counting():
            return step(*args, **kwargs)

    training.train_step = counted_step


def counted(context):
    return dict(COLLECTIVES)


@pytest.mark.parametrize(
    ("layout", "site"), [(SP, "value-exclude-self"), pytest.param(TP, "value-full", marks=pytest.mark.slow)]
)
def test_only_the_joint_scope_communicates_and_once_each_way(train, layout, site):
    def collectives(edit):
        run = train(layout, ONE_MICRO_BATCH, edit, ranks=2, before=count_collectives, inspect=counted)
        return Counter(run.values[0])

    stock = collectives("--dirgeo-site none")
    assert stock.total() > 4 * LAYERS
    assert collectives(f"--dirgeo-site {site} residual-attn residual-mlp") == stock

    joint = collectives(f"--dirgeo-site {site} --dirgeo-scope joint")
    assert not stock - joint
    added = {
        ("c10d::allreduce_", "forward", 2 * TOKENS): LAYERS,
        ("c10d::allreduce_", "backward", TOKENS): LAYERS,
    }
    assert joint - stock == added


@pytest.mark.slow
def test_recompute_repeats_the_forward_all_reduce_and_the_meter_adds_none(train):
    def collectives(*flags):
        run = train(TP, ONE_MICRO_BATCH, *flags, ranks=2, before=count_collectives, inspect=counted)
        return Counter(run.values[0])

    head, joint = (collectives(FULL_RECOMPUTE, "--dirgeo-site value-full --dirgeo-scope", s) for s in SCOPES)
    assert (joint - head)["c10d::allreduce_", "backward", 2 * TOKENS] == LAYERS
    assert (joint - head).total() == 3 * LAYERS
    measured = collectives(FULL_RECOMPUTE, "--dirgeo-site value-full --dirgeo-log-interval 1")
    assert measured == head, "the meter communicates only after the step"
