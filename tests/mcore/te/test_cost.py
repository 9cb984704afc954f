"""What an edit costs a layer on Transformer Engine, in memory and in bytes moved. The docs must agree."""

import pytest

from tests.support.on_te.releases import CI_RELEASE, NEWEST, OLDEST
from tests.support.ranks import ROOT, on_ranks

RELEASES = [CI_RELEASE, *(pytest.param(release, marks=pytest.mark.slow) for release in (OLDEST, NEWEST))]


def saved(ranks=1, backend="fused"):
    from benchmarks import activations

    found = activations.ratios(activations.models_for(ranks, backend))
    return found, activations.table(found)


def moved():
    from benchmarks import traffic

    found = traffic.added()
    return {edit: [x.rows for x in row.values()] for edit, row in found.items()}, traffic.table(found)


def assert_documented(table, page):
    assert table in (ROOT / "docs" / page).read_text(), f"docs/{page} should have:\n{table}"


@pytest.mark.parametrize("te", RELEASES)
def test_an_edited_layer_saves_no_more_than_an_unedited_one(te):
    ((found, table),) = on_ranks(saved, te=te)
    assert len(found) == 4 and all(1 <= ratio <= 1.01 for row in found.values() for ratio in row.values()), (
        table
    )
    if te == CI_RELEASE:
        assert_documented(table, "reference/performance.md")


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "backend"), [(1, "flash"), (2, "fused")], ids=["flash-attn", "CP"])
def test_the_documented_memory_under_flash_attn_and_context_parallelism(ranks, backend):
    for row in on_ranks(lambda: saved(ranks, backend), ranks, te=CI_RELEASE)[0][1].splitlines():
        assert_documented(row, "reference/performance.md")


@pytest.mark.parametrize("te", RELEASES)
def test_no_copy_hides_in_the_bytes_moved(te):
    ((found, table),) = on_ranks(moved, te=te)
    assert max(found["`value-full`"]) == 11 and max(found["`value-exclude-self`"]) == 20, table
    if te == CI_RELEASE:
        assert_documented(table, "explanation/kernels.md")


def test_the_counts_see_a_copy_and_a_second_output():
    def with_a_copy_of_the_output():
        import torch

        from benchmarks import activations, te_layer, traffic
        from megatron_ext import Edit

        te_layer.start()
        from megatron_ext.mcore.te import value_edit

        def count():
            settings = te_layer.Model(), Edit("value-full")
            return activations.saved_bytes(*settings), traffic.moved(*settings).rows

        before, real = count(), value_edit.edit_around
        value_edit.edit_around = lambda *args, **kwargs: torch.clone(real(*args, **kwargs))
        return before, count(), te_layer.build(te_layer.Model(), Edit("none")).unit

    ((before, after, unit),) = on_ranks(with_a_copy_of_the_output, te=CI_RELEASE)
    assert (after[0] - before[0], after[1] - before[1]) == (unit, 2)
