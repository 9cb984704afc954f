"""The validation before a branch's first step leaves the branch as it would have been."""

import pytest

from tests.support.layouts import DISTRIBUTED, INTERLEAVED, MODELS, SP, EngineTrainer, zero
from tests.support.on_te.releases import CI_RELEASE

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        pytest.param((f"{MODELS['MoE']} --moe-aux-loss-coeff 0.01",), {}, id="experts"),
        pytest.param(("--num-layers 4", INTERLEAVED), {"ranks": 2}, id="interleaved", marks=slow),
        pytest.param((SP,), {"ranks": 2}, id="SP", marks=slow),
        pytest.param(
            (DISTRIBUTED, "--overlap-grad-reduce --overlap-param-gather"),
            {"ranks": 2},
            id="overlap",
            marks=slow,
        ),
        pytest.param((zero(3),), {"ranks": 2}, id="ZeRO-3", marks=slow),
        pytest.param(("--bf16",), {"te": CI_RELEASE}, id="TE", marks=slow),
    ],
)
def test_it_changes_no_later_loss(tokens, tmp_path, flags, options):
    def skip_it():
        from megatron_ext.training import launch

        launch.begins_from_other_weights = lambda run: False

    train = EngineTrainer(tokens, tmp_path)
    flags = *flags, "--train-iters 3 --hidden-dropout 0.1 --eval-iters 1 --eval-interval 1 --save-interval 9"
    train(*flags, "--dirgeo-site none --exit-interval 1 --save", tmp_path / "trunk", **options)
    branch = *flags, "--dirgeo-change-edit --dirgeo-site value-full --load", tmp_path / "trunk", "--save"
    validated, plain = (
        train(*branch, tmp_path / "a", **options),
        train(*branch, tmp_path / "b", before=skip_it, **options),
    )
    assert "takes the validation loss from" in validated.log and "before the first step" not in plain.log
    assert validated.curves == plain.curves and len(plain.losses) == 2
