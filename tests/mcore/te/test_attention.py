"""The value edits on Transformer Engine's own attention module, over the stand-in for its binary."""

import pytest

from tests.support.checks import check_names, run_check
from tests.support.on_te.releases import CI_RELEASE, NEWEST, OLDEST
from tests.support.ranks import on_ranks

SHARED, GUARDS, CONTEXT = (
    "tests.support.te_checks",
    "tests.mcore.te.checks_guards",
    "tests.mcore.te.checks_context",
)
HYBRID, QKV = "tests.mcore.te.checks_hybrid", "tests.mcore.te.checks_qkv"

pytestmark = pytest.mark.parametrize(
    "te", [CI_RELEASE, *(pytest.param(release, marks=pytest.mark.slow) for release in (OLDEST, NEWEST))]
)


@pytest.mark.parametrize("name", check_names(SHARED))
def test_one_rank(name, te):
    on_ranks(lambda: run_check(SHARED, name, "cpu"), te=te)


def test_a_hybrid(te):
    on_ranks(lambda: run_check(HYBRID, *check_names(HYBRID)), te=te)


@pytest.mark.parametrize("name", check_names(QKV))
def test_the_fused_qkv_path(name, te):
    on_ranks(lambda: run_check(QKV, name), te=te)


def test_packed_statistics_in_the_dense_layout(te):
    def check():
        from tests.support.on_te import gpu

        gpu.set_capability(gpu.RTX_BLACKWELL)
        run_check(SHARED, "check_packed_with_padding", "cpu")

    on_ranks(check, te=te)


@pytest.mark.parametrize("name", check_names(GUARDS))
def test_guards(name, te):
    on_ranks(lambda: run_check(GUARDS, name), te=te)


@pytest.mark.parametrize("name", check_names(CONTEXT))
def test_context_parallelism(name, te):
    on_ranks(lambda: run_check(CONTEXT, name), 2, te=te)


def test_context_parallelism_in_two_levels_and_with_tensor_parallelism(te):
    on_ranks(lambda: run_check(CONTEXT, "on_four_ranks"), 4, te=te)
