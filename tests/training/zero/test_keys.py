"""Each key that reaches DeepSpeed leaves the step and the saved state as they are on one plain rank."""

import json
from functools import partial

import pytest

from tests.support.draws import ZERO_KEYS, Case, Comparisons, assert_agrees, engine_with
from tests.support.layouts import EVERYTHING, EngineTrainer, zero
from tests.support.ranks import on_ranks

slow = pytest.mark.slow
OF_STAGE_3 = ("persistence", "prefetch", "max_", "fetch_params", "sequential", "sub_group", "offload_param")
HANDED_ON = [key for key in ZERO_KEYS if key != "module_granularity_threshold"]
REPORTS = {
    "steps_per_print": 1,
    "wall_clock_breakdown": True,
    "memory_breakdown": True,
    "dump_state": True,
    "timers": {"throughput": {"enabled": False}},
    "comms_logger": {"enabled": True},
    "tensorboard": {"enabled": True, "output_path": "FOLDER"},
    "csv_monitor": {"enabled": True, "output_path": "FOLDER"},
    "wandb": {"enabled": True, "project": "offline"},
    "zero_force_ds_cpu_optimizer": False,
}


@pytest.fixture(scope="module")
def compared(tokens, tmp_path_factory):
    comparisons = Comparisons(EngineTrainer(tokens, tmp_path_factory.mktemp("keys")))
    return lambda *layout, **options: comparisons.errors(Case("", EVERYTHING, list(layout)), **options)


def test_every_key_that_is_handed_on_is_tried_here():
    def handed_on():
        from megatron_ext.training.zero.config import PASSED, TUNING

        return {*PASSED, *TUNING}

    assert on_ranks(handed_on)[0] == {*REPORTS, *HANDED_ON}


@slow
@pytest.mark.parametrize(
    ("key", "stage"),
    [(key, n) for key in HANDED_ON for n in ([3] if any(x in key for x in OF_STAGE_3) else [1, 2, 3])],
)
def test_a_key_of_zero(compared, key, stage):
    keys = {key, key.replace("pin_memory", "device")}
    assert_agrees(compared(engine_with(stage, keys), resume=False))


@slow
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_reports(compared, tmp_path, stage):
    def keep_files_apart():
        import os

        os.environ["WANDB_DIR"] = str(tmp_path)

    reports = json.loads(json.dumps(REPORTS).replace("FOLDER", str(tmp_path)))
    assert_agrees(compared(zero(stage) | reports, before=keep_files_apart, resume=False))


def with_deepspeeds_own_map(as_released=False):
    """Release 0.2 cut the shares by it, and did not check them."""
    from megatron_ext.compat import prepare_megatron

    prepare_megatron()
    from megatron_ext.training.zero import config, optimizer, shares, state

    def by_the_map(zero, parameters, rank, ranks):
        for parameter in parameters:
            if (found := parameter._hp_mapping) is not None:
                own, master = found.lp_fragment_address, shares.masters(zero)[found.param_group_index]
                yield shares.Share(parameter, own.start, own.numel, master, found.hp_fragment_address.start)

    state.shares = by_the_map
    if as_released:
        optimizer.masters_match, config.CHECKED = lambda pairs: True, "unknown_to_that_release"


ROUND_ROBIN = zero(2, round_robin_gradients=True)
SHORT = "--dirgeo-site none --global-batch-size 4 --train-iters 3 --save-interval 1"


@pytest.fixture
def train(tokens, tmp_path):
    return EngineTrainer(tokens, tmp_path)


@pytest.mark.parametrize("stage", [pytest.param(1, marks=slow), 2])
def test_round_robin_resumes_on_one_plain_rank_in_bf16(train, tmp_path, stage):
    engine = zero(stage, round_robin_gradients=True)
    whole = train(SHORT, "--bf16", engine, "--save", tmp_path / "run", ranks=2)
    rest = train(SHORT, "--bf16 --ckpt-step 1 --load", tmp_path / "run")
    assert rest.losses == pytest.approx(whole.losses[1:], abs=3e-3)


@slow
def test_a_scrambled_state_is_never_saved(train, tmp_path):
    flags = SHORT, ROUND_ROBIN, "--save", tmp_path / "run"
    outcome = train.start(*flags, ranks=2, before=with_deepspeeds_own_map)[0].wait()
    assert outcome.failed and "master weights do not match" in outcome.log
    assert not list((tmp_path / "run").glob("latest*"))


@slow
@pytest.mark.parametrize("precision", ["--bf16", ""], ids=["bf16", "fp32"])
def test_a_checkpoint_that_was_scrambled_is_refused_and_its_weights_go_on(train, tmp_path, precision):
    released = partial(train, SHORT, precision, ranks=2, before=partial(with_deepspeeds_own_map, True))
    scrambled = released(ROUND_ROBIN, "--save", tmp_path / "scrambled")
    resume = SHORT, precision, "--ckpt-step 1 --load", tmp_path / "scrambled"
    assert "Add --no-load-optim" in train.refusal(*resume)
    assert "Add --no-load-optim" in train.refusal(*resume, zero(3), ranks=2)
    assert train(*resume, "--no-load-optim").losses[0] == pytest.approx(scrambled.losses[1], abs=3e-3)

    sound = released(zero(2), "--save", tmp_path / "sound")
    rest = train(SHORT, precision, "--ckpt-step 1 --load", tmp_path / "sound")
    assert rest.losses == pytest.approx(sound.losses[1:], abs=3e-3)
