"""An export computes what the model in training computed."""

from itertools import cycle

import pytest

from megatron_ext.errors import DirgeoError
from megatron_ext.geometry.edit import TRAINING_SITES
from tests.convert.conversions import (
    FAMILIES,
    LATENT,
    PLAIN,
    YARN,
    config_of,
    distance,
    export,
    logits_in_training,
    randomise_vectors,
    save_checkpoint,
)

# The quick tests have each family and each site; the slow ones have every pair.
QUICK = dict(zip(FAMILIES, cycle(reversed(TRAINING_SITES))))
PAIRS = [
    pytest.param(family, site, marks=() if QUICK[family] == site else pytest.mark.slow)
    for family in FAMILIES
    for site in TRAINING_SITES
]


@pytest.mark.parametrize(("family", "site"), PAIRS)
def test_logits_agree_and_do_not_without_the_edit(train, tmp_path, monkeypatch, family, site):
    run, out = tmp_path / "run", tmp_path / "out"
    result = save_checkpoint(
        train, run, FAMILIES[family], f"--dirgeo-site {site}", inspect=logits_in_training
    )
    exported = export(run, out)
    if (family, site) == ("gpt_oss", "none"):  # vLLM's own code for the family has no such clamp
        family = "megatron_gpt"
    assert exported.agreement.difference < 1e-4
    assert distance(out, result.values[0]) < 1e-4
    has_note = family in ("deepseek_v3", "megatron_gpt")
    assert len(exported.notes) == 1 + has_note and "no tokenizer" in exported.notes[-1]
    end = ". It will carry its own code: " if family == "megatron_gpt" else "\n"
    assert f"dirgeo: export: as {exported.family}{end}" in result.log
    config = config_of(out)
    assert config["model_type"] == (family if site == "none" else f"dirgeo_{family}")
    assert (config["vocab_size"], config["eos_token_id"], config["bos_token_id"]) == (257, 7, None)
    if site == "none":
        assert any(out.glob("*.py")) == (family == "megatron_gpt")
    else:
        monkeypatch.setattr("megatron_ext.convert.to_hf.attach_edit", lambda *_: None)
        export(run, tmp_path / "unedited", verify=False)
        assert distance(tmp_path / "unedited", result.values[0]) > 1e-2


def test_a_gated_mlp_with_bias_at_tensor_parallel_2(train, tmp_path):
    flags = "--tensor-model-parallel-size 2 --dirgeo-site value-exclude-self --dirgeo-scope joint"
    result = save_checkpoint(
        train, tmp_path / "run", FAMILIES["llama"], flags, ranks=2, inspect=logits_in_training
    )
    export(tmp_path / "run", tmp_path / "out", verify=False)
    assert distance(tmp_path / "out", result.values[0]) < 1e-4


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("gpt2", "--pipeline-model-parallel-size 2"),  # tied
        ("qwen2", "--pipeline-model-parallel-size 2 --use-distributed-optimizer --bf16"),  # untied
        ("qwen3_moe", "--expert-model-parallel-size 2 --moe-layer-freq [0,1] --moe-router-pre-softmax"),
        slow("gpt2", "--tensor-model-parallel-size 2 --sequence-parallel"),
        slow("qwen3_moe", "--tensor-model-parallel-size 2 --sequence-parallel --use-distributed-optimizer"),
        slow(
            "qwen3",
            "--pipeline-model-parallel-size 2 --num-layers 4 --num-layers-per-virtual-pipeline-stage 1",
        ),
    ],
)
def test_parallel_layouts(train, tmp_path, family, flags):
    edit = "--dirgeo-site value-full residual-mlp --dirgeo-layers 1: --dirgeo-parallel-scale 0.25"
    save_checkpoint(train, tmp_path / "run", FAMILIES[family], edit, flags, ranks=2)
    assert export(tmp_path / "run", tmp_path / "out").agreement.difference < 1e-4
    config = config_of(tmp_path / "out")
    assert config["dtype"] == ("bfloat16" if "--bf16" in flags else "float32")
    assert config["tie_word_embeddings"] == ("--untie" not in FAMILIES[family])


