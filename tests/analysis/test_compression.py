import copy
from collections import defaultdict
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from megatron_ext import Edit
from megatron_ext.analysis.compression.errors import isotropic_shares, measure_errors
from megatron_ext.hf import attach_edit, load_model, read_config
from megatron_ext.hf.layers import layers_of
from tests.analysis.workshop import lengths, lone_windows, passes
from tests.support.hf_models import WITHOUT_HYBRIDS, save_tiny_model, tiny_model

MAKE = "compression model --calibration text.jsonl --make"


def disturbed(model, size):
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter.data += size * torch.randn(parameter.shape, generator=generator)
    return model


@torch.no_grad()
def updates(model, index, ids):
    layer, seen = model.model.layers[index], {}
    with (
        layer.self_attn.register_forward_hook(lambda _, args, out: seen.update(attention=out[0][0])),
        layer.mlp.register_forward_hook(lambda _, args, out: seen.update(mlp=out[0])),
    ):
        model(ids)
    return seen | {"block": seen["attention"] + seen["mlp"]}


def errors_by_hand(baseline, compressed, index):
    """Of the baseline with that one layer swapped."""
    swapped, found = copy.deepcopy(baseline), defaultdict(list)
    swapped.model.layers[index].load_state_dict(compressed.model.layers[index].state_dict())
    for ids, positions in lone_windows(passes(baseline).text):
        theirs = updates(swapped, index, ids)
        for part, base in updates(baseline, index, ids).items():
            error = theirs[part] - base
            parallel, perp = lengths(error, base)
            for name, length in ("total", error.norm(dim=-1)), ("perp", perp), ("parallel", parallel):
                found[part, name].append((length / base.norm(dim=-1))[positions])
    return {key: torch.cat(pieces).mean().item() for key, pieces in found.items()}


def test_checkpoints_are_ranked_by_errors_that_match_a_swapped_layer(workshop):
    models = {"_$far$": disturbed(workshop.model, 0.1), "<near>": disturbed(workshop.model, 0.01)}
    for name, model in models.items():
        model.save_pretrained(name)
    result = workshop.result("compression model _$far$ <near> model")
    same, near, far = result["models"]
    assert [same["name"], near["name"], far["name"]] == ["model", "<near>", "_$far$"]
    assert same["perplexity"] == result["baseline"]
    assert (same["errors"]["block"]["total"]["mean"], same["errors"]["block"]["perp"]["pearson"]) == (0, None)
    assert far["perplexity"]["loss"] == pytest.approx(
        passes(models["_$far$"]).perplexity(models["_$far$"]).loss
    )
    expected = [errors_by_hand(workshop.model, models["_$far$"], index) for index in range(3)]
    for part, name in expected[0]:
        stored, curve = far["errors"][part][name], [layer[part, name] for layer in expected]
        assert stored["by_layer"] == pytest.approx(curve, rel=1e-4)
        assert stored["mean"] == pytest.approx(np.mean(curve), rel=1e-4)
        if name != "total":
            total = [layer[part, "total"] for layer in expected]
            assert stored["pearson"] == pytest.approx(np.corrcoef(curve, total)[0, 1], abs=1e-3)
            assert stored["spearman"] == pytest.approx(
                np.corrcoef(np.argsort(np.argsort([curve, total])))[0, 1]
            )
            assert stored["isotropic_mean"] == pytest.approx(
                np.mean(total) * isotropic_shares(24)[name], rel=1e-4
            )
    assert "&lt;near&gt;" in (workshop.folder / "out/report.html").read_text()


@pytest.mark.parametrize("family", WITHOUT_HYBRIDS)
def test_an_error_stays_in_the_layer_that_makes_it(family):
    baseline, compressed = tiny_model(family), tiny_model(family)
    layers_of(compressed)[1].mlp.load_state_dict(disturbed(layers_of(baseline)[1].mlp, 0.1).state_dict())
    errors = measure_errors(baseline, compressed, passes(baseline), "errors")
    wrong = {(part, index) for part in errors for index, error in errors[part].items() if error.total.mean}
    assert wrong == {("mlp", 1), ("block", 1)}


