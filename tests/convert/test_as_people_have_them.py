"""Models in the forms in which they are published and saved: each is imported whole, or refused by name."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from megatron_ext import DirgeoError, Edit
from megatron_ext.analysis.evaluation.run import evaluate_models
from megatron_ext.convert import import_model
from megatron_ext.hf import attach_edit, load_model
from tests.convert.conversions import (
    EXPERTS,
    PLAIN,
    SIGMOID,
    ForkedVerifier,
    assert_same_weights,
    config_of,
    export,
    save_checkpoint,
    weights_in,
)
from tests.support.hf_models import save_tiny_model, tiny_model, tokens


def rewrite(folder, weights=None, **config):
    if weights is not None:
        save_file({name: x.clone() for name, x in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config_of(folder) | config))


def round_trip(source, verify=False):
    """Return the import's notes, and the tensors of its export."""
    imported = import_model(source, source.parent / "run", verify=verify and ForkedVerifier(), overwrite=True)
    export(source.parent / "run", source.parent / "back", verify=False, overwrite=True)
    return " ".join(imported.notes), weights_in(source.parent / "back")


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "qwen3_moe", "glm4_moe", "deepseek_v3"])
def test_the_state_dict_of_a_compiled_model_with_fused_experts(tmp_path, family):
    model = save_tiny_model(source := tmp_path / "source", family)
    usual = weights_in(source)
    compiled = {
        f"_orig_mod.{name}".replace(".1.", ".1._orig_mod."): x for name, x in model.state_dict().items()
    }
    assert any(name.endswith("experts.gate_up_proj") for name in compiled)
    rewrite(source, compiled)
    assert_same_weights(usual, round_trip(source, verify=family == "mixtral")[1])
    assert torch.equal(load_model(source)(tokens()).logits, model(tokens()).logits)


def test_prediction_layers_are_known_by_their_tensors(tmp_path):
    save_tiny_model(source := tmp_path / "source", "deepseek_v3")
    usual = weights_in(source)
    extra = {
        name.replace(".2.", ".3.", 1): x for name, x in usual.items() if name.startswith("model.layers.2.")
    }
    rewrite(source, usual | extra, num_nextn_predict_layers=1)  # a real layer, which the config miscounts
    for use in round_trip, load_model:
        with pytest.raises(DirgeoError, match=r"model\.layers\.3\..*num_hidden_layers"):
            use(source)
    marks = {"model.layers.3.eh_proj.weight": torch.ones(2), "mtp.fc.weight": torch.ones(2)}
    rewrite(source, usual | extra | marks, num_nextn_predict_layers=0)
    notes, back = round_trip(source)
    assert "multi-token" in notes
    assert_same_weights(usual, back)
    load_model(source)


@pytest.mark.parametrize(
    ("family", "alias"), [("deepseek_v3", "kimi_k2"), ("gpt2", "gpt-sw3"), ("llama", "internlm3")]
)
@torch.no_grad()
def test_a_model_type_that_is_another_name_for_a_known_one(tmp_path, family, alias):
    changes = {"scale_attn_by_inverse_layer_idx": False} if family == "gpt2" else {}
    model = save_tiny_model(source := tmp_path / "source", family, **changes)
    rewrite(source, model_type=alias, auto_map={"AutoConfig": "own_code.Config"})
    notes, back = round_trip(source, verify=alias == "internlm3")
    assert f"model type {alias} is read as" in notes
    assert_same_weights(weights_in(source), back)
    assert torch.equal(load_model(source)(tokens()).logits, model(tokens()).logits)


