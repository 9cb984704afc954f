"""One launch at a time holds a --save folder, and no save puts the last whole checkpoint at risk."""

import os
import signal
import time
from functools import partial
from itertools import count

import pytest

from megatron_ext.checkpoints.locate import STATE_TRACKER, TEXT_TRACKER, tracked_folder
from megatron_ext.training.resume import lock
from megatron_ext.training.resume.save_folder import latest_checkpoint
from tests.support.launchers import wait_for
from tests.support.layouts import stored_tensors
from tests.support.patches import leave_out
from tests.support.ranks import Job, on_ranks
from tests.training.resume.corpus import files_in, killed_at

RUN = "--dirgeo-site value-full --num-layers 1 --save-interval 2 --save"


def impatient():
    lock.SECONDS_TO_EXIT = 0.2


def pausing(gate, before_step):
    """For `before`: wait before that step until the file `gate` is deleted."""

    def install():
        from megatron.training import training
        from megatron.training.global_vars import get_train_state

        step = training.train_step

        def paused(*arguments, **options):
            if get_train_state().iteration + 1 == before_step:
                gate.touch()
                wait_for(lambda: not gate.exists())
            return step(*arguments, **options)

        training.train_step = paused

    return install


def test_a_second_launch_is_refused_and_a_killed_one_blocks_nothing(train, tmp_path):
    run, gate = tmp_path / "run", tmp_path / "gate"
    first, _ = train.start(RUN, run, "--num-workers 1", before=pausing(gate, 3))
    wait_for(gate.exists)
    message = train.refusal(RUN, run, "--rotary-base 50", before=impatient)
    assert "Another launch is running" in message and "--rotary-base 50" in message
    first.kill()  # its data loader's worker lives on for some seconds
    first.wait()
    assert list(train(RUN, run, before=impatient).curves["lm loss"]) == [3, 4, 5, 6]
    before = files_in(run)
    assert "lm loss" not in train(RUN, run).curves and files_in(run) == before


def test_a_restart_waits_for_a_launch_that_was_told_to_stop(train, tmp_path):
    run, gate = tmp_path / "run", tmp_path / "gate"
    first, _ = train.start(RUN, run, "--exit-signal-handler", before=pausing(gate, 3))
    wait_for(gate.exists)
    os.kill(first.processes[0].pid, signal.SIGTERM)
    time.sleep(0.5)
    second, _ = train.start(RUN, run)
    wait_for(lambda: "waiting for another launch to finish saving" in second.log)
    gate.unlink()
    first.wait().checked()
    assert "iter_0000003, saved at step 3" in second.wait().checked().log


def test_a_restart_waits_for_a_rank_that_has_outlived_its_first_rank(tmp_path):
    def still_saving():
        lock.FolderLock(tmp_path, rank=5).mark_saving(True)
        (tmp_path / "began").touch()
        time.sleep(1)
        (tmp_path / "saved").touch()

    rank = Job(still_saving)
    wait_for((tmp_path / "began").exists, interval=0.01)
    lock.wait_for_folder(tmp_path, 60)
    assert (tmp_path / "saved").exists()
    rank.wait().checked()


def test_without_file_locks_the_first_launch_to_save_keeps_the_folder(train, tmp_path):
    run, gate = tmp_path / "run", tmp_path / "gate"

    def without_locks():
        def unsupported(*arguments):
            raise OSError(38, "Function not implemented")

        os.lockf = unsupported
        pausing(gate, 1)()

    slow, _ = train.start(RUN, run, "--dirgeo-site none", before=without_locks)
    wait_for(gate.exists)
    train(RUN, run, "--train-iters 2")
    before = files_in(run / "iter_0000002")
    gate.unlink()
    assert "Another launch has saved" in slow.wait().log and files_in(run / "iter_0000002") == before


def test_a_checkpoint_that_the_user_has_gone_back_on_is_kept(train, tmp_path):
    train(RUN, run := tmp_path / "run")
    last = stored_tensors(run / "iter_0000006")
    (run / STATE_TRACKER).unlink()
    (run / TEXT_TRACKER).write_text("2")
    train(RUN, run, "--lr 1e-4 --dirgeo-change lr --exit-interval 4")
    assert [path.name for path in sorted(run.glob("iter_*"))] == ["iter_0000002", "iter_0000004"]
    [kept] = run.glob("superseded/*/iter_0000006")
    assert all(tensor.equal(last[key]) for key, tensor in stored_tensors(kept).items())


DIVERGING = "--lr 1e30 --save-interval 1"  # the second step gives a NaN


@pytest.mark.parametrize("stride", [12, pytest.param(1, marks=pytest.mark.slow)])
def test_a_kill_while_a_nan_saves_the_same_step_again_leaves_that_step(train, tmp_path, stride):
    kills_in_the_second_save = 0
    for operation in count(20, stride):
        run = tmp_path / str(operation)
        outcome = train.start(RUN, run, DIVERGING, before=killed_at(operation, run))[0].wait()
        if outcome.log.count("] saving checkpoint at iteration       1") == 2:
            assert all(tensor.isfinite().all() for tensor in stored_tensors(latest_checkpoint(run)).values())
            if outcome.codes == [16]:
                break
            kills_in_the_second_save += 1
            if latest_checkpoint(run).parent != run:
                assert train.start(RUN, run, DIVERGING)[0].wait().codes == [16]
        assert outcome.codes == [-signal.SIGKILL]
    assert kills_in_the_second_save


def test_a_nan_in_the_first_step_of_a_launch_is_not_saved(train, tmp_path):
    train(RUN, run := tmp_path / "run", DIVERGING, "--exit-interval 1")
    assert "The first step of this launch has found NaN" in train.refusal(RUN, run, DIVERGING)
    assert tracked_folder(run).name == "iter_0000001"
    train.start(RUN, run, DIVERGING, before=partial(leave_out, "check_the_first_step"))[0].wait()
    assert not all(tensor.isfinite().all() for tensor in stored_tensors(tracked_folder(run)).values())


@pytest.mark.parametrize("is_patched", [True, False])
def test_megatron_deletes_the_only_whole_non_persistent_checkpoint(tmp_path, is_patched):
    def clean_up():
        from megatron.training import checkpointing

        from megatron_ext.compat import prepare_megatron

        if not is_patched:
            leave_out("keep_the_tracked_checkpoint")
        prepare_megatron()
        checkpointing.cleanup_old_non_persistent_checkpoint(str(tmp_path))
        checkpointing._async_delete_checkpoint_impl(str(tmp_path), 2)

    for step in (1, 2, 3):
        (tmp_path / f"iter_000000{step}").mkdir()
    (tmp_path / TEXT_TRACKER).write_text("2")  # the save of step 3 is still under way
    on_ranks(clean_up)
    assert [int(path.name[-1]) for path in sorted(tmp_path.glob("iter_*"))] == ([2, 3] if is_patched else [3])


def test_a_requeued_launch_does_not_drop_the_optimizer_again(train, tmp_path):
    train(RUN, tmp_path / "trunk", "--exit-interval 2")
    branch = partial(train, "--no-load-optim --load", tmp_path / "trunk", RUN)
    whole = branch(tmp_path / "whole").losses
    assert [
        loss for _ in range(2) for loss in branch(tmp_path / "stopped", "--exit-interval 2").losses
    ] == whole
