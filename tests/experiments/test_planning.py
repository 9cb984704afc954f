"""Which runs `dirgeo ab` plans, and what it refuses, without training."""

import json
import shlex

import pytest

from megatron_ext import Edit
from megatron_ext.cli.main import main
from megatron_ext.experiments.commands import Slurm
from megatron_ext.experiments.flags import OWN_FLAGS, WRITTEN_FILES, WRITTEN_FOLDERS, Flags
from megatron_ext.experiments.folder import Plan
from megatron_ext.experiments.planning import PlannedRun
from megatron_ext.settings.table import SETTINGS
from tests.experiments.simulated import write_launch

AB = "ab", "--skip-flag-check"
FLAGS = "--train-iters", "16", "--weight-decay", "0.1", "--data-path", "my $data; [1]"


def plan(capsys, output, *options, flags=FLAGS):
    """The words that each run's launcher is given."""
    assert main([*AB, "--json", "--slurm=-N 2", "--output", str(output), *options, "--", *flags]) == 0
    jobs = map(shlex.split, json.loads(capsys.readouterr().out)["jobs"])
    return [
        shlex.split(job[-1].partition("; exec ")[2]) for job in jobs if job[-4:-1] == ["-N", "2", "--wrap"]
    ]


def refusal(capsys, output, *options, flags=FLAGS):
    assert main([*AB, "--slurm", "--output", str(output), *options, "--", *flags]) == 1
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


def test_a_folder_takes_more_seeds_but_no_other_flags_once_a_run_has_trained(tmp_path, capsys):
    plan(capsys, tmp_path, flags=["--a-typo"])
    assert [len(plan(capsys, tmp_path, "--seeds", seeds)) for seeds in "23"] == [4, 6]
    write_launch(tmp_path / "none", Edit("none"), 1234, [5], last_step=20)
    assert "another name" in refusal(capsys, tmp_path, "--arm", "none=--x", "--arm", "b=")
    assert len(plan(capsys, tmp_path, "--arm", "none=", "--arm", "b=--x")) == 6
    changed = [word.replace("0.1", "0.2") for word in FLAGS]
    assert "--weight-decay 0.1 is now --weight-decay 0.2" in refusal(capsys, tmp_path, flags=changed)
    assert len(plan(capsys, tmp_path, flags=["--weight-decay", "0.1", *FLAGS])) >= 2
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
    write_launch(tmp_path / "ab/none", Edit("none"), 1234, [5], last_step=20)
    assert "--branch-from differs" in refusal(
        capsys, tmp_path / "ab", "--branch-from", str(trunk / "iter_0000008")
    )
    short = refusal(capsys, tmp_path / "other", "--branch-from", str(trunk), flags=["--train-iters", "8"])
    assert "No step is left" in short and "--train-iters" in short


def test_an_import_brings_its_flags_and_starts_a_new_schedule(tmp_path, capsys):
    (root := tmp_path / "import").joinpath("release").mkdir(parents=True)
    (root / "latest_checkpointed_iteration.txt").write_text("release")
    (root / "flags.txt").write_text("--num-layers 3 --pretrained-checkpoint /moved/away")
    for given in root, root / "release":
        runs = plan(
            capsys, tmp_path / "ab", "--branch-from", str(given), "--lr", "1", "2", "--ramp-steps", "5"
        )
        for words in runs:
            assert (last(words, "--num-layers"), last(words, "--pretrained-checkpoint")) == ("3", str(root))
            assert last(words, "--load") == last(words, "--save") and "--dirgeo-change-edit" not in words


def test_an_arm_is_any_flags(tmp_path, capsys):
    arms = (
        "base=",
        "qk=--qk-layernorm --weight-decay=0",
        "late=--dirgeo-site value-full --dirgeo-layers '-4:'",
    )
    base, qk, late = plan(capsys, tmp_path, "--seeds", "1", *(f"--arm={arm}" for arm in arms))
    assert base[-1] == qk[-1] == "none" and last(qk, "--weight-decay") == "0"
    assert (late[-1], late.count("--dirgeo-site")) == ("value-full", 1)
    assert "--dirgeo-layers=-4:" in late


def test_no_two_runs_write_to_one_path(tmp_path, capsys):
    written = [*WRITTEN_FOLDERS, *WRITTEN_FILES]
    flags = [word for flag in written for word in (flag, "/scratch/x")]
    runs = [*plan(capsys, tmp_path / "a/ab", flags=flags), *plan(capsys, tmp_path / "b/ab", flags=flags)]
    assert len({last(words, flag) for words in runs for flag in written}) == 2 * len(runs)
    assert plan(capsys, tmp_path / "a/ab", flags=flags) == runs[:6]  # or a resume would not find them
    [prebuilt, *_] = plan(capsys, tmp_path / "c", flags=[*flags, "--dataloader-fast-cache-load"])
    assert last(prebuilt, "--data-cache-path") == "/scratch/x"


def test_every_path_of_megatron_is_known_to_be_written_or_only_read():
    paths = {name for name in SETTINGS if name.endswith(("_dir", "_path", "_filename", "_directory"))} - {
        "dirgeo_qkv_path"
    }
    own = {flag[2:].replace("-", "_") for flag in (*OWN_FLAGS, *WRITTEN_FOLDERS, *WRITTEN_FILES)}
    assert own - {"dirgeo_record", "dirgeo_change_edit"} <= SETTINGS.keys()
    assert paths - own == {
        *("data_path", "train_data_path", "valid_data_path", "test_data_path", "data_args_path"),
        *("per_split_data_args_path", "per_dataset_sequences_path", "metadata_path", "logits_load_directory"),
        *("heterogeneous_layers_config_path", "nccl_communicator_config_path", "use_mamba_mem_eff_path"),
        "triton_autotune_table_path",
        "object_storage_cache_path",  # a copy of the data's index, the same for every run
    }


