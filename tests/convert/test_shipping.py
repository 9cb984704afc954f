"""From either backend and any layout, an export alone gives the run's loss, and imports to the run's tensors.

Transformer Engine (TE) is its real Python over the stand-in for its binary.
"""

import pytest
import torch
from safetensors.torch import save_file

from megatron_ext.convert import import_model
from tests.convert.conversions import (
    DELTA_NET,
    EXPERTS,
    FAMILIES,
    LATENT,
    PATTERN,
    PLAIN,
    SIGMOID,
    ForkedVerifier,
    export,
    has_biased_experts,
    save_checkpoint,
    weights_in,
)
from tests.convert.shipping import largest_error, losses_alone, losses_in_training, there_and_back
from tests.support.layouts import SP
from tests.support.on_te.releases import CI_RELEASE

EDIT = "--dirgeo-site value-full residual-attn residual-mlp --vocab-size 96"  # which needs no padding
EP = "--expert-model-parallel-size 2"
SEQUENTIAL = "--no-moe-grouped-gemm"
MODELS = {
    **{name: FAMILIES[name] for name in ("arcee", "nemotron", "smollm3")},
    **{name: FAMILIES[name] for name in ("mixtral", "qwen2_moe", "glm4_moe", "deepseek_v3")},
    **{name: FAMILIES[name] for name in ("deepseek_v2", "gpt_oss", "megatron_gpt")},
    **{name: FAMILIES[name] for name in ("qwen3_5_text", "qwen3_next")},
    "delta nets alone": f"{FAMILIES['qwen3_5_text']} --linear-attention-freq [1,1] "
    "--dirgeo-site residual-attn",
    "a pattern": f"{PLAIN} {PATTERN} G-*- --qk-layernorm --attention-output-gate "
    "--dirgeo-site value-full residual-attn",
    "a pattern with experts": f"{PLAIN} {EXPERTS} {PATTERN} *EG-*E --window-size 3,0 --qk-l2-norm "
    "--window-attn-skip-freq 5 --no-rope-freq [1,0,0,0,0,1] --use-mup --mup-base-hidden-size 16 "
    "--num-layers 6 --apply-layernorm-1p --dirgeo-site value-full residual-mlp --dirgeo-layers 2:",
    "another hybrid": f"{DELTA_NET} --swiglu --apply-layernorm-1p --window-size 5,0",
    "an ungated shared expert": f"{PLAIN} {EXPERTS} --moe-shared-expert-intermediate-size 20",
    "a query with a norm and no rank": f"{LATENT} {SIGMOID} --moe-shared-expert-intermediate-size 16",
    "a query with neither": f"{LATENT} --dirgeo-no-query-norm {EXPERTS} --moe-router-score-function sigmoid",
}
# Name -> flags, ranks, TE, and whether it needs experts.
LAYOUTS = {
    "local": ("", 1, None, False),
    "local, TP 2": (SP, 2, None, False),
    "local, EP 2": (EP, 2, None, True),
    "TE, TP 2, grouped": (SP, 2, CI_RELEASE, False),
    "TE, EP 2, grouped": (EP, 2, CI_RELEASE, True),
    "TE, EP 2, sequential": (f"{EP} {SEQUENTIAL}", 2, CI_RELEASE, True),
}
QUICK = {
    "a pattern": "local",
    "deepseek_v3": "TE, EP 2, grouped",
    "an ungated shared expert": "local",
    "a query with a norm and no rank": "local",
}


def layouts_of(model):
    has_experts, is_whole = "experts" in MODELS[model], has_biased_experts(MODELS[model])
    names = (name for name, (*_, of_experts) in LAYOUTS.items() if has_experts or not of_experts)
    return [name for name in names if not (is_whole and ("TP" in name or "sequential" in name))]


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param(QUICK.items(), id="quick"),
        *(
            pytest.param([(x, layout) for layout in layouts_of(x)], id=x, marks=pytest.mark.slow)
            for x in MODELS
        ),
    ],
)
def test_an_export_alone_has_the_loss_and_imports_to_the_same_tensors(train, tmp_path, monkeypatch, cases):
    expected = {}
    for number, (model, layout) in enumerate(cases):
        flags, ranks, te, _ = LAYOUTS[layout]
        (folder := tmp_path / f"{number} {model}, {layout}").mkdir()
        options = {"ranks": ranks, "te": te}
        expected[folder], _ = losses_in_training(train, folder, EDIT, MODELS[model], flags, **options)
        there_and_back(folder)
        with monkeypatch.context() as patch:
            patch.setattr("megatron_ext.convert.to_hf.attach_edit", lambda *_: None)
            export(folder / "run", folder / "stock", verify=False)

    measured = losses_alone([folder / name for folder in expected for name in ("export", "stock")], tmp_path)
    for folder, wanted in expected.items():
        error = largest_error(measured[folder / "export"], wanted)
        apart = (torch.tensor(measured[folder / "stock"]["whole"]) - wanted).abs().mean().item()
        print(f"{folder.name}: {error:.1e} at most for a token; unedited {apart:.1e} on average")
        assert error < 1e-4 and apart > 1e-2, (folder.name, error, apart)


def test_what_an_export_added_stays_once_it_has_been_trained(train, tmp_path):
    save_checkpoint(train, tmp_path / "run", MODELS["an ungated shared expert"], "--bf16")
    assert "The gate's weights are zeros" in export(tmp_path / "run", tmp_path / "out", verify=False).notes[0]
    assert (
        "--moe-shared-expert-gate" not in import_model(tmp_path / "out", tmp_path / "a", verify=False).flags
    )
    weights = {name: x.clone() for name, x in weights_in(tmp_path / "out").items()}
    weights["model.layers.1.mlp.shared_expert_gate.weight"][0, 3] = 0.5
    save_file(weights, tmp_path / "out/model.safetensors")
    imported = import_model(tmp_path / "out", tmp_path / "b", verify=ForkedVerifier())
    assert "--moe-shared-expert-gate" in imported.flags and "have been trained since" in imported.notes[0]
