"""A setting is mapped exactly or refused by name, whether or not the export is verified."""

import pytest
import torch
import yaml

from megatron_ext.convert import import_model
from megatron_ext.errors import DirgeoError
from tests.convert.conversions import (
    LAST,
    ForkedVerifier,
    change_arguments,
    config_of,
    export,
    rename_keys,
    weights_in,
)

EXPERTS = {"num_experts": 4, "add_bias_linear": False, "add_qkv_bias": False}


@pytest.mark.parametrize(
    "changes",
    [
        {"spec": ["my_package", "my_spec"]},
        {"position_embedding_type": "mrope"},
        {"use_legacy_models": True},
        {"window_size": (4, 4)},
        {"moe_expert_capacity_factor": 1.0, **EXPERTS},
        {"moe_router_enable_expert_bias": True, "moe_router_load_balancing_type": ["sinkhorn"], **EXPERTS},
        {"use_transformer_engine_op_fuser": True, "swiglu": False, "quick_geglu": True, **EXPERTS},
        {"moe_mlp_glu_interleave_size": 4, **EXPERTS},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_setting_with_no_equivalent_is_named(checkpoint, tmp_path, changes):
    change_arguments(checkpoint / LAST, **changes)
    with pytest.raises(DirgeoError, match=next(iter(changes)).replace("_", ".")):
        export(checkpoint, tmp_path / "out", verify=False)


def change_model_config(folder, **changes):
    config = yaml.load((folder / "run_config.yaml").read_text(), yaml.CSafeLoader)
    config["model"]["transformer"] |= changes
    (folder / "run_config.yaml").write_text(yaml.dump(config, Dumper=yaml.CSafeDumper))


@pytest.mark.parametrize(
    ("name", "value"),
    [("residual_gain", 2.0), ("activation_func", {"_target_": "mine.relu3"})],
)
def test_what_a_script_or_a_fork_put_in_the_model_config_is_named(checkpoint, tmp_path, name, value):
    change_model_config(checkpoint / LAST, **{name: value})
    with pytest.raises(DirgeoError, match=name):
        export(checkpoint, tmp_path / "out", verify=False)


def test_a_softmax_scale_that_a_script_set_is_exported_and_has_flags_in_an_import(checkpoint, tmp_path):
    change_model_config(checkpoint / LAST, softmax_scale=0.5)
    assert export(checkpoint, tmp_path / "out").family == "Megatron GPT"
    assert config_of(tmp_path / "out")["softmax_scale"] == 0.5
    flags = import_model(tmp_path / "out", tmp_path / "again", verify=ForkedVerifier()).flags
    assert "--mup-base-head-dim 64.0" in " ".join(flags)


def test_the_model_config_overrules_the_arguments(checkpoint, tmp_path):
    gelu = {"_target_": "torch._C._nn.gelu"}
    change_model_config(checkpoint / LAST, layernorm_epsilon=0.5, activation_func=gelu)
    export(checkpoint, tmp_path / "out")
    config = config_of(tmp_path / "out")
    assert (config["rms_norm_eps"], config["hidden_act"]) == (0.5, "gelu_new")


def test_unknown_arguments_are_refused_and_ignored_ones_reported(checkpoint, tmp_path):
    change_arguments(checkpoint / LAST, my_gain=2.0, my_switch=False, spec=["my_package", "my_spec"])
    for ignored, remedy in ([], "spec my_gain"), (["spec"], "my_gain"):
        with pytest.raises(DirgeoError, match=rf"--ignore-setting {remedy}\.$"):
            export(checkpoint, tmp_path / "out", ignore_settings=ignored, verify=False)
    ignored = ["spec", "my_gain"]
    notes = " ".join(export(checkpoint, tmp_path / "out", ignore_settings=ignored, verify=False).notes)
    assert "my_gain" in notes and "my_switch" not in notes and "as if spec" in notes
    assert "my_gain" in (tmp_path / "out/README.md").read_text()


def test_an_old_checkpoint_from_gpus_with_zero_centred_norms(checkpoint, tmp_path):
    export(checkpoint, tmp_path / "plain", verify=False)
    on_gpus = {
        "transformer_impl": "transformer_engine",
        "fp8": "hybrid",
        "bf16": True,
        "tp_comm_overlap": True,
        "context_parallel_size": 4,
        "cuda_graph_impl": "transformer_engine",
        "apply_rope_fusion": True,
        "recompute_granularity": "selective",
        "fp8_param_gather": True,
        "attention_dropout": 0.1,
    }
    old = {"norm_epsilon": 0.25, "apply_layernorm_1p": True}
    change_arguments(
        checkpoint / LAST, drop=["layernorm_epsilon", "layernorm_zero_centered_gamma"], **old, **on_gpus
    )
    exported = export(checkpoint, tmp_path / "out", dtype=torch.bfloat16)
    assert exported.agreement.difference < 1e-4 and not exported.edit.is_none
    assert config_of(tmp_path / "out")["rms_norm_eps"] == 0.25
    plain, centred = (weights_in(tmp_path / name)["model.norm.weight"] for name in ("plain", "out"))
    assert torch.equal(centred, plain.bfloat16().float() + 1)


def test_a_missing_argument_gets_no_default(checkpoint, tmp_path):
    change_arguments(checkpoint / LAST, drop=["layernorm_epsilon"])
    with pytest.raises(DirgeoError, match="lack layernorm_epsilon"):
        export(checkpoint, tmp_path / "out", verify=False)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "optimizer.state.exp_avg_sq.decoder.final",
            "decoder.extra",
            "has tensors that no .* such as decoder.extra_layernorm",
        ),
        (
            "linear_proj.bias",
            "linear_proj.shift",
            "lacks the tensor decoder.layers.self_attention.linear_proj.b",
        ),
    ],
)
def test_an_unknown_or_missing_tensor_is_named(checkpoint, tmp_path, old, new, message):
    rename_keys(checkpoint / LAST, old, new)
    with pytest.raises(DirgeoError, match=message):
        export(checkpoint, tmp_path / "out", verify=False)


def test_tensors_that_contradict_the_arguments_are_named(checkpoint, tmp_path):
    change_arguments(checkpoint / LAST, num_layers=1, dirgeo_edit=None)
    with pytest.raises(DirgeoError, match=r"layer_norm_weight is torch.float32 of shape \(2, 24\)"):
        export(checkpoint, tmp_path / "out", verify=False)


@pytest.mark.parametrize(
    ("variant", "changes", "obstacle"),
    [("gdn2", {}, "variant gdn2"), ("dsa", {}, "variant dsa"), ("gdn", {"swiglu": False}, "Pass --swiglu")],
)
def test_a_hybrid_that_transformers_cannot_compute_is_refused(
    checkpoint, tmp_path, variant, changes, obstacle
):
    hybrid = {"experimental_attention_variant": variant, "linear_attention_freq": 2, "activation_func": None}
    change_arguments(checkpoint / LAST, **hybrid, **changes)
    with pytest.raises(DirgeoError, match=obstacle):
        export(checkpoint, tmp_path / "out", verify=False)
