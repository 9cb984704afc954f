"""Every optimizer resumes, and a resume follows or names each of the optimizer's flags."""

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
    assert train(flags, "--ckpt-step 3 --load", tmp_path / "run").losses == whole.losses[3:]
    assert "and this run uses adam" in train.refusal("--load", tmp_path / "run")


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
def test_a_new_rate_holds_only_with_the_override(train, tmp_path, engine):
    run = engine, "--decoupled-lr 5e-3 --decoupled-min-lr 0"
    whole = train(EDIT, *run, "--save-interval 3 --save", tmp_path / "run")
    resume = *run, "--ckpt-step 3 --lr 7e-3 --load", tmp_path / "run"
    assert "--override-opt-param-scheduler to follow the flags" in train.refusal(*resume)
    kept = train(*resume, "--use-checkpoint-opt-param-scheduler --adam-beta2 0.5", inspect=rates)
    assert (kept.losses, kept.values) == (whole.losses[3:], [[3e-3, 5e-3]])
    assert "ignored: --adam-beta1 --adam-beta2" in kept.log
    changed = train(*resume, "--override-opt-param-scheduler", inspect=rates)
    assert changed.values == [[5e-3, 7e-3]] and "ignored: --adam" not in changed.log
    assert changed.losses[0] == whole.losses[3] and changed.losses[1] != whole.losses[4]


def test_a_resume_without_its_optimizer_keeps_its_place_in_the_schedule_or_says_so(train, tmp_path):
    run = EDIT, "--lr-warmup-iters 5 --exit-interval 3"
    train(*run, "--exit-interval 2 --save-interval 2 --save", tmp_path / "run")
    resume = *run, "--no-load-optim --load", tmp_path / "run"
    assert "starts its schedule again" in train(*resume).log
    kept = train(*resume, "--override-opt-param-scheduler")
    assert kept.curves["learning-rate"] == {3: pytest.approx(3e-3 * 3 / 5)}
