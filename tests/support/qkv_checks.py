"""The fused QKV path against the dense fp64 reference: on torch, in Triton's interpreter and on a GPU."""

import itertools
from dataclasses import dataclass

import pytest
import torch

from megatron_ext.geometry import reference
from megatron_ext.geometry.opaque_attention import SelfWeights, edit_around
from megatron_ext.geometry.projection import Projection
from megatron_ext.geometry.qkv.fused import split_qkv
from megatron_ext.geometry.qkv.passes import Norm, Rotary
from tests.support.kernel_checks import EXCLUDE_SELF, FULL, flash_attention, randn
from tests.support.numerics import SCALE, assert_matches, with_grads

EPSILON = 1e-3  # large enough to show


@dataclass(frozen=True)
class Layer:
    per_group: int = 1
    groups: int = 2
    dim: int = 16
    rotated: int = 16
    gain_offset: float | None = None
    """None for no norm."""
    site: str | None = None
    scales: tuple = (0, 1)
    scope: str = "head"

    def inputs(self, tokens=(7, 2)):
        """`mixed`, and the gains if there is a norm. Some values are zero, or short enough to be clamped."""
        mixed = randn(*tokens, self.groups, self.per_group + 2, self.dim)
        values = mixed[..., -1, :]
        values[2] = 0
        values[4] *= 1e-8
        values[5] *= 7e-7 / values[5].norm(dim=-1, keepdim=True)
        gains = [] if self.gain_offset is None else 1 - self.gain_offset + randn(2, self.dim, seed=1) / 3
        return [mixed.flatten(-3, -2), *gains]

    def angles(self, positions=7):
        return 40 * randn(positions, self.rotated // 2, seed=2).float().repeat(1, 2)

    def split(self, mixed, *gains, rotary=None):
        norm = Norm(*gains, EPSILON, self.gain_offset) if gains else None
        rotary = rotary or Rotary(self.angles().to(mixed.device))
        return split_qkv(mixed, self.groups, rotary, norm, self.site == EXCLUDE_SELF)

    def attend(self, q, k, v, link):
        if self.site is None:
            return flash_attention(q, k, v)
        weights = SelfWeights(lambda saved: saved[4][..., : len(saved[0])].permute(2, 0, 1), SCALE)
        projection = Projection(*self.scales, joint=self.scope == "joint")
        weights = weights if self.site == EXCLUDE_SELF else None
        return edit_around(flash_attention, q, k, v, projection, weights, passes=link.passes_for(q, k, v))

    def fused(self, *inputs):
        return self.attend(*self.split(*inputs))

    def plain_split(self, mixed, *gains, angles=None):
        """Each pair of channels is one complex number."""
        q, k, v = (
            x.flatten(-3, -2) for x in mixed.unflatten(-2, (self.groups, -1)).tensor_split([-2, -1], -2)
        )
        half = self.rotated // 2
        angles = (self.angles() if angles is None else angles)[:, :half].double()
        turn = torch.exp(1j * angles).view(len(mixed), *[1] * (mixed.dim() - 2), half)

        def prepared(x, gain):
            if gain is not None:
                x = torch.nn.functional.rms_norm(x, [self.dim], gain + self.gain_offset, EPSILON)
            turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * turn
            return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], -1)

        return *map(prepared, (q, k), gains or (None, None)), v

    def plain(self, *inputs):
        qkv = self.plain_split(*inputs)
        return reference.attention(*qkv, SCALE, self.site, *self.scales, self.scope).flatten(-2)


LAYERS = {
    "no edit": Layer(),
    "full": Layer(site=FULL),
    "full, groups of 3, partial rotary": Layer(3, dim=12, rotated=4, site=FULL),
    "full, norm, three groups": Layer(groups=3, gain_offset=0.0, site=FULL),
    "full, other scales": Layer(site=FULL, scales=(0.5, 1.5)),
    "full, joint, not invertible": Layer(2, site=FULL, scales=(1, 0), scope="joint"),
    "exclude-self": Layer(site=EXCLUDE_SELF),
    "exclude-self, everything": Layer(3, 3, 24, 10, 1.0, EXCLUDE_SELF, (-1, 2), "joint"),
}


