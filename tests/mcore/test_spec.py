import pytest

from tests.support.checks import check_names, run_check
from tests.support.ranks import on_ranks

CHECKS = "tests.mcore.checks_spec"


@pytest.mark.parametrize("name", check_names(CHECKS))
def test_spec(name):
    on_ranks(lambda: run_check(CHECKS, name))
