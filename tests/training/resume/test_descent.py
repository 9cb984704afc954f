"""The record follows a run's line of descent, and each run is one run in Weights & Biases."""

from argparse import Namespace
from pathlib import Path

import pytest

from megatron_ext import Edit
from megatron_ext.checkpoints.history import History
from megatron_ext.run_record import TRAINING_LOSS, VALIDATION_LOSS, RecordWriter, joined_curves, read_launches
from megatron_ext.training.resume.descent import choose_wandb_run
from megatron_ext.training.resume.start import Start
from tests.support.ranks import on_ranks


def launch(folder, number, start, end, resumed=None, has_id=True, save="run"):
    """Each of its losses is its number."""
    writer = RecordWriter(folder, hardware={}, event_file=None)
    ids = {"launch": f"id{number}", "resumed": resumed and f"id{resumed}"} if has_id else {}
    edit = {"edit": Edit("none").to_dict(), "ramp": None}
    writer.write(
        **ids, step=start, tokens=start, last_step=6, parameters=None, settings={"save": save}, **edit
    )
    for step in range(start + 1, end + 1):
        writer.write(step=step, tokens=step, loss=number, grad_norm=1, seconds=1)
    writer.write(step=end, measured={VALIDATION_LOSS: number})
    return writer


@pytest.mark.parametrize(
    ("launches", "losses"),
    [
        ([(0, 5), (2, 3, 1), (2, 6, 1)], "113333"),
        ([(0, 3), (0, 4), (4, 6, 2)], "222233"),
        # The second launch goes back and saves elsewhere. The third has the first's weights.
        ([(0, 4), (2, 6, 1), (4, 6, 1)], "111133"),
        ([(0, 6), (0, 2, None, True, None)], "111111"),
        ([(0, 6), (6, 6, 1)], "111111"),
        ([(0, 6), (0, 0)], "111111"),
        ([(0, 6), (2, 2, 1)], "111111"),
        # A false start under an earlier release, which named no launch.
        ([(0, 6, None, False), (0, 2, None, False), (6, 6)], "111111"),
        ([(0, 4, None, False), (0, 2, None, False), (4, 6)], "111133"),
    ],
)
def test_the_curve_is_that_of_the_launches_which_trained_the_last_weights(tmp_path, launches, losses):
    for number, details in enumerate(launches, 1):
        launch(tmp_path, number, *details)
    curves = joined_curves(read_launches(tmp_path))
    assert "".join(str(int(loss)) for loss in curves[TRAINING_LOSS].values()) == losses
    assert curves[VALIDATION_LOSS][6] == int(losses[-1])


def test_a_launch_is_running_while_its_process_lives(tmp_path):
    writer = launch(tmp_path, 1, 0, 2)
    on_ranks(lambda: launch(tmp_path, 2, 0, 2) and None)
    assert on_ranks(lambda: [each.is_running for each in read_launches(tmp_path)]) == [[True, False]]
    writer.sync()


def test_a_resume_keeps_its_run_in_wandb_and_any_other_launch_gets_its_own():
    def choose(save, before=None, is_own=False, name="a/b", typed=None):
        args = Namespace(wandb_project="p", wandb_exp_name=name, wandb_run_id=typed, save=save)
        history = History("run", wandb=before or None)
        start = None if before is None else Start(Path("x"), None, False, history, is_own=is_own)
        chosen = choose_wandb_run(args, start)
        assert chosen[1] == args.wandb_run_id
        return chosen

    trunk = choose("trunk")
    assert trunk[1].startswith("a-b") and choose("trunk") == trunk == choose("moved", trunk, is_own=True)
    others = choose("second seed"), choose("branch", trunk), choose(None, trunk), choose("branch 2", ())
    assert len({run for _, run in (trunk, *others)} | {"a-b"}) == 6
    assert choose("of an earlier release", (), is_own=True)[1] == "a-b"
    named = choose("trunk", typed="mine")
    branch = choose("branch", named, typed="mine")
    assert named[1] == "mine" != branch[1] and choose("branch", branch, is_own=True, typed="mine") == branch
    unnamed = choose("trunk", name=None)
    assert unnamed[1] and choose("trunk", unnamed, is_own=True, name=None) == unnamed