def test_an_alias_with_its_own_tensor_names(tmp_path, private_code_cache):
    sizes = {"hidden_size": 24, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 6}
    config = transformers.AutoConfig.for_model(
        "exaone", **sizes, num_key_value_heads=2, head_dim=4, vocab_size=400
    )
    (model := transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(
        source := tmp_path / "source"
    )
    assert weights_in(source).keys().isdisjoint({"model.norm.weight"})
    assert_same_weights(model.state_dict(), round_trip(source)[1])
    attach_edit(source, Edit("value-full", 1, 1))
    edited = transformers.AutoModelForCausalLM.from_pretrained(source, trust_remote_code=True)
    torch.testing.assert_close(edited(tokens()).logits, model(tokens()).logits)


def test_a_stale_config_gives_way_to_the_tensors(tmp_path):
    save_tiny_model(source := tmp_path / "source", "qwen2", vocab_size=260)
    rewrite(source, vocab_size=250, tie_word_embeddings=True)
    notes, back = round_trip(source, verify=True)
    assert "260 rows" in notes and "tie_word_embeddings" in notes
    assert_same_weights(weights_in(source), back)


def in_fp8(weights, block):
    """Quantize each projection block by block. Also return what the result stands for."""
    stored, meant = dict(weights), dict(weights)
    for name in (name for name in weights if "proj" in name and weights[name].dim() > 1):
        whole = weights[name].float()
        values, wide = torch.empty_like(whole), torch.empty_like(whole)
        scales = torch.empty(
            *whole.shape[:-2], -(-whole.size(-2) // block[0]), -(-whole.size(-1) // block[1])
        )
        for row in range(scales.size(-2)):
            for column in range(scales.size(-1)):
                place = (
                    ...,
                    slice(row * block[0], (row + 1) * block[0]),
                    slice(column * block[1], (column + 1) * block[1]),
                )
                scales[..., row, column] = scale = whole[place].abs().amax((-2, -1)) / 448
                values[place] = (whole[place] / scale[..., None, None]).to(torch.float8_e4m3fn).float()
                wide[place] = values[place] * scale[..., None, None]
        stored |= {name: values.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        meant[name] = wide.to(weights[name].dtype)
    return stored, meant


def fp8_key(block):
    return {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}}


@pytest.mark.parametrize("fused", [False, True])
def test_fp8_in_blocks_whose_last_ones_are_short(tmp_path, fused):
    model, source = tiny_model("deepseek_v3").bfloat16(), tmp_path / "source"
    model.save_pretrained(source, save_original_format=not fused)
    stored, meant = in_fp8(weights_in(source), block := [5, 16])
    rewrite(source, meant)
    wanted = round_trip(source)[1]
    rewrite(source, stored, **fp8_key(block))
    notes, back = round_trip(source, verify=True)
    assert "FP8" in notes and "quantization_config" not in config_of(tmp_path / "back")
    assert_same_weights(wanted, back)
    for key, message in [(fp8_key([4, 4]), "weight_block_size"), (fp8_key(None), "only block-wise FP8")]:
        rewrite(source, **key)
        with pytest.raises(DirgeoError, match=message):
            round_trip(source)


def test_fp8_is_read_as_transformers_reads_whole_blocks(tmp_path):
    save_tiny_model(source := tmp_path / "source")
    rewrite(source, in_fp8(weights_in(source), [8, 8])[0], **fp8_key([8, 8]))
    assert_same_weights(load_model(source).state_dict(), round_trip(source)[1])


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("model.layers.0.mlp.up_proj.weight_scale_inv", "quantization_config"),
        ("model.layers.0.mlp.up_proj.lora_A.weight", "merge_and_unload"),
        ("model.layers.0.self_attn.q_proj.bias", "describes another model"),
        ("score.weight", "another head"),
    ],
)
def test_no_command_leaves_a_tensor_unread(tmp_path, name, remedy):
    save_tiny_model(source := tmp_path / "source", "qwen3")
    rewrite(source, weights_in(source) | {name: torch.ones(1, 1)})
    # The task does not exist, so the model is refused before any scoring.
    for use in round_trip, load_model, lambda folder: evaluate_models([folder], ["no such task"]):
        with pytest.raises(DirgeoError, match=f"{name}.*{remedy}"):
            use(source)


def test_a_task_with_a_token_that_has_no_row_is_refused(tmp_path):
    save_tiny_model(tmp_path / "model")
    (tokenizer := transformers.AutoTokenizer.from_pretrained(tmp_path / "model")).add_tokens(["<turn>"])
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "chat.jsonl").write_text(json.dumps({"context": "a <turn>", "continuation": "b"}))
    with pytest.raises(DirgeoError, match="added token <turn>"):
        evaluate_models([tmp_path / "model"], [tmp_path / "chat.jsonl"])


