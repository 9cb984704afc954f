"""Every optimizer resumes, and a new learning rate holds once it is asked for."""

import pytest

from tests.support.layouts import DISTRIBUTED, TP, EngineTrainer, zero

slow = pytest.mark.slow
EDIT = "--dirgeo-site value-full"


@pytest.fixture
def train(tokens, tmp_path):
    return EngineTrainer(tokens, tmp_path)


def rates(context):
    return sorted({group["lr"] for group in context.optimizer.param_groups})


@pytest.mark.parametrize(
    "flags",
    [
        "--optimizer sgd",
        "--optimizer muon",
        *(pytest.param(f"--optimizer {name}", marks=slow) for name in ("lion", "sgd --bf16", "muon --bf16")),
    ],
)
def test_another_optimizer_resumes_exactly(train, tmp_path, flags):
    whole = train(EDIT, flags, "--save-interval 3 --save", tmp_path / "run")
    assert train("--ckpt-step 3 --load", tmp_path / "run").losses == whole.losses[3:]
    assert "has --optimizer adam" in train.refusal("--optimizer adam --load", tmp_path / "run")


@slow
def test_muon_gives_the_same_steps_under_tensor_parallelism(train, tmp_path):
    train(EDIT, "--train-iters 1 --save-interval 1 --save", tmp_path / "start")
    flags = "--optimizer muon --muon-tp-mode duplicated --muon-fp32-matmul-prec high --finetune --load"
    alone = train(flags, tmp_path / "start")
    assert train(TP, flags, tmp_path / "start", ranks=2).losses == pytest.approx(alone.losses, abs=1e-4)
    assert alone.losses != pytest.approx(train("--finetune --load", tmp_path / "start").losses, abs=1e-3)


@pytest.mark.parametrize(
    "engine",
    ["", pytest.param(DISTRIBUTED, marks=slow), zero(1)],
    ids=["plain", "distributed", "ZeRO"],
)
def test_a_new_rate_holds_once_it_is_asked_for(train, tmp_path, engine):
    run = engine, "--decoupled-lr 5e-3 --decoupled-min-lr 0"
    whole = train(EDIT, *run, "--save-interval 3 --save", tmp_path / "run")
    resume = *run, "--ckpt-step 3 --lr 7e-3 --load", tmp_path / "run"
    assert "add: --dirgeo-change lr" in train.refusal(*resume)
    kept = train(*resume, "--use-checkpoint-opt-param-scheduler", inspect=rates)
    assert (kept.losses, kept.values) == (whole.losses[3:], [[3e-3, 5e-3]])
    changed = train(
        *resume, "--dirgeo-change lr" if engine else "--override-opt-param-scheduler", inspect=rates
    )
    assert changed.values == [[5e-3, 7e-3]]
    assert changed.losses[0] == whole.losses[3] and changed.losses[1] != whole.losses[4]


def test_betas_that_an_earlier_release_saved_and_never_used_must_be_declared(train, tmp_path):
    def ignored_as_in_megatron():
        from megatron_ext.training.resume.optimizer_settings import OptimizerSettings

        OptimizerSettings.settle = lambda self: None

    run = EDIT, "--num-layers 1 --exit-interval 1 --save", tmp_path
    train(*run)
    train(*run, "--adam-beta2 0.5 --dirgeo-change adam-beta2", before=ignored_as_in_megatron)
    assert "betas = 0.9, 0.999, but the flags ask for 0.9, 0.5" in train.refusal(*run, "--adam-beta2 0.5")