class QKVChecks:
    device: str
    exact = torch.float32

    @pytest.mark.parametrize("name", LAYERS)
    def test_matches_the_reference(self, name):
        layer = LAYERS[name]
        assert_matches(layer.fused, layer.plain, layer.inputs(), self.exact, self.device)

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    @pytest.mark.parametrize("site", [FULL, EXCLUDE_SELF])
    def test_sixteen_bits_over_several_tiles(self, site, dtype):
        layer = Layer(dim=128, rotated=128, gain_offset=0.0, site=site)
        inputs = [randn(7, 2, 6, 128), *(1 + randn(2, 128) / 3) / 2]
        assert_matches(layer.fused, layer.plain, inputs, dtype, self.device)

    @pytest.mark.parametrize(("ranks", "rank"), [(1, 0), (2, 1), (3, 0), (3, 2)])
    @pytest.mark.parametrize("chunks", [[4], [1, 0, 3, 2, 0, 0, 1]])
    def test_packed_positions_restart_and_follow_the_ranks_chunks(self, chunks, ranks, rank):
        layer, lengths = Layer(2, rotated=8), [2 * ranks * chunk for chunk in chunks]
        dealt = [torch.arange(n).view(2 * ranks, n // (2 * ranks))[[rank, -1 - rank]] for n in lengths]
        positions, angles = torch.cat([x.flatten() for x in dealt]), layer.angles(max(lengths))
        starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=self.device)
        rotary = Rotary(angles.to(self.device), starts, ranks, rank)

        def fused(mixed):
            padded = torch.cat([mixed, mixed])  # padding after the last sequence must not read past the table
            return torch.cat(layer.split(padded, rotary=rotary)[:3], -2)[: len(mixed)]

        def plain(mixed):
            return torch.cat(layer.plain_split(mixed, angles=angles[positions]), -2)

        assert_matches(fused, plain, layer.inputs([len(positions)]), self.exact, self.device)

    def test_the_angles_of_a_long_context_are_turned_accurately(self):
        angles = torch.cat([torch.linspace(-7, 7, 512), torch.linspace(0, 2e5, 1536)]).view(-1, 32)
        mixed = torch.zeros(len(angles), 1, 3, 64, device=self.device)
        mixed[..., :32] = 1
        query = split_qkv(mixed, 1, Rotary(angles.repeat(1, 2).to(self.device)))[0]
        expected = torch.cat([angles.double().cos(), angles.double().sin()], 1)
        assert (query[:, 0, 0].cpu() - expected).abs().max() < 3e-6

    @pytest.mark.parametrize("per_group", [1, 2])
    def test_a_lent_output_comes_back_and_a_second_backward_agrees(self, per_group):
        layer = Layer(per_group, site=FULL)
        mixed = layer.inputs()[0].to(self.device, self.exact).requires_grad_()
        output = layer.fused(mixed)
        before, incoming = output.detach().clone(), randn(*output.shape).to(output)
        first, second = (torch.autograd.grad(output, mixed, incoming, retain_graph=True)[0] for _ in range(2))
        torch.testing.assert_close(output.detach(), before, rtol=1e-5, atol=1e-6)
        torch.testing.assert_close(second, first, rtol=1e-4, atol=1e-5)

    @pytest.mark.parametrize("site", [FULL, EXCLUDE_SELF])
    def test_tensors_that_are_changed_on_the_way_get_the_edits_gradients_first(self, site):
        layer = Layer(site=site)

        def fused(mixed):
            q, k, v, link = layer.split(mixed)
            return layer.attend(2 * q, k, 3 * v, link)

        def plain(mixed):
            q, k, v = layer.plain_split(mixed)
            return reference.attention(2 * q, k, 3 * v, SCALE, site).flatten(-2)

        assert_matches(fused, plain, [randn(7, 2, 6, 16) / 2], self.exact, self.device)

    @pytest.mark.parametrize("site", [FULL, EXCLUDE_SELF])
    def test_recomputed_attention_gives_the_same_bits(self, site):
        layer = Layer(site=site)

        def recomputing(mixed):
            *qkv, link = layer.split(mixed)
            return torch.utils.checkpoint.checkpoint(layer.attend, *qkv, link, use_reentrant=True)

        mixed = layer.inputs()[0].to(self.device, self.exact).requires_grad_()
        expected = with_grads(layer.fused, [mixed])[1]
        output = recomputing(mixed)
        output.backward(
            torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(output)
        )
        assert torch.equal(mixed.grad, expected)