def flags_of(source, out):
    return " ".join(import_model(source, out, verify=False, overwrite=True).flags)


@pytest.mark.parametrize(
    ("family", "keys", "flags"),
    [
        (
            "mixtral",
            {"router_aux_loss_coef": 0.02, "router_jitter_noise": 0.1, "initializer_range": 0.01},
            "--init-method-std 0.01 --moe-aux-loss-coeff 0.02 --moe-input-jitter-eps 0.1",
        ),
        ("qwen3_moe", {"router_aux_loss_coef": 0.003}, "--moe-aux-loss-coeff 0.003"),
        (
            "deepseek_v3",
            {"aux_loss_alpha": 0.001, "seq_aux": True},
            "--moe-aux-loss-coeff 0.001 --moe-router-load-balancing-type seq_aux_loss",
        ),
    ],
)
def test_a_models_training_settings_come_back(tmp_path, family, keys, flags):
    save_tiny_model(tmp_path / "source", family, **keys)
    assert flags in flags_of(tmp_path / "source", tmp_path / "run")
    export(tmp_path / "run", tmp_path / "back", verify=False)
    assert family == "deepseek_v3" or keys.items() <= config_of(tmp_path / "back").items()
    assert flags in flags_of(tmp_path / "back", tmp_path / "run")


@pytest.mark.parametrize(
    ("model", "flags", "coefficient"),
    [
        (
            EXPERTS,
            "--moe-aux-loss-coeff 0.25 0.5 --moe-router-load-balancing-type aux_loss seq_aux_loss",
            0.75,
        ),
        (f"{EXPERTS} --hidden-dropout 0.1", "--moe-z-loss-coeff 0.001", 0),
        (SIGMOID, "--moe-router-bias-update-rate 0.05", None),
    ],
)
def test_a_runs_training_settings_come_back(train, tmp_path, model, flags, coefficient):
    save_checkpoint(train, tmp_path / "run", PLAIN, model, flags)
    export(tmp_path / "run", out := tmp_path / "out", verify=False)
    assert config_of(out).get("router_aux_loss_coef") == coefficient
    again = flags_of(out, tmp_path / "again")
    assert flags in again and ("--hidden-dropout 0.1" in again) == ("dropout" in model)
    if coefficient:  # the user changes it
        rewrite(out, router_aux_loss_coef=0.125)
        assert "--moe-aux-loss-coeff 0.125 --padded" in flags_of(out, tmp_path / "again")


@pytest.mark.parametrize(
    ("family", "edit"),
    [
        ("qwen3_5_moe", Edit("none")),
        pytest.param("qwen3_5", Edit(["value-full", "residual-attn"]), marks=pytest.mark.slow),
    ],
)
def test_qwen3_5_as_published_is_imported_without_its_vision_tower(tmp_path, family, edit):
    text, source = tiny_model(f"{family}_text").bfloat16(), tmp_path / "source"
    vision = {"depth": 1, "hidden_size": 8, "num_heads": 2, "intermediate_size": 8, "out_hidden_size": 24}
    config = transformers.AutoConfig.for_model(family, text_config=text.config, vision_config=vision)
    whole = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    for parameter in (x for name, x in whole.named_parameters() if name.endswith("A_log")):
        parameter.data = parameter.data.float() / 3  # published in float32, which nothing may round
    whole.save_pretrained(source, save_original_format=False)
    attach_edit(source, edit)
    notes, weights = round_trip(source, verify=True)
    assert "vision tower is left out" in notes and "is read as" not in notes
    name = "layers.0.linear_attn.A_log"
    assert torch.equal(weights[f"model.{name}"], weights_in(source)[f"model.language_model.{name}"])
    first, back = (load_model(x, torch.float32)(tokens()).logits for x in (source, tmp_path / "back"))
    assert torch.equal(first, back)
