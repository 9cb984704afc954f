"""A mean of parallel ratios measures the model, and not its rounding."""

import pytest
import torch

from megatron_ext.geometry.diagnostics import split


def mean_ratio(update, reference):
    ratio, weight = split(update, reference).ratio()
    return float((ratio * weight).sum() / weight.sum())


def values_and_noise(tokens):
    return torch.randn(2, tokens, 64, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def test_what_rounding_leaves_of_a_removed_update_has_no_weight():
    stream, update = values_and_noise(16)
    with_first_token = torch.cat([1e-6 * (stream[:1] + update[:1]), update[1:]])
    assert mean_ratio(with_first_token, stream) == pytest.approx(mean_ratio(update[1:], stream[1:]))


def test_bf16_agrees_with_fp64_where_tokens_attend_almost_only_to_themselves():
    value, rest = values_and_noise(4096)
    value = value.bfloat16().double()
    output = value + torch.logspace(-5, 0, len(value))[:, None] * rest
    assert mean_ratio(output.bfloat16(), value) == pytest.approx(mean_ratio(output, value), rel=5e-3)


@pytest.mark.parametrize("shrinking", ["perpendicular part", "update"])
def test_the_mean_does_not_jump_as_one_token_leaves_it(shrinking):
    sizes = torch.logspace(-6, 0, 20_000, dtype=torch.float64)
    update = torch.stack([sizes if shrinking == "update" else torch.ones_like(sizes), sizes], -1)
    ratio, weight = split(update, torch.tensor([1.0, 0.0]).double()).ratio()
    assert (weight[0], weight[-1]) == (0, 1)
    means = (ratio * weight + 15 * 0.3) / (weight + 15)
    assert (means.diff() / means[1:]).abs().max() < 0.04
