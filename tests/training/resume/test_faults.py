"""A killed job costs nothing but time."""

import os
import random
import resource
import shutil
import signal
import time

import pytest

from megatron_ext.checkpoints.locate import STATE_TRACKER, TEXT_TRACKER, tracked_folder
from megatron_ext.checkpoints.run_config import RUN_CONFIG
from tests.support.launchers import wait_for

EDIT = "--dirgeo-site value-exclude-self residual-mlp --hidden-dropout 0.1"


def self_resuming(folder, interval=2):
    return EDIT, f"--save-interval {interval} --load", folder, "--save", folder


def during_save(iteration, fault, late):
    """Call `fault` as that save starts on its shards or, if `late`, on its trackers."""

    def install():
        from megatron.training import checkpointing

        owner, name = (
            (checkpointing, "save_tokenizer_assets") if late else (checkpointing.dist_checkpointing, "save")
        )
        original = getattr(owner, name)

        def faulty(*args, **kwargs):
            if any(str(arg).endswith(f"iter_{iteration:07d}") for arg in args if isinstance(arg, str)):
                fault()
            return original(*args, **kwargs)

        setattr(owner, name, faulty)

    return install


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_the_disk(room):
    """Writes past `room` bytes into any file then fail, as they do on a full disk."""
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))


def fails(train, *flags, **options):
    return train.start(*flags, **options)[0].wait().failed


def test_kills_and_a_full_disk_during_saves_lose_no_checkpoint(train, tmp_path):
    saved = tmp_path / "saved"
    flags = self_resuming(saved)
    assert fails(train, *flags, before=during_save(2, kill, late=True))
    assert (saved / "iter_0000002").exists()
    assert tracked_folder(saved) is None
    for fault, late in [(kill, True), (fill_the_disk(200_000), False), (fill_the_disk(0), True)]:
        assert fails(train, *flags, before=during_save(4, fault, late))
        assert tracked_folder(saved).name == "iter_0000002"
    assert train(*flags).losses == train(EDIT).losses[2:]


def test_without_the_tracker_patch_a_full_disk_loses_the_checkpoint(train, tmp_path):
    def unpatched():
        from tests.support.patches import leave_out

        leave_out("replace_trackers_by_rename")
        during_save(4, fill_the_disk(0), late=True)()

    flags = self_resuming(tmp_path / "saved")
    assert fails(train, *flags, before=unpatched)
    assert f"{STATE_TRACKER} is damaged" in train.refusal(*flags)


def test_a_damaged_checkpoint_is_named_and_its_remedy_works(train, tmp_path):
    sound = tmp_path / "sound"
    whole = train(*self_resuming(sound, 3))

    def damaged(name, damage):
        shutil.copytree(sound, folder := tmp_path / name)
        damage(folder)
        return train.refusal(*self_resuming(folder, 3))

    def truncate(name):
        return lambda folder: os.truncate(folder / "iter_0000006" / name, 5000)

    def lose_trackers(folder):
        for name in (STATE_TRACKER, TEXT_TRACKER):
            (folder / name).unlink()

    assert "__0_0.distcp is truncated" in damaged("shard", truncate("__0_0.distcp"))
    assert f"{RUN_CONFIG} is damaged" in damaged("config", truncate(RUN_CONFIG))
    assert "which is missing" in damaged("folder", lambda folder: shutil.rmtree(folder / "iter_0000006"))
    assert "no tracker" in damaged("trackers", lose_trackers)
    assert "is a single checkpoint" in train.refusal(EDIT, "--load", sound / "iter_0000006")

    (tmp_path / "shard" / STATE_TRACKER).unlink()
    (tmp_path / "shard" / TEXT_TRACKER).write_text("3\n")
    assert train(*self_resuming(tmp_path / "shard", 3)).losses == whole.losses[3:]


def test_a_dead_rank_ends_the_job_by_itself(train):
    job, _ = train.start(EDIT, "--train-iters 3000 --tensor-model-parallel-size 2", ranks=2)
    wait_for(lambda: "lm loss" in job.log)
    job.processes[1].kill()
    assert job.wait(grace=60).codes == [1, -signal.SIGKILL]


def test_a_resume_under_another_layout_works_or_names_its_flag(train, tmp_path):
    saved = tmp_path / "saved"
    flags = "--dirgeo-site value-full --use-distributed-optimizer", "--load", saved, "--save", saved
    split = "--tensor-model-parallel-size 2"
    whole = train(flags[0])
    train(*flags, "--exit-interval 2")
    assert "--dist-ckpt-optim-fully-reshardable" in train.refusal(*flags, split, ranks=2)
    convert = "--dist-ckpt-optim-fully-reshardable --ckpt-convert-format torch_dist --ckpt-convert-save"
    train.start(*flags, convert, tmp_path)[0].wait().checked()
    resumed = train(flags[0], split, "--load", tmp_path / "torch_dist", ranks=2)
    assert resumed.losses == pytest.approx(whole.losses[2:], abs=1e-5)


@pytest.mark.slow
def test_twenty_kills_at_random_moments(train, tmp_path):
    chance = random.Random(0)
    layout = "--train-iters 12 --use-distributed-optimizer"
    final_loss = train(EDIT, layout, ranks=2).losses[-1]
    kills_during_a_save = 0
    for attempt in range(20):
        saved = tmp_path / f"saved-{attempt}"
        flags = *self_resuming(saved, 3), layout
        job, _ = train.start(*flags, ranks=2)
        step = chance.choice([3, 6, 9]) if attempt % 2 else chance.randrange(1, 9)
        cue = f"saving checkpoint at iteration {step:7d}" if attempt % 2 else f"iteration {step:8d}/"
        wait_for(lambda job=job, cue=cue: cue in job.log, interval=0.005)
        time.sleep(chance.uniform(0, 0.25))
        job.kill()
        outcome = job.wait()
        assert outcome.failed
        kills_during_a_save += outcome.log.count("] saving checkpoint") > outcome.log.count(
            "successfully saved"
        )
        assert train(*flags, ranks=2).losses[-1] == final_loss, f"attempt {attempt}"
        shutil.rmtree(saved)
    print(f"{kills_during_a_save} of 20 kills fell during a save")
    assert kills_during_a_save >= 5
