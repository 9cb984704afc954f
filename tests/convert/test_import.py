"""An import trains in Megatron as the model that it was, and comes back unchanged."""

import json
import shlex

import pytest
import torch
import transformers
from safetensors.torch import save_file

from megatron_ext.cli.main import main
from megatron_ext.convert import import_model
from megatron_ext.errors import DirgeoError
from megatron_ext.geometry.edit import Edit
from megatron_ext.hf import attach_edit, load_model, read_config
from tests.convert.conversions import (
    IMPORTED_RUN,
    ForkedVerifier,
    assert_same_weights,
    config_of,
    distance,
    export,
    logits_in_training,
    weights_in,
)
from tests.support.hf_models import HYBRIDS, save_tiny_model, tiny_model
from tests.support.on_te.releases import CI_RELEASE

LLAMA3 = {"rope_type": "llama3", "rope_theta": 500000.0, "factor": 32.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 8}
BETAS = {**YARN, "original_max_position_embeddings": 64, "beta_fast": 1.0, "beta_slow": 0.5}
# Changes to the tiny models of tests.support.hf_models.
IMPORTABLE = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": False, "layer_norm_epsilon": 1e-2},
    "gpt_neox": {"use_parallel_residual": False},
    "llama": {"rope_parameters": LLAMA3, "max_position_embeddings": 16384},
    "mistral": {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0}},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "qwen3_moe": {"mlp_only_layers": [1]},
    "mixtral": {},
    "qwen2_moe": {"rope_parameters": {**YARN, "attention_factor": 1.25, "truncate": False, "beta_fast": 2.0}},
    "deepseek_v3": {"rope_parameters": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.5}},
    "glm4_moe": {},
    "arcee": {"rope_parameters": YARN},
    "nemotron": {},
    "smollm3": {},
    "gpt_oss": {"swiglu_limit": 7.0},
    "deepseek_v2": {"rope_parameters": {**YARN, "mscale": 0.7, "mscale_all_dim": 0.7}},
    "megatron_gpt": {"learned_positions": False},
    **{family: {} for family in HYBRIDS},
}


@pytest.fixture
def train_import(train, monkeypatch):
    """Launch with the flags that the import printed, and no other flag for the model."""
    monkeypatch.setattr("tests.support.training.TINY", f"{IMPORTED_RUN} --dirgeo-change tokenizer")
    return lambda out, *flags, **options: train((out / "flags.txt").read_text(), *flags, **options)


def saved_model(folder, family, **changes):
    tiny_model(family, **IMPORTABLE.get(family, {}) | changes).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", IMPORTABLE)
def test_a_round_trip_changes_nothing(tmp_path, family):
    source = saved_model(tmp_path / "source", family)
    import_model(source, tmp_path / "run", verify=False)
    export(tmp_path / "run", tmp_path / "back", verify=False)
    assert_same_weights(weights_in(source), weights_in(tmp_path / "back"))
    assert config_of(tmp_path / "back")["model_type"] == family
    ids = torch.arange(40)[None]
    assert torch.equal(load_model(source)(ids).logits, load_model(tmp_path / "back")(ids).logits)


def test_learned_positions_beside_rotary_ones_are_refused(tmp_path):
    source = saved_model(tmp_path / "source", "megatron_gpt", learned_positions=True)
    with pytest.raises(DirgeoError, match="learned_positions=True"):
        import_model(source, tmp_path / "run", verify=False)


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name == "qwen3_moe" else pytest.mark.slow) for name in IMPORTABLE],
)
def test_the_printed_flags_build_the_model(train_import, tmp_path, family):
    source = saved_model(tmp_path / "source", family)
    assert import_model(source, tmp_path / "a run", verify=ForkedVerifier()).agreement.difference < 1e-4
    # One local rank cannot train experts with biases. Transformer Engine also asks for its extra state.
    te = CI_RELEASE if family in ("gpt_oss", "qwen3_next") else None
    flags = "--dirgeo-site none" + " --dist-ckpt-strictness raise_all" * bool(te)
    result = train_import(tmp_path / "a run", flags, inspect=logits_in_training, te=te)
    assert distance(source, result.values[0]) < 1e-4


