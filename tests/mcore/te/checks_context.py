"""Both value edits under Transformer Engine's context parallelism, against the dense reference."""

import itertools
from unittest import mock

import torch
import torch.distributed as dist
import transformer_engine
from packaging.version import Version

from megatron_ext import Edit
from megatron_ext.compat import apply_patches
from megatron_ext.geometry import torch_passes
from megatron_ext.geometry.projection import Projection
from megatron_ext.mcore.selfcheck import TRANSFORMER_ENGINE, ContextParallel, Problem, worst_error
from tests.support.numerics import random_qkv
from tests.support.te_cases import cumulative, dense, packed
from tests.support.te_checks import EXCLUDE_SELF, FULL, only_backend, stock

HEADS, GROUPS, DIM, LIMIT = 16, 8, 16, 3e-3
EDITS = [
    (FULL, (0, 1), "head"),
    (FULL, (0.5, 1.5), "joint"),
    (EXCLUDE_SELF, (0, 1), "head"),
    (EXCLUDE_SELF, (0.5, 0.25), "joint"),
]
PACKS_EVERY_WAY = Version(transformer_engine.__version__) >= Version("2.18")
"""Earlier releases take packed batches only with p2p and a2a."""


def groups_of(size):
    """This rank's group of `size` neighbours, and its group across those."""
    grid = torch.arange(dist.get_world_size()).view(-1, size)
    return [dist.new_subgroups_by_enumeration(x.tolist())[0] for x in (grid, grid.T)]


def own_tokens(slots, group):
    chunks = (x.chunk(2 * group.size()) for x in torch.arange(sum(slots)).split(slots))
    return torch.cat([pieces[index] for pieces in chunks for index in (group.rank(), -1 - group.rank())])


