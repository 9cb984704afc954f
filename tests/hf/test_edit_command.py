import json

import pytest
from torch.testing import assert_close

from megatron_ext import Edit
from megatron_ext.cli.main import main
from megatron_ext.hf import load_model, load_tokenizer, read_config, save_edited
from tests.support.hf_models import byte_tokenizer, densely_edited, tiny_model, tokens


@pytest.fixture
def stock(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny_model("qwen3")
    model.save_pretrained("stock", max_shard_size="20KB")
    byte_tokenizer().save_pretrained("stock")
    return model


def test_the_copy_has_the_same_weight_files_and_the_edit(stock, tmp_path, capsys):
    flags = ["--site", "value-full", "--parallel-scale", "-0.5", "--layers", "-2:", "--heads", "0,3"]
    assert main(["edit", "stock", "out [1]", *flags, "--json"]) == 0
    edit = Edit("value-full", -0.5, layers="-2:", heads="0,3")
    assert json.loads(capsys.readouterr().out)["edit"] == edit.to_dict()
    shards = list(tmp_path.glob("stock/*.safetensors"))
    assert len(shards) > 1
    assert all(shard.read_bytes() == (tmp_path / "out [1]" / shard.name).read_bytes() for shard in shards)
    expected = densely_edited(stock, edit)(tokens()).logits
    assert_close(load_model("out [1]")(tokens()).logits, expected, atol=1e-4, rtol=0)
    assert load_tokenizer("out [1]")("é").input_ids == byte_tokenizer()("é").input_ids
    assert read_config("stock")[1].is_none


def test_the_function_takes_paths_as_text(stock):
    save_edited("stock", "out", Edit("residual-mlp"))
    assert read_config("out")[1] == Edit("residual-mlp")


def test_mistakes_are_named_and_lose_nothing(stock, tmp_path, capsys):
    def refused(*arguments):
        before = sorted(tmp_path.rglob("*"))
        assert main(["edit", *arguments]) == 1
        assert sorted(tmp_path.rglob("*")) == before
        return capsys.readouterr().err

    site = "--site", "residual-attn"
    assert main(["edit", "stock", "out", *site]) == 0
    assert "--site" in refused("stock", "new")
    assert "--overwrite" in refused("stock", "out", *site)
    assert "would delete the input" in refused("stock", "stock", *site, "--overwrite")
    assert "already has the edit" in refused("out", "new", *site)
    assert "3 layers" in refused("stock", "new", *site, "--layers", "7")
    assert main(["edit", "stock", "out", "--site", "drop-diagonal", "--overwrite"]) == 0
    assert read_config("out")[1] == Edit("drop-diagonal")
    (tmp_path / "stock/tokenizer.json").write_text("{")
    assert "no tokenizer that can be read" in refused("stock", "new", *site)
    shard = next(tmp_path.glob("stock/*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    assert f"{shard.name} is truncated" in refused("stock", "new", *site)
    shard.unlink()
    assert f"lacks {shard.name}" in refused("stock", "new", *site)
