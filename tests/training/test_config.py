"""A run from a file is the run of its flags, and goes on from the file that it leaves in --save."""

import json
import os
import shlex
import shutil

import pytest
import yaml

from megatron_ext.config_file import read_config, split_flags
from tests.support.layouts import EngineTrainer, zero
from tests.support.ranks import Job
from tests.support.training import TINY, _launch
from tests.training.resume.corpus import files_in

MORE = "--dirgeo-site value-full residual-mlp --num-layers 1 --qk-layernorm --lr 2e-2 --window-size 3,0"


def launch(*words, folder=None):
    """Return the log of a launch with these words alone."""
    return Job(lambda: _launch([*map(str, words)], folder and (lambda: os.chdir(folder)), None)).wait().log


def losses(log):
    return [line.split("lm loss:")[1].split()[0] for line in log.splitlines() if "| lm loss:" in line]


@pytest.fixture(scope="module")
def file(tokens, tmp_path_factory):
    entries = split_flags(shlex.split(f"{TINY} {MORE} --data-path {tokens}"))
    lines = {x.flag[2:].replace("-", "_"): " ".join(x.values) or "yes" for x in entries}
    path = tmp_path_factory.mktemp("config") / "run.yaml"
    path.write_text("".join(f"{key}: {value}\n" for key, value in lines.items()))
    return path


def test_a_file_trains_what_its_flags_do_and_the_run_goes_on_from_its_own(train, file, tmp_path):
    whole = losses(train(MORE).log)
    (off := tmp_path / "off.yaml").write_text("swiglu: true\nsave: run\nexit-interval: 2\n")
    first = launch("--config", file, "--config", off, "--no-swiglu", folder=tmp_path)
    second = launch("--save", tmp_path / "run", *shlex.split("--exit-interval 2 --log-interval 1"))
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    third = launch("--config", moved / "config.yaml", "--exit-interval", 9)
    assert losses(first) + losses(second) + losses(third) == whole and len(whole) == 6
    assert losses(launch("--config", moved / "config.yaml", "--save", tmp_path / "again")) == whole
    assert yaml.safe_load((moved / "config.yaml").read_text())["qk-layernorm"] is True
    (off := tmp_path / "off.yaml").write_text("qk_layernorm: off\n")
    assert "this launch has no --qk-layernorm" in launch("--config", moved / "config.yaml", off)


def test_a_branchs_file_keeps_its_start_and_its_logs_and_no_old_declaration(file, tmp_path):
    trunk, branch, moved = (tmp_path / name for name in ("trunk", "branch", "moved"))
    launch("--config", file, "--save-interval", 1, "--exit-interval", 2, "--save", trunk)
    (path := tmp_path / "branch.yaml").write_text("lr: 1e-3\ndirgeo-change: lr\nexit-interval: 4\n")
    places = "--load", trunk, "--save", branch, "--tensorboard-dir", branch / "board"
    first = losses(launch("--config", file, path, *places, "--clip-grad", 1, "--dirgeo-change", "clip-grad"))
    assert len(first) == 2 and (branch / "iter_0000003").exists()
    launch("--save", branch, "--exit-interval", 5)
    assert len(list((branch / "board/dirgeo-record").glob("launch-*"))) == 2
    shutil.move(branch, moved)
    assert "add: --dirgeo-change lr" in launch("--config", moved / "config.yaml", "--lr", 0.1)
    assert "step 5" in launch("--config", moved / "config.yaml") and not branch.exists()
    assert yaml.safe_load((moved / "config.yaml").read_text())["ckpt-step"] == 2
    again, before = ("--load", moved, "--save", tmp_path / "twig", "--train-iters", 7), files_in(moved)
    assert "saved at step 6" in launch("--config", moved / "config.yaml", *again)
    edited = (moved / "config.yaml").read_text().replace(f"save: {moved}", f"save: {tmp_path / 'edited'}")
    assert files_in(moved) == before and (tmp_path / "twig/tensorboard/dirgeo-record").exists()
    (moved / "config.yaml").write_text(edited)
    assert ["--save", str(tmp_path / "edited")] in [x.words for x in read_config(moved / "config.yaml")]


def test_every_mistake_in_a_file_is_named_with_its_line(file, tmp_path):
    (path := tmp_path / "more.yaml").write_text("hiden_size: 8\nseed: x\nswigloo: false\nmodel:\n  lr: 1\n")
    log = launch("--config", file, path)
    for words in (
        "line 1: --hiden-size is not a flag of Megatron or of dirgeo. Use --hidden-size",
        "line 2: --seed x: invalid int value",
        "line 3: --swigloo is not a flag",
        "line 4: --model has nested keys",
    ):
        assert f"{path}, {words}" in log


def test_a_file_of_the_users_stays_and_the_record_keeps_deepspeeds(tokens, tmp_path):
    (run := tmp_path / "run").mkdir()
    (run / "config.yaml").write_text(own := "# mine\nnum-layers: 1\n")
    engine = zero(1) | {"gradient_clipping": "auto"}
    flags = "--dirgeo-site none --train-iters 1 --save", run, "--dirgeo-record", tmp_path / "record", engine
    EngineTrainer(tokens, tmp_path)(*flags)
    assert (run / "config.yaml").read_text() == own
    header, settings, *_ = map(
        json.loads, next((tmp_path / "record").glob("launch-*")).read_text().splitlines()
    )
    assert settings["deepspeed_config"] == engine and "dirgeo-commit" in header["versions"]