def error(comm_type, edit, context, levels=None, heads=None, lengths=None, window=None, **settings):
    """`heads` is the tensor-parallel group. With `lengths`, the batch is packed."""
    (site, scales, scope), slots = edit, [24, 8, 32] if lengths else [32]
    inputs = [x.half() for x in random_qkv(sum(slots), HEADS, GROUPS, DIM, batch=1 if lengths else 2)]
    inputs = [x.squeeze(1) for x in inputs]
    incoming = random_qkv(sum(slots), HEADS, dim=DIM, batch=1 if lengths else 2, seed=1)[0].half().squeeze(1)
    arguments = {}
    if lengths:
        real = torch.cat([torch.arange(slot) < length for slot, length in zip(slots, lengths, strict=True)])
        incoming *= real[:, None, None]  # the loss leaves padding out
        plain = packed(lengths, slots, scales=scales, scope=scope, window=window, site=site)
        settings |= {"qkv_format": "thd", "attn_mask_type": "padding_causal"}
        for side in ("q", "kv"):
            arguments[f"cu_seqlens_{side}"], arguments[f"max_seqlen_{side}"] = cumulative(lengths), max(slots)
            arguments[f"cu_seqlens_{side}_padded"] = cumulative(slots)
    else:
        plain = dense(scales, scope, window, site)

    def mine(x):
        x = x[own_tokens(slots, context)]
        return x.chunk(heads.size(), -2)[heads.rank()].contiguous() if heads else x

    def run(function, tensors, incoming):
        leaves = [x.requires_grad_() for x in tensors]
        output = function(*leaves).view(incoming.shape)
        return output.detach(), *torch.autograd.grad(output, leaves, incoming)

    expected = map(mine, run(plain, [x.double() for x in inputs], incoming.double()))
    share = heads.size() if heads else 1
    attention = stock(HEADS // share, GROUPS // share, DIM, window_size=(window or -1, 0), **settings)
    ranks = dist.get_process_group_ranks(context)
    attention.set_context_parallel_group(levels or context, ranks, torch.cuda.Stream(), comm_type)
    attention.start_editing(Projection(*scales, scope == "joint", heads), site == EXCLUDE_SELF)
    with only_backend("FUSED"):
        results = run(lambda *qkv: attention(*qkv, **arguments), [mine(x) for x in inputs], mine(incoming))
        with torch.no_grad():
            assert torch.equal(
                attention.eval()(*map(mine, inputs), **arguments).view_as(results[0]), results[0]
            )
    errors = [(got - wanted).norm() / wanted.norm() for got, wanted in zip(results, expected, strict=True)]
    return torch.stack(errors).nan_to_num(torch.inf).max().item()


def layouts(comm_type):
    yield {}
    if comm_type != "p2p":
        yield {"window": 5}
    if comm_type != "all_gather" or PACKS_EVERY_WAY:
        yield {"lengths": [24, 8, 32]}
        yield {"lengths": [17, 1, 30]}


def check_every_exchange():
    dist.init_process_group("gloo")
    for comm_type, edit in itertools.product(["p2p", "a2a", "all_gather"], EDITS):
        for layout in layouts(comm_type):
            assert error(comm_type, edit, dist.group.WORLD, **layout) < LIMIT, (comm_type, edit, layout)


def check_sinks_and_their_gradient():
    """Transformer Engine has them only with a2a."""
    dist.init_process_group("gloo")
    context, device = ContextParallel(dist.group.WORLD, "a2a"), torch.device("cpu")
    apply_patches("fixes.sinks")
    for (site, scales, scope), is_packed in itertools.product(EDITS, (False, True)):
        problem = Problem(
            TRANSFORMER_ENGINE,
            device,
            torch.float16,
            packed=is_packed,
            context=context,
            softmax_type="learnable",
        )
        with only_backend("FUSED"):
            assert worst_error(problem, Edit(site, *scales, scope), site) < LIMIT, (site, scope, is_packed)


def check_the_comparison_sees_a_lost_gradient():
    dist.init_process_group("gloo")
    with mock.patch.object(torch_passes, "_carry_lse_grad", lambda output, *_: output):
        for comm_type in ("p2p", "a2a", "all_gather"):
            assert error(comm_type, EDITS[2], dist.group.WORLD) > 30 * LIMIT


def check_packed_statistics_in_the_dense_layout():
    from tests.support.on_te import gpu

    dist.init_process_group("gloo")
    gpu.set_capability(gpu.RTX_BLACKWELL)
    for comm_type in ("p2p", "a2a", *["all_gather"] * PACKS_EVERY_WAY):
        assert error(comm_type, EDITS[2], dist.group.WORLD, lengths=[17, 1, 30]) < LIMIT, comm_type


def check_the_largest_logit_is_that_of_the_stock_module():
    dist.init_process_group("gloo")
    world, inputs = (
        dist.group.WORLD,
        [x.half() for x in random_qkv(16, HEADS, GROUPS, DIM, seed=dist.get_rank())],
    )
    for comm_type in ("p2p", "a2a", "all_gather"):
        attention = stock(HEADS, GROUPS, DIM, return_max_logit=True)
        attention.set_context_parallel_group(world, list(range(world.size())), torch.cuda.Stream(), comm_type)
        with only_backend("FUSED"):
            _, expected = attention(*inputs)
            attention.start_editing(Projection(), exclude_self=True)
            assert torch.equal(attention(*inputs)[1], expected), comm_type


def on_four_ranks():
    dist.init_process_group("gloo")
    neighbours, across = groups_of(2)
    for edit in EDITS:
        for lengths in (None, [17, 1, 30]) if PACKS_EVERY_WAY else (None,):
            found = error("a2a+p2p", edit, dist.group.WORLD, [neighbours, across], lengths=lengths)
            assert found < LIMIT, edit
        for comm_type in ("p2p", "a2a", "all_gather"):
            assert error(comm_type, edit, across, heads=neighbours) < LIMIT, (comm_type, edit)
    for comm_type in ("p2p", "a2a", "all_gather"):
        for layout in layouts(comm_type):
            assert error(comm_type, EDITS[-1], dist.group.WORLD, **layout) < LIMIT, (comm_type, layout)
