"""What an edit costs a layer on Transformer Engine, in memory and in bytes moved. The docs must agree."""

import itertools

import pytest

from tests.support.on_te.releases import CI_RELEASE, NEWEST, OLDEST
from tests.support.ranks import ROOT, on_ranks

RELEASES = [CI_RELEASE, *(pytest.param(release, marks=pytest.mark.slow) for release in (OLDEST, NEWEST))]


def saved(ranks=1, backend="fused"):
    from benchmarks import activations

    found = activations.ratios(activations.models_for(ranks, backend))
    return found, activations.table(found)


def assert_documented(table, page):
    assert table in (ROOT / "docs" / page).read_text(), f"docs/{page} should have:\n{table}"


@pytest.mark.parametrize("te", RELEASES)
def test_an_edited_layer_saves_no_more_than_stock_megatrons(te):
    ((found, table),) = on_ranks(saved, te=te)
    assert len(found) == 4 and all(
        0.99 <= ratio <= 1.01 for row in found.values() for ratio in row.values()
    ), table
    if te == CI_RELEASE:
        assert_documented(table, "reference/performance.md")


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "backend"), [(1, "flash"), (2, "fused")], ids=["flash-attn", "CP"])
def test_the_documented_memory_under_flash_attn_and_context_parallelism(ranks, backend):
    for row in on_ranks(lambda: saved(ranks, backend), ranks, te=CI_RELEASE)[0][1].splitlines():
        assert_documented(row, "reference/performance.md")


@pytest.mark.parametrize("te", RELEASES)
def test_no_copy_hides_in_the_bytes_moved(te):
    def count():
        from benchmarks import te_layer, traffic
        from megatron_ext import Edit

        return {
            path: [
                traffic.added(te_layer.Model(groups=groups, path=path), Edit(site))
                for groups in ((8, 2) if path == "fused" else (8,))
                for site in ("value-full", "value-exclude-self")
            ]
            for path in ("fused", "plain")
        }

    (found,) = on_ranks(count, te=te)
    assert [x.rows for x in found["plain"]] == [11, 20]
    assert [x.rows for x in found["fused"]] == [4, 8, 1.5, 3.75]
    assert all(sum(x) <= limit for x, limit in zip(found["fused"], [4.2, 8.3, 1.7, 4], strict=True)), found


@pytest.mark.slow
def test_the_documented_bytes_moved():
    def table():
        from benchmarks import traffic

        return traffic.table()

    assert_documented(*on_ranks(table, te=CI_RELEASE), "explanation/kernels.md")


@pytest.mark.slow
def test_the_count_of_each_launch_is_what_its_kernel_loads_and_stores():
    def both_counts():
        from triton.runtime.interpreter import InterpreterBuilder

        from benchmarks import te_layer, traffic
        from megatron_ext import Edit
        from tests.support.triton_interpreter import interpret_kernels

        interpret_kernels()
        lanes, declared = [], []

        def watch(name, mask_at):
            original = getattr(InterpreterBuilder, name)

            def access(builder, pointers, *arguments, **options):
                if pointers.get_element_ty().primitive_bitwidth == 16:
                    lanes[-1] += 2 * int(arguments[mask_at].data.sum())
                return original(builder, pointers, *arguments, **options)

            setattr(InterpreterBuilder, name, access)

        def launch(*arguments, real=traffic.operators.launch):
            counter = traffic.Counter(layer)
            counter.launch(*arguments)
            declared.append(counter.rows)
            lanes.append(0)
            real(*arguments)

        watch("create_masked_load", 0), watch("create_masked_store", 1)
        traffic.operators.launch = traffic.qkv_passes.launch = launch
        te_layer.LENGTH = 4
        for groups, path, site in itertools.product(
            (8, 2), ("fused", "plain"), ("value-full", "value-exclude-self")
        ):
            layer = te_layer.build(te_layer.Model(groups=groups, path=path), Edit(site))
            layer.forward().sum().backward()
        return lanes, declared

    ((lanes, declared),) = on_ranks(both_counts, te=CI_RELEASE)
    assert len(lanes) == 28 and lanes == declared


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
