"""The command, its output folder, and input that is damaged or hostile."""

import json
import pickle
import shutil

import pytest
import torch

from megatron_ext.checkpoints.metadata import read_index
from megatron_ext.cli.main import main
from megatron_ext.convert import Verifier
from megatron_ext.convert.megatron.checkpoint import find_iteration
from megatron_ext.errors import DirgeoError
from megatron_ext.hf import load_model
from tests.convert.conversions import LAST, assert_same_weights, change_arguments, export, weights_in
from tests.support.pickles import MakesFolder
from tests.support.snapshots import snapshot


def refusal(capsys, *arguments):
    assert main(["export", *map(str, arguments), "--no-verify"]) == 1
    return capsys.readouterr().err


def test_the_command_prints_json_and_takes_an_iteration(checkpoint, tmp_path, capsys):
    arguments = ["--no-verify", "--json", "--iteration", "1", "--dtype", "float16"]
    assert main(["export", str(checkpoint), str(tmp_path / "first"), *arguments]) == 0
    printed = capsys.readouterr()
    result = json.loads(printed.out)
    assert (result["family"], result["dtype"], result["agreement"]) == ("Llama", "float16", None)
    assert result["edit"]["sites"] == ["value-full"] and result["checkpoint"].endswith("iter_0000001")
    assert "no tokenizer" in printed.err
    assert result["parameters"] == load_model(tmp_path / "first").num_parameters()
    assert json.loads((tmp_path / "first/generation_config.json").read_text())["eos_token_id"] == 7
    card = (tmp_path / "first/README.md").read_text()
    assert "value-full" in card and "not compared" in card and str(tmp_path) not in card

    export(checkpoint / "iter_0000001", tmp_path / "named", dtype=torch.float16, verify=False)
    export(checkpoint, tmp_path / "last", dtype=torch.float16, verify=False)
    first, named, last = (weights_in(tmp_path / name) for name in ("first", "named", "last"))
    assert_same_weights(first, named)
    assert not torch.equal(first["model.norm.weight"], last["model.norm.weight"])


def test_shards_hold_what_one_file_would(checkpoint, tmp_path, monkeypatch):
    export(checkpoint, tmp_path / "whole", verify=False)
    monkeypatch.setattr("megatron_ext.convert.huggingface.writer.SHARD_BYTES", 20_000)
    export(checkpoint, tmp_path / "sharded", verify=False)
    assert len(list((tmp_path / "sharded").glob("model-0000?-of-0000?.safetensors"))) > 3
    assert_same_weights(*(load_model(tmp_path / name).state_dict() for name in ("whole", "sharded")))


def test_nothing_is_replaced_unasked(checkpoint, tmp_path, capsys):
    (out := tmp_path / "out").mkdir()
    (out / "mine").touch()
    assert "will not replace it" in refusal(capsys, checkpoint, out, "--overwrite")
    (out / "config.json").touch()
    assert "mine was not written by dirgeo" in refusal(capsys, checkpoint, out, "--overwrite")
    for holder in (checkpoint, tmp_path):
        assert "would delete the input" in refusal(capsys, checkpoint, holder, "--overwrite")
    assert "will not replace it" in refusal(capsys, checkpoint, checkpoint / LAST, "--overwrite")
    assert (out / "mine").exists()
    export(checkpoint, ours := tmp_path / "ours", verify=False)
    assert "pass --overwrite" in refusal(capsys, checkpoint, ours)
    export(checkpoint, ours, overwrite=True, verify=False)
    (ours / "LICENSE").touch()
    assert "LICENSE was not written by dirgeo" in refusal(capsys, checkpoint, ours, "--overwrite")


def test_a_run_is_found_by_the_folder_that_holds_its_checkpoints(checkpoint, tmp_path):
    (run := tmp_path / "run").mkdir()
    (run / "checkpoints").symlink_to(checkpoint)
    assert find_iteration(run, None) == run / "checkpoints" / LAST
    (checkpoint / "checkpoints").mkdir()
    assert find_iteration(checkpoint, None) == checkpoint / LAST


def test_a_path_that_is_no_checkpoint(checkpoint, tmp_path, capsys):
    out = tmp_path / "out"
    assert "is not a folder" in refusal(capsys, tmp_path / "nothing", out)
    assert "holds no Megatron checkpoint" in refusal(capsys, checkpoint / LAST / "tokenizer", out)
    assert "Found: 1, 2" in refusal(capsys, checkpoint, out, "--iteration", 3)
    for tracker in checkpoint.glob("latest_*"):
        tracker.unlink()
    assert "--iteration (found: 1, 2)" in refusal(capsys, checkpoint, out)
    (checkpoint / "iter_0000003/mp_rank_00").mkdir(parents=True)
    assert "--ckpt-convert-format" in refusal(capsys, checkpoint, out, "--iteration", 3)


@pytest.mark.parametrize("fault", ["truncated", "flipped bit"])
def test_a_damaged_shard_is_named_and_the_old_output_stays(checkpoint, tmp_path, capsys, fault):
    export(checkpoint, out := tmp_path / "out", verify=False)
    before = snapshot(out)
    stored = read_index(checkpoint / LAST).storage_data
    place = next(place for key, place in stored.items() if key.fqn == "embedding.word_embeddings.weight")
    data = bytearray((shard := checkpoint / LAST / place.relative_path).read_bytes())
    data[place.offset + place.length // 2] ^= 1
    shard.write_bytes(data[:-100] if fault == "truncated" else data)
    assert f"{shard} is truncated" in refusal(capsys, checkpoint, out, "--overwrite")
    assert sorted(tmp_path.iterdir()) == [out, checkpoint] and snapshot(out) == before


def test_neither_export_nor_verification_runs_a_pickle(checkpoint, tmp_path):
    change_arguments(checkpoint / LAST, seed=MakesFolder(tmp_path / "ran"))
    assert export(checkpoint, tmp_path / "out").agreement.difference < 1e-4
    index = pickle.loads((checkpoint / LAST / ".metadata").read_bytes())
    index.planner_data = MakesFolder(tmp_path / "ran")
    (checkpoint / LAST / ".metadata").write_bytes(pickle.dumps(index))
    with pytest.raises(AssertionError, match="Refusing to unpickle"):  # from Megatron's own allow-list
        export(checkpoint, tmp_path / "again")
    assert not (tmp_path / "ran").exists()


def test_a_model_too_big_to_verify_or_to_store(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_ext.convert.verify.comparison.available_memory", lambda: 10**9)
    with pytest.raises(DirgeoError, match=r"GB of memory.*--no-verify"):
        export(checkpoint, tmp_path / "out")
    full = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr("shutil.disk_usage", lambda _: full)
    with pytest.raises(DirgeoError, match="GB free"):
        export(checkpoint, tmp_path / "out", verify=False)


@pytest.mark.slow
def test_one_real_verifier_serves_several_exports_and_outlives_a_failure(checkpoint, tmp_path):
    change_arguments(checkpoint / LAST, no_rope_freq=[0, 0, 0])
    with Verifier() as verifier:
        with pytest.raises(DirgeoError, match=r"Megatron could not run.*no_rope"):
            export(checkpoint, tmp_path / "last", verify=verifier)
        assert (
            export(checkpoint, tmp_path / "first", iteration=1, verify=verifier).agreement.difference < 1e-4
        )
        verifier._process.kill()
        with pytest.raises(DirgeoError, match="signal 9"):
            export(checkpoint, tmp_path / "again", iteration=1, verify=verifier)
