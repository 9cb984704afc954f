"""`dirgeo info` tells the truth about each thing that dirgeo stores, and needs no torch for a run."""

import json
import subprocess
import sys
import threading

import pytest
import yaml

from megatron_ext import Edit
from megatron_ext.cli.main import main
from megatron_ext.info.paths import describe
from megatron_ext.info.runs import _pace
from megatron_ext.run_record import STEP_TIME, TOKENS, LaunchRecord
from tests.support.launchers import wait_for
from tests.support.layouts import MODELS
from tests.support.training import Trainer
from tests.training.resume.test_saving import pausing

RUN = f"{MODELS['Llama']} --num-layers 1 --save-interval 2 --dirgeo-site value-full --dirgeo-ramp-out 2 6"
STEP_TOKENS = 8 * 16


@pytest.fixture(scope="module")
def train(tokens, tmp_path_factory):
    return Trainer(tokens, tmp_path_factory.mktemp("info"))


@pytest.fixture(scope="module")
def trunk(train):
    train(RUN, "--save", train.folder / "trunk")
    return train.folder / "trunk"


def edit_in(facts):
    return Edit.from_dict(facts["edit"])


def test_a_checkpoint_and_its_run_config_give_the_edit_of_its_own_step(trunk):
    for step, edit in (2, Edit("value-full")), (4, Edit("value-full", 0.5)), (6, Edit("none")):
        facts = describe(folder := trunk / f"iter_000000{step}")
        assert (facts["kind"], facts["step"], facts["tokens"]) == ("checkpoint", step, step * STEP_TOKENS)
        assert (edit_in(facts), facts["family"], facts["parent"]) == (edit, "Qwen3", None)
        config = yaml.safe_load((folder / "run_config.yaml").read_text())
        assert Edit.from_dict(config["model"]["extra_checkpoint_metadata"]["dirgeo"]) == edit


def test_a_run_is_described_without_torch(trunk):
    code = "import sys; from megatron_ext.cli.main import main; main(); assert 'torch' not in sys.modules"
    facts = json.loads(subprocess.check_output([sys.executable, "-c", code, "info", trunk, "--json"]))
    assert (facts["kind"], facts["state"], facts["step"], facts["last_step"]) == ("run", "finished", 6, 6)
    assert edit_in(facts).is_none and facts["ramp"]["steps"] == 4 and facts["last_save"]["step"] == 6


def test_a_live_branch_is_followed_and_a_killed_one_stands_at_its_last_save(train, trunk, tmp_path, capsys):
    run, gate = tmp_path / "[branch]", tmp_path / "gate"
    job, _ = train.start(
        RUN, "--save-interval 4 --ckpt-step 2 --load", trunk, "--save", run, before=pausing(gate, 6)
    )
    wait_for(gate.exists)
    live = describe(run)
    assert (live["state"], live["step"], live["last_save"]["step"]) == ("running", 5, 4)
    assert live["tokens"] == 5 * STEP_TOKENS and live["tokens_per_second"] > 0 and live["family"] == "Qwen3"
    assert live["parent"] == {"source": str(trunk / "iter_0000002"), "step": 2, "weights_only": False}
    threading.Timer(0.3, job.kill).start()
    assert main(["info", str(run), "--follow", "--json"]) == 0
    *_, last = map(json.loads, capsys.readouterr().out.splitlines())
    assert (last["state"], last["step"], last["parent"]) == ("killed", 4, live["parent"])
    job.wait()
    assert main(["info", str(run)]) == 0
    table = capsys.readouterr().out
    assert "[branch]" in table and "4 of 6" in table and "parallel scale 0.5" in table


def test_the_pace_is_that_of_the_latest_steps():
    curves = {TOKENS: {1: 1000, 2: 2000, 3: 3000}, STEP_TIME: {1: 60.0, 2: 1.0, 3: 3.0}}
    hardware = {"device": "NVIDIA H100 80GB HBM3", "ranks": 2}
    launch = LaunchRecord(0, last_step=13, curves=curves, hardware=hardware, flops_per_token=989e9)
    assert _pace(launch) == {"tokens_per_second": 500, "share_of_peak_flops": 0.25, "seconds_left": 20}


def test_an_export_token_files_and_a_mistake(trunk, tokens, tmp_path, capsys):
    from megatron_ext.convert import export_checkpoint, import_model

    export_checkpoint(trunk, tmp_path / "hf", iteration=4, verify=False)
    facts = describe(tmp_path / "hf")
    assert facts == describe(trunk / "iter_0000004") | {"kind": "export"}
    import_model(tmp_path / "hf", tmp_path / "imported", verify=False)
    assert (
        edit_in(imported := describe(tmp_path / "imported")) == edit_in(facts)
        and imported["family"] == "Qwen3"
    )
    shard = describe(tokens)
    assert (shard["documents"], shard["tokens"]) == (200, tokens.with_suffix(".bin").stat().st_size // 2)
    assert shard == describe(tokens.with_suffix(".idx")) == describe(tokens.parent)
    assert (
        main(["info", str(tmp_path)]) == 1
        and "holds nothing that dirgeo recognises" in capsys.readouterr().err
    )
    for suffix, end in (".idx", None), (".bin", -2):
        (tmp_path / f"cut{suffix}").write_bytes(tokens.with_suffix(suffix).read_bytes()[:end])
    assert main(["info", str(tmp_path / "cut")]) == 1 and "is truncated" in capsys.readouterr().err


def test_a_run_killed_before_its_first_save_has_no_steps_even_in_a_shared_record(train, tmp_path):
    flags, gate = (RUN, "--save-interval 4 --dirgeo-record", tmp_path / "record", "--save"), tmp_path / "gate"
    job, _ = train.start(*flags, tmp_path / "killed", before=pausing(gate, 4))
    wait_for(gate.exists)
    job.kill()
    job.wait()
    train(*flags, tmp_path / "other")
    facts = describe(tmp_path / "killed")
    assert (facts["state"], facts["step"], facts["tokens"], facts["launches"]) == ("killed", 0, 0, 1)
