"""Whatever is drawn, a run is refused by name, or has one rank's gradients and resumes on one rank."""

import re

import pytest

from tests.support.draws import Comparisons, assert_agrees, draw

QUICK = (7,)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=() if seed in QUICK else pytest.mark.slow) for seed in range(100)]
)
def test_a_draw_follows_one_rank(train, seed):
    case = draw(seed)
    print(f"\n{case}")
    errors = Comparisons(train).errors(case)
    print(f"RESULT {seed} {errors}")
    if isinstance(errors, str):
        assert any(name in f"--deepspeed {case}" for name in re.findall(r'--[\w-]+|\w+(?=" )', errors)), (
            errors
        )
    else:
        assert_agrees(errors, "--linear-key-head-dim" in case.model)