@pytest.mark.parametrize(
    ("flags", "model_type", "notes"),
    [
        (
            "--rotary-interleaved --rotary-percent 0.5 --disable-bias-linear --squared-relu "
            "--dirgeo-site value-exclude-self --dirgeo-scope joint",
            "dirgeo_nemotron",
            [],
        ),
        slow("--num-query-groups 4 --add-qkv-bias --disable-bias-linear", "gpt_neox", ["zeros"]),
        slow(f"{PLAIN} --position-embedding-type none", "smollm3", []),
        slow(f"{PLAIN} --rotary-percent 0.5", "glm4_moe", []),
        slow(f"{PLAIN} --position-embedding-type yarn --rotary-percent 0.5", "llama", []),
        slow(f"{PLAIN} --position-embedding-type yarn {YARN} --mscale-all-dim 0.5", "llama", []),
        slow(f"{LATENT} --q-lora-rank 8 --norm-epsilon 1e-6 --no-rope-freq 2", "deepseek_v3", []),
        slow(f"{FAMILIES['qwen3']} --rotary-interleaved --add-qkv-bias", "qwen3", ["zeros"]),
        slow(f"{FAMILIES['gpt2']} --num-query-groups 2 --disable-bias-linear", "gpt2", ["zeros", "copy"]),
        slow(
            f"{FAMILIES['gpt2']} --apply-query-key-layer-scaling",
            "gpt2",
            [],
        ),
        slow("--normalization RMSNorm --quick-geglu --disable-bias-linear", "llama", []),
        slow(f"{FAMILIES['llama']} --disable-bias-linear --hidden-size 32", "mistral", []),
    ],
)
def test_settings_that_change_no_tensor_name(train, tmp_path, flags, model_type, notes):
    result = save_checkpoint(train, tmp_path / "run", flags, inspect=logits_in_training)
    exported = export(tmp_path / "run", tmp_path / "out")
    assert exported.agreement.difference < 1e-4
    assert distance(tmp_path / "out", result.values[0]) < 1e-4
    assert config_of(tmp_path / "out")["model_type"] == model_type
    about_weights = [note for note in exported.notes if "no tokenizer" not in note]
    assert all(word in note for word, note in zip(notes, about_weights, strict=True))


def as_stock_megatron_with_a_key_for_each_shard():
    """No edit and no record of one, in the key layout that Megatron calls `singleton_local_shards`."""
    from megatron_ext.compat import prepare_megatron

    prepare_megatron()
    from megatron.training import checkpointing

    from megatron_ext.training import configure

    randomise_vectors()
    configure.put_edit = lambda *_: None
    build = checkpointing._build_sharded_state_dict_metadata
    checkpointing._build_sharded_state_dict_metadata = lambda *args, **kwargs: {
        **build(*args, **kwargs),
        "singleton_local_shards": True,
    }


def test_a_stock_checkpoint_with_prediction_layers_and_unstacked_keys(train, tmp_path):
    flags = FAMILIES["qwen3_moe"], "--mtp-num-layers 1 --moe-layer-freq [0,1]"
    save_checkpoint(train, tmp_path / "run", *flags, before=as_stock_megatron_with_a_key_for_each_shard)
    index = (tmp_path / "run/iter_0000001/.metadata").read_bytes()
    assert b"layers.1.mlp.experts.experts.3.linear_fc1.weight_v" in index
    exported = export(tmp_path / "run", tmp_path / "out")
    assert exported.edit.is_none and exported.agreement.difference < 1e-4
    assert "multi-token" in exported.notes[0]


def test_verification_names_the_first_layer_that_diverges(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_ext.convert.to_hf.attach_edit", lambda *_: None)
    with pytest.raises(DirgeoError, match=r"first diverge in layer 1 \(from 0\)"):
        export(checkpoint, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [checkpoint]


@pytest.mark.slow
def test_a_checkpoint_of_the_zero_engine(train, tmp_path):
    (tmp_path / "zero.json").write_text('{"zero_optimization": {"stage": 3}}')
    flags = ("--dirgeo-site value-full --deepspeed --deepspeed_config", tmp_path / "zero.json")
    save_checkpoint(train, tmp_path / "run", FAMILIES["llama"], *flags, ranks=2, before=None)
    exported = export(tmp_path / "run", tmp_path / "out")
    assert exported.agreement.difference < 1e-4
    assert len(exported.notes) == 1
