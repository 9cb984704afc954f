import pytest
import torch

from megatron_ext.geometry import reference
from megatron_ext.geometry.diagnostics import split
from megatron_ext.geometry.functional import edit_residual
from megatron_ext.geometry.projection import Projection
from tests.support.numerics import assert_matches, worst_relative_error


def random_inputs():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, generator=generator) for shape in [(7, 2, 24)] * 2 + [24]]


def test_a_worked_example():
    update, stream = torch.tensor([[3.0, 4.0]]), torch.tensor([[2.0, 0.0]])
    assert reference.edit(update, stream, 0.5, 2).tolist() == [[1.5, 8.0]]
    assert edit_residual(update, stream, Projection(0.5, 2)).tolist() == [[3.5, 8.0]]
    assert split(update, stream).ratio()[0].tolist() == [0.75]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("add", "kept"), [(True, False), (True, True), (False, False)])
@pytest.mark.parametrize("scales", [(0, 1), (1, 1), (0, 0), (-1, 2)])
def test_matches_the_reference(scales, add, kept, dtype):
    update, stream, bias = random_inputs()
    stream[2] = 0

    def fast(y, z, b=None):
        return edit_residual(y, z, Projection(*scales), b, add, result_is_kept=kept)

    def plain(y, z, b=0):
        return add * z + reference.edit(y + b, z, *scales)

    assert_matches(fast, plain, (update, stream, bias), dtype)
    stream[3] *= 1e-8  # below the clamp on z·z
    assert_matches(fast, plain, (update, stream), dtype)


def test_only_the_direction_of_the_reference_matters():
    update, stream, bias = random_inputs()
    short, long = (edit_residual(update, k * stream, Projection(0.3, 2), bias, add=False) for k in (1, 10))
    torch.testing.assert_close(short, long, rtol=0, atol=1e-12)


def test_an_fp32_stream_stays_fp32():
    update, stream, bias = random_inputs()
    update, bias = update.bfloat16(), bias.bfloat16()
    result = edit_residual(update, stream.float(), Projection(), bias)
    expected = stream + reference.edit(update.double() + bias.double(), stream, 0, 1)
    torch.testing.assert_close(result, expected.float())


def test_sums_are_taken_in_fp32_under_autocast():
    update, stream = torch.full((2, 1, 4096), 300.0, dtype=torch.float16)  # squares overflow fp16
    with torch.autocast("cpu", torch.float16):
        assert edit_residual(update, stream, Projection(), add=False).abs().max() < 1e-3


def test_an_update_with_no_perpendicular_part_has_no_ratio():
    _, stream, _ = random_inputs()
    for update in (0 * stream, 3 * stream):
        ratio, counted = split(update, stream).ratio()
        assert not counted.any()
        assert not ratio.any()


def test_an_update_rebuilt_from_a_far_larger_stream_costs_no_accuracy():
    """The rebuilt update is mostly rounding error, but it counts only in proportion to the stream."""
    update, stream, _ = random_inputs()

    def error(kept):
        return worst_relative_error(
            lambda y, z: edit_residual(y, z, Projection(), result_is_kept=kept),
            lambda y, z: z + reference.edit(y, z, 0, 1),
            (update, 1000 * stream),
            torch.bfloat16,
        )

    assert error(kept=True) < 1.1 * error(kept=False) < 4e-3