@pytest.mark.parametrize("width", [3, 24, 576])
def test_the_isotropic_control_is_what_random_directions_give(width):
    directions = torch.randn(500_000 // width, width, generator=torch.Generator().manual_seed(0))
    parallel = torch.nn.functional.normalize(directions.double()).abs()  # against each axis in turn
    perp = (1 - parallel**2).sqrt()
    assert isotropic_shares(width)["parallel"] == pytest.approx(parallel.mean().item(), rel=2e-3)
    assert 1 - isotropic_shares(width)["perp"] == pytest.approx(1 - perp.mean().item(), rel=2e-3)


def test_kept_models_carry_the_baselines_edit_and_compare_as_they_did(workshop, undrawn):
    attach_edit(workshop.folder / "model", Edit("value-exclude-self"))
    made = workshop.result(f"{MAKE} wanda-2of4 wanda-unstructured --keep-models kept")
    assert [model["method"] for model in made["models"]] == ["Wanda, 50%, unstructured", "Wanda, 50%, 2:4"]
    assert made["calibration"] == {"text": "text.jsonl", "windows": 5, "context": 16}
    assert read_config("kept/wanda-2of4")[1] == Edit("value-exclude-self")
    weight = load_model("kept/wanda-2of4").model.layers[2].mlp.up_proj.weight
    assert (weight.view(-1, 4) == 0).sum(1).unique().tolist() == [2]
    (again,) = workshop.result("compression model kept/wanda-2of4 --overwrite")["models"]
    assert (again["method"], again["errors"]) == (None, made["models"][1]["errors"])
    assert "would delete the input" in workshop.refusal(
        "compression model kept/wanda-2of4 --make wanda-2of4 --keep-models kept --overwrite"
    )


def test_unlike_models_are_refused(workshop):
    save_tiny_model("shallow", num_hidden_layers=2)
    assert "shallow has num_hidden_layers 2" in workshop.refusal("compression model shallow")
    workshop.model.config.quantization_config = {"quant_method": "home-made"}
    workshop.model.save_pretrained("odd")
    assert "quantized format of odd" in workshop.refusal("compression model odd")
    save_tiny_model("unedited")
    attach_edit(workshop.folder / "model", Edit("value-full"))
    assert "unedited has the edit none" in workshop.refusal("compression model unedited")


@pytest.mark.parametrize(
    ("family", "changes", "method", "message"),
    [
        ("gpt2", {}, "awq-4bit", "this model is gpt2"),
        ("qwen3_moe", {}, "wanda-2of4", "compresses only linear layers"),
        ("llama", {"intermediate_size": 12}, "wanda-4of8", "widths are multiples of 8"),
    ],
)
def test_a_method_that_does_not_fit_is_refused(workshop, family, changes, method, message):
    save_tiny_model("model", family, **changes)
    assert message in workshop.refusal(f"{MAKE} {method}")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compression model", "nothing to compare"),
        ("compression model model --keep-models kept", "need --make"),
        (f"{MAKE} wanda-2of4 --keep-models out/kept", "the report's folder"),
    ],
)
def test_mistakes_are_refused(workshop, command, message):
    assert message in workshop.refusal(command)


def test_awq_without_its_library_says_what_to_install(workshop, monkeypatch):
    monkeypatch.setattr("megatron_ext.analysis.compression.awq.find_spec", lambda name: None)
    assert "pip install 'dirgeo[compress]'" in workshop.refusal(MAKE)


@pytest.mark.skipif(find_spec("compressed_tensors") is not None, reason="compressed-tensors is installed")
def test_a_packed_checkpoint_without_its_library_says_what_to_install(workshop):
    workshop.model.config.quantization_config = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
    }
    workshop.model.save_pretrained("packed")
    assert "pip install compressed-tensors" in workshop.refusal("compression model packed").replace("_", "-")
