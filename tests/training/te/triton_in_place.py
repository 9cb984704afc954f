"""The start-up check on TE with the Triton kernels, on two ranks. It needs TRITON_INTERPRET=1 from the start.

Only those kernels lend the edited output to attention's backward.
"""

from dataclasses import replace

import torch
import torch.distributed as dist
import transformer_engine_torch as binary

from megatron_ext import Edit
from megatron_ext.geometry import dispatch
from megatron_ext.mcore import selfcheck

dispatch._on_recent_gpu = lambda x: True
dist.init_process_group("gloo")
ALONE = selfcheck.Problem(selfcheck.TRANSFORMER_ENGINE, torch.device("cpu"), torch.float16, head_dim=16)
SHARED = [
    replace(ALONE, context=selfcheck.ContextParallel(dist.group.WORLD, comm_type))
    for comm_type in ("p2p", "a2a", "all_gather")
]


def error(problem, site, **settings):
    return selfcheck.worst_error(problem, Edit(site, **settings), site) / selfcheck.tolerance(problem)


for problem in (ALONE, replace(ALONE, packed=True), *SHARED):
    for site in ("value-full", "value-exclude-self"):
        assert error(problem, site) < 0.5, (problem, site)
assert error(ALONE, "residual-attn") < 0.5

# A backward that also reads O in some other way, which gives nothing for the O that its forward returned.
forward, backward, returned = binary.fused_attn_fwd, binary.fused_attn_bwd, []


def remembering_forward(*arguments):
    results = forward(*arguments)
    returned[:] = [results[0].clone()]
    return results


def prying_backward(*arguments):
    output = [x for x in arguments if getattr(x, "ndim", 0) >= 3][3]
    d_query, *others = backward(*arguments)
    return [d_query + (output - returned[0]), *others]


binary.fused_attn_fwd, binary.fused_attn_bwd = remembering_forward, prying_backward
assert error(ALONE, "none") < 0.5 and error(ALONE, "value-full", scope="joint") < 0.5
assert error(ALONE, "value-full") > 10 and error(ALONE, "value-exclude-self") > 10
dispatch._on_recent_gpu = lambda x: False
assert error(ALONE, "value-full") < 0.5, "DIRGEO_KERNELS=torch is the remedy that the check names"
