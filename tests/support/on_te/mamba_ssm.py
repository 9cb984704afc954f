"""Stand in for the parts of mamba-ssm that Megatron's mixer uses with --disable-mamba-mem-eff-path."""

import torch
from torch.nn.functional import rms_norm, silu, softplus


class GatedNorm(torch.nn.Module):
    def __init__(self, size, eps, group_size, norm_before_gate, device, dtype):
        super().__init__()
        assert not norm_before_gate
        self.weight = torch.nn.Parameter(torch.ones(size, dtype=dtype))
        self.eps, self.group_size = eps, group_size

    def forward(self, x, gate):
        groups = (x.float() * silu(gate.float())).unflatten(-1, (-1, self.group_size))
        return (rms_norm(groups, [self.group_size], eps=self.eps).flatten(-2) * self.weight).to(x.dtype)

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        weights = {"weight": self.weight}
        return make_sharded_tensors_for_checkpoint(weights, prefix, {"weight": 0}, sharded_offsets, **groups)


def scan(x, dt, a, b, c, chunk_size, **options):
    """`x` is `[batch, tokens, heads, dim]`, and `b` and `c` are `[batch, tokens, groups, state]`."""
    assert options["z"] is None and options["initial_states"] is None and options["dt_softplus"]
    steps = softplus(dt.float() + options["dt_bias"])
    b, c = (y.float().repeat_interleave(x.size(2) // y.size(2), 2) for y in (b, c))
    state, outputs = 0, []
    for t in range(x.size(1)):
        written = (steps[:, t, :, None] * x[:, t])[..., None] * b[:, t, :, None]
        state = state * (steps[:, t] * a).exp()[..., None, None] + written
        outputs.append((state * c[:, t, :, None]).sum(-1))
    return (torch.stack(outputs, 1) + x * options["D"][:, None]).to(x.dtype)


def install():
    from megatron.core.ssm import mamba_mixer

    vars(mamba_mixer).update(HAVE_MAMBA_SSM=True, ExtendedRMSNorm=GatedNorm, mamba_chunk_scan_combined=scan)
