"""The edits on the torch passes under `torch.compile(fullgraph=True)`."""

import pytest

from tests.support.kernel_checks import COMPILE_CASES, check_compiles_whole, lone_rank


@pytest.mark.parametrize("case", COMPILE_CASES)
def test_no_graph_break(case):
    with lone_rank("gloo") as group:
        check_compiles_whole(case, "cpu", group=group)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", COMPILE_CASES)
def test_inductor_gives_the_eager_results(case, dynamic):
    check_compiles_whole(case, "cpu", "inductor", dynamic)