@pytest.mark.parametrize(
    ("options", "launcher", "added", "warning"),
    [
        ("-N 4 --gpus-per-node 8", "", "--ntasks-per-node=8 --cpus-per-task=5", ""),
        ("-N4 --gpus-per-node=h100:4 -c12", "", "--ntasks-per-node=4", ""),
        ("--gres=tmp:9,gpu:a100:2", "", "--ntasks-per-node=2 --cpus-per-task=5", ""),
        ("-G 16 -p big", "", "--ntasks=16 --cpus-per-task=5", ""),
        ("--gpus-per-node 8", "torchrun --nproc-per-node 8", "--ntasks-per-node=1 --cpus-per-gpu=5", ""),
        ("-N 2 --gpus-per-node 8", "torchrun", "--ntasks-per-node=1 --cpus-per-gpu=5", "first node only"),
        ("-N 4 --gpus-per-node 8 -n 4", "", "--cpus-per-task=5", "uses 4 of 32 GPUs"),
        ("-N 4 --exclusive", "", "", "--gpus-per-node N"),
    ],
)
def test_slurm_starts_a_task_for_each_gpu_with_cpus_for_its_loaders(
    tmp_path, options, launcher, added, warning
):
    slurm = Slurm(options.split(), launcher.split())
    words = shlex.split(slurm.job(PlannedRun(tmp_path, ["--num-workers", "3"])))
    assert " ".join(words[words.index("--open-mode=append") + 1 : -2]) == f"{added} {options}".strip()
    assert [warning in text for text in slurm.warnings()] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("options", "flags", "expected"),
    [
        ("--sites none", FLAGS, "two or more"),
        ("--sites none none", FLAGS, "two or more"),
        ("--sites none drop-diagonal", FLAGS, "cannot be trained"),
        ("--arm a=", FLAGS, "two or more"),
        ("--arm a= --arm a=--x", FLAGS, "two or more"),
        ("--arm ../a= --arm b=", FLAGS, "NAME='FLAGS'"),
        ("--arm a --arm b=", FLAGS, "NAME='FLAGS'"),
        ("--arm a= --arm b=--seed=1", FLAGS, "its own option --seeds"),
        ("--arm a= --arm b=--save=x", FLAGS, "sets --save itself"),
        ("--arm a= --arm a-seed1235=", FLAGS, "share the folder"),
        ("--arm a= --arm b=--dirgeo-scope=joint", FLAGS, "edit nothing"),
        ("--size a= --size a=", FLAGS, "the same name"),
        ("--size a=--lr=1 --lr 1 2", FLAGS, "sets that flag itself"),
        ("--overhead 2", FLAGS, "1.2%"),
        ("--seeds 0", FLAGS, "above 0"),
        ("--lr nan", FLAGS, "above 0"),
        ("--ramp-steps 5", FLAGS, "--branch-from"),
        ("--branch-from nowhere", FLAGS, "holds no checkpoint"),
        ("", (), "after a separate --"),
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


@pytest.mark.parametrize(
    ("flags", "interval"),
    [
        ("--train-iters 5000", "1000"),
        ("--train-samples 5000", "1000"),
        ("--train-iters 5000 --save-interval 500", "500"),
        ("--train-iters 300", None),
    ],
)
def test_a_long_run_saves_on_its_way(tmp_path, capsys, flags, interval):
    words = plan(capsys, tmp_path, flags=flags.split())[0]
    assert Flags(words).value("--save-interval") == interval


def test_a_mistyped_option_is_the_only_one_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["ab", "--output", str(tmp_path), "--seed", "3", "--", "--num-layers", "2"])
    assert "unrecognized arguments: --seed. Use --seeds if you meant that." in capsys.readouterr().err


def test_megatrons_flags_without_the_separator_get_the_remedy(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["ab", "--output", str(tmp_path), "--num-layers", "2", "--hidden-size", "64"])
    assert "--num-layers --hidden-size. Megatron's flags go last, after a --" in capsys.readouterr().err


def test_sizes_can_be_queued_one_at_a_time_and_share_one_validation_set(tmp_path, capsys):
    flags = [*FLAGS, "--seq-length", "8", "--global-batch-size", "4", "--eval-iters", "2"]
    small, large = "--size=small=--num-layers 1", "--size=large=--global-batch-size 64 --seq-length 32"
    runs = [*plan(capsys, tmp_path, small, flags=flags), *plan(capsys, tmp_path, large, flags=flags)]
    assert {last(words, "--dirgeo-validation-tokens") for words in runs} == {"64"}
    write_launch(tmp_path / "small-none", Edit("none"), 1234, [5], ending="finished")
    assert plan(capsys, tmp_path, small, large, flags=flags) == runs[1:]
    # A queued run leaves the plan only with its folder.
    (tmp_path / "large-none").rmdir()
    plan(capsys, tmp_path, small, flags=flags)
    assert {"large-none", "large-value-full"} & Plan.read(tmp_path).runs.keys() == {"large-value-full"}


def test_a_folder_of_an_earlier_release_goes_on_validating_as_its_trained_runs_did(tmp_path, capsys):
    plan(capsys, tmp_path)
    stored = json.loads((tmp_path / "ab.json").read_text())
    stored = {key: x for key, x in stored.items() if key not in ("validation_tokens", "reporting")}
    (tmp_path / "ab.json").write_text(json.dumps(stored | {"version": 2}))
    write_launch(tmp_path / "none", Edit("none"), 1234, [5], ending="finished")
    assert {last(words, "--dirgeo-validation-tokens") for words in plan(capsys, tmp_path)} == {"0"}
