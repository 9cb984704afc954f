import re
from pathlib import Path

import pytest

from tests.support.ranks import on_ranks

CHECKS = re.findall(r"^def (check_\w+)", Path(__file__).with_name("checks_spec.py").read_text(), re.MULTILINE)


def run_check(name):
    from tests.mcore import checks_spec

    getattr(checks_spec, name)()


@pytest.mark.parametrize("name", CHECKS)
def test_spec(name):
    on_ranks(lambda: run_check(name))