@pytest.mark.parametrize(
    "changes",
    [
        {"q_lora_rank": None, "rope_interleave": False, "rms_norm_eps": 1e-2, "rope_parameters": BETAS},
        pytest.param({"rope_interleave": False, "n_shared_experts": 0}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_other_forms_of_deepseek(train_import, tmp_path, changes):
    source = saved_model(tmp_path / "source", "deepseek_v3", **changes)
    assert import_model(source, tmp_path / "run", verify=ForkedVerifier()).agreement.difference < 1e-4
    flags = "--dirgeo-site none --save-interval 1 --save", tmp_path / "on"
    result = train_import(tmp_path / "run", *flags, inspect=logits_in_training)
    export(tmp_path / "on", tmp_path / "back", verify=False)
    assert max(distance(folder, result.values[0]) for folder in (source, tmp_path / "back")) < 1e-4
    assert config_of(tmp_path / "back")["q_lora_rank"] == changes.get("q_lora_rank", 12)


def test_a_published_deepseek_keeps_its_dtypes_and_loses_its_prediction_layer(tmp_path):
    source = saved_model(tmp_path / "source", "deepseek_v3", rms_norm_eps=1e-5)
    weights = {name: x if "e_score" in name else x.bfloat16() for name, x in weights_in(source).items()}
    save_file({**weights, "model.layers.3.eh_proj.weight": torch.ones(2)}, source / "model.safetensors")
    imported = import_model(source, tmp_path / "run", verify=ForkedVerifier())
    assert imported.agreement.difference < 1e-4 and "multi-token" in imported.notes[0]
    assert export(tmp_path / "run", tmp_path / "back").dtype == "bfloat16"
    assert_same_weights(weights, weights_in(tmp_path / "back"))


def test_an_edited_model_goes_on_with_its_edit_under_tensor_parallelism(train_import, tmp_path, capsys):
    source, run = tmp_path / "source", tmp_path / "a run"
    save_tiny_model(source, "llama", mlp_bias=False, attention_dropout=0.1)
    attach_edit(source, edit := Edit("value-exclude-self", scope="joint", layers="1:"))
    assert main(["import", str(source), str(run), "--no-verify"]) == 0
    printed = capsys.readouterr()
    assert printed.out.endswith((run / "flags.txt").read_text()) and "zeros" in printed.err
    flags = "--tensor-model-parallel-size 2 --save-interval 1 --save", tmp_path / "further"
    result = train_import(run, *flags, ranks=2, inspect=logits_in_training)
    assert distance(source, result.values[0]) < 1e-4
    export(tmp_path / "further", tmp_path / "back", verify=False)
    assert read_config(tmp_path / "back")[1] == edit
    assert distance(tmp_path / "back", result.values[0]) < 1e-4


def with_the_keys_of_transformer_engine():
    """Its norms keep extra state, and before experts it has no other name for `pre_mlp_layernorm`."""
    from megatron.training.models.gpt import GPTModelBuilder

    class Norm(torch.nn.RMSNorm):
        def get_extra_state(self):
            return torch.empty(0, dtype=torch.uint8)

        def set_extra_state(self, state):
            assert state is None or state.numel() == 0

    build = GPTModelBuilder.build_model

    def build_like_transformer_engine(*args, **kwargs):
        model = build(*args, **kwargs)
        for name, module in model.named_modules():
            if name.endswith(("q_layernorm", "k_layernorm", "final_layernorm", "pre_mlp_layernorm")):
                module.__class__ = Norm
        for layer in model.decoder.layers:
            layer.submodules_config.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)
        return model

    GPTModelBuilder.build_model = build_like_transformer_engine


def test_an_import_has_the_keys_that_transformer_engine_asks_for(train_import, tmp_path):
    source = saved_model(tmp_path / "source", "qwen3_moe", mlp_only_layers=[], norm_topk_prob=True)
    import_model(source, tmp_path / "run", verify=False)
    flags = (
        "--dirgeo-site none --dist-ckpt-strictness raise_all --save-interval 1 --save",
        tmp_path / "further",
    )
    options = {"before": with_the_keys_of_transformer_engine, "inspect": logits_in_training}
    result = train_import(tmp_path / "run", *flags, **options)
    assert distance(source, result.values[0]) < 1e-4
    export(tmp_path / "further", tmp_path / "back", verify=False)
    assert_same_weights(weights_in(source), weights_in(tmp_path / "back"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "ranks"),
    [
        ("--pipeline-model-parallel-size 3", 3),
        ("--expert-model-parallel-size 2", 2),
        ("--tensor-model-parallel-size 2 --sequence-parallel", 2),
    ],
)
def test_an_import_loads_under_any_layout(train_import, tmp_path, layout, ranks):
    source = saved_model(tmp_path / "source", "qwen3_moe", tie_word_embeddings=True)
    import_model(source, tmp_path / "run", verify=False)
    flags = (
        f"--dirgeo-site value-full --global-batch-size 4 {layout} --save-interval 1 --save",
        tmp_path / "on",
    )
    train_import(tmp_path / "run", *flags, ranks=ranks)
    export(tmp_path / "on", tmp_path / "back", verify=False)
    assert_same_weights(weights_in(source), weights_in(tmp_path / "back"))


def test_old_files_in_several_shards(tmp_path, monkeypatch, capsys):
    source = saved_model(tmp_path / "source", "gpt2")
    weights = weights_in(source)
    old = {name.removeprefix("transformer."): tensor for name, tensor in weights.items()}
    old |= {"lm_head.weight": old["wte.weight"], "h.0.attn.bias": torch.ones(4, 4, dtype=torch.bool)}
    (source / "model.safetensors").unlink()
    torch.save(old, source / "pytorch_model.bin")
    monkeypatch.setattr("megatron_ext.convert.megatron.shard_writer.SHARD_BYTES", 20_000)
    assert main(["import", str(source), str(tmp_path / "run"), "--no-verify", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["flags"] == shlex.split(
        (tmp_path / "run/flags.txt").read_text()
    )
    assert len(list((tmp_path / "run/release").glob("*.distcp"))) > 3
    export(tmp_path / "run", tmp_path / "back", verify=False)
    assert_same_weights(weights, weights_in(tmp_path / "back"))


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("gpt_neox", {"use_parallel_residual": True}, "use_parallel_residual"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "relu"}, "activation='relu'"),
        ("llama", {"rope_parameters": {**LLAMA3, "high_freq_factor": 8.0}}, "high_freq_factor"),
        ("qwen2", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}}, "dynamic"),
        ("glm4_moe", {"rope_parameters": YARN}, "partial_rotary_factor"),
        ("glm4_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("deepseek_v3", {"topk_group": 3}, "topk_group"),
        ("deepseek_v3", {"rope_parameters": {**YARN, "truncate": False}}, "truncate"),
        ("deepseek_v3", {"attention_bias": True}, "attention_bias"),
        ("deepseek_v2", {"topk_group": 2}, "topk_group"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("mixtral", {"num_experts_per_tok": 1}, "num_experts_per_tok"),
        ("qwen3_moe", {"attention_bias": True}, "attention_bias"),
        ("gemma3_text", {}, "gemma3_text"),
    ],
)
def test_what_megatron_cannot_compute_is_named(tmp_path, family, changes, named):
    with pytest.raises(DirgeoError, match=named):
        import_model(saved_model(tmp_path / "source", family, **changes), tmp_path / "run", verify=False)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("score.weight", torch.ones(2), r"not load \(1 in all\), such as model\.score\.weight"),
        ("model.norm.weight", None, r"model\.norm\.weight .* is missing"),
        ("model.norm.weight", torch.ones(3), r"of shape \(3,\)"),
        ("model.layers.3.input_layernorm.weight", torch.ones(24), "num_hidden_layers"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_named(tmp_path, name, tensor, message):
    source = saved_model(tmp_path / "source", "qwen2")
    weights = {
        key: value.clone()
        for key, value in (weights_in(source) | {name: tensor}).items()
        if value is not None
    }
    save_file(weights, source / "model.safetensors")
    with pytest.raises(DirgeoError, match=message):
        import_model(source, tmp_path / "run", verify=False)


PROSE = (
    "The river rises in the hills north of the town, and for most of the year it is shallow enough to "
    "wade across. In spring, when the snow melts, it floods the fields and closes the old road."
)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_a_published_model_has_its_loss_in_megatron_and_comes_back_identical(train_import, tmp_path, name):
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(PROSE)

    def loss_in_megatron(context):
        tokens = torch.tensor([ids])
        with torch.no_grad():
            positions = torch.arange(len(ids) - 1)[None]
            return (
                context.model[0].eval()(tokens[:, :-1], positions, None, labels=tokens[:, 1:]).mean().item()
            )

    imported = import_model(name, tmp_path / "run", verify=ForkedVerifier())
    result = train_import(tmp_path / "run", "--dirgeo-site none --optimizer sgd", inspect=loss_in_megatron)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    loss = model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()
    print(f"{name}: loss {loss:.6f}, in Megatron {result.values[0]:.6f}; {imported.agreement}")
    assert result.values[0] == pytest.approx(loss, abs=1e-4)

    export(tmp_path / "run", tmp_path / "back", verify=False)
    assert_same_weights(load_model(name).state_dict(), load_model(tmp_path / "back").state_dict())
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "back").encode(PROSE) == ids
