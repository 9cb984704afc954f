"""Which runs `dirgeo ab` plans, and what it refuses, without training."""

import json
import shlex

import pytest

from megatron_ext.cli.main import main

FLAGS = "--train-iters", "6", "--weight-decay", "0.1", "--data-path", "my $data; [1]"


def plan(capsys, output, *options, flags=FLAGS):
    """The words that each run's launcher is given."""
    assert main(["ab", "--json", "--slurm=-N 2", "--output", str(output), *options, "--", *flags]) == 0
    jobs = map(shlex.split, json.loads(capsys.readouterr().out)["jobs"])
    return [
        shlex.split(job[-1].partition("; exec ")[2]) for job in jobs if job[-4:-1] == ["-N", "2", "--wrap"]
    ]


def refusal(capsys, output, *options, flags=FLAGS):
    assert main(["ab", "--slurm", "--output", str(output), *options, "--", *flags]) == 1
    return capsys.readouterr().err


def last(words, flag):
    return words[len(words) - words[::-1].index(flag)]


def test_every_arm_gets_every_seed_and_rate_and_the_users_flags_as_they_are(tmp_path, capsys):
    output = tmp_path / "it's 100%"
    runs = plan(
        capsys, output, "--sites", "none", "value-full+residual-mlp", "--seeds", "2", "--lr", "1e-3", "2e-3"
    )
    found = {(last(x, "--seed"), last(x, "--lr"), *x[x.index("--dirgeo-site") + 1 :]) for x in runs}
    arms = ["none"], ["value-full", "residual-mlp"]
    assert found == {(s, r, *arm) for s in ("1234", "1235") for r in ("0.001", "0.002") for arm in arms}
    assert len({last(x, "--save") for x in runs}) == len(runs) == 8
    assert all(last(x, "--data-path") == FLAGS[-1] and last(x, "--load") == last(x, "--save") for x in runs)
    assert all(last(x, "--save").startswith(str(output)) for x in runs)


def test_a_folder_takes_more_seeds_but_no_other_flags(tmp_path, capsys):
    assert [len(plan(capsys, tmp_path, "--seeds", seeds)) for seeds in "23"] == [4, 6]
    changed = [word.replace("0.1", "0.2") for word in FLAGS]
    assert "--weight-decay 0.1 is now --weight-decay 0.2" in refusal(capsys, tmp_path, flags=changed)
    assert "--lr was added" in refusal(capsys, tmp_path, "--lr", "1", "2")


def test_branches_keep_their_first_step_when_the_trunk_trains_on(tmp_path, capsys):
    trunk = tmp_path / "trunk"
    for step in (4, 8):
        (trunk / f"iter_{step:07d}").mkdir(parents=True)
        (trunk / "latest_checkpointed_iteration.txt").write_text(str(step))
        runs = plan(
            capsys, tmp_path / "ab", "--seeds", "1", "--branch-from", str(trunk), "--ramp-steps", "0", "9"
        )
        assert [(last(x, "--ckpt-step"), "--dirgeo-ramp-steps" in x) for x in runs] == [
            ("4", x) for x in (0, 0, 1)
        ]
    assert "--branch-from differs" in refusal(
        capsys, tmp_path / "ab", "--branch-from", str(trunk / "iter_0000008")
    )


@pytest.mark.parametrize(
    ("options", "flags", "expected"),
    [
        ("--sites none", FLAGS, "two or more"),
        ("--sites none none", FLAGS, "two or more"),
        ("--sites none drop-diagonal", FLAGS, "cannot be trained"),
        ("--seeds 0", FLAGS, "above 0"),
        ("--lr nan", FLAGS, "above 0"),
        ("--ramp-steps 5", FLAGS, "--branch-from"),
        ("--branch-from nowhere", FLAGS, "holds no checkpoint"),
        ("", (), "after a --"),
        ("", ("--save=x",), "sets --save itself"),
        ("", ("--dirgeo-site", "none"), "--sites"),
    ],
)
def test_mistakes_are_named_and_write_nothing(tmp_path, capsys, options, flags, expected):
    assert expected in refusal(capsys, tmp_path / "out", *options.split(), flags=flags)
    assert not (tmp_path / "out").exists()


def test_someone_elses_folder_is_left_alone(tmp_path, capsys):
    (tmp_path / "notes.txt").touch()
    assert "Choose another output" in refusal(capsys, tmp_path)
