"""Verification finds each wrong weight, names its place, and lets a near tie in the router pass."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from megatron_ext import DirgeoError
from megatron_ext.convert import import_model, to_hf
from megatron_ext.convert.verify import stages
from tests.convert.conversions import ForkedVerifier, config_of, export, weights_in
from tests.support.hf_models import tiny_model

MLP = "model.layers.2.mlp"
ROUTER, BIAS = f"{MLP}.gate.weight", f"{MLP}.gate.e_score_correction_bias"
NEVER_CHOSEN, TWINS = 5, [2, 3]


class RememberingVerifier(ForkedVerifier):
    """Runs Megatron once for each checkpoint, since only the export's side changes."""

    def __init__(self):
        self.files = {}

    def run_megatron(self, request):
        out = Path(request["out"])
        if request["folder"] not in self.files:
            super().run_megatron(request)
            self.files[request["folder"]] = {path.name: path.read_bytes() for path in out.iterdir()}
        for name, content in self.files[request["folder"]].items():
            (out / name).write_bytes(content)


@pytest.fixture(scope="module")
def verifier():
    return RememberingVerifier()


def imported(folder, model):
    model.save_pretrained(folder / "source")
    import_model(folder / "source", folder / "run", verify=False)
    return folder / "run"


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """Its last layer has a small expert bias, an expert that is never chosen, and two that always tie."""
    model = tiny_model("deepseek_v3", n_group=1, topk_group=1, num_experts_per_tok=2)
    router = model.model.layers[2].mlp.gate
    router.weight.data[TWINS[1]] = router.weight.data[TWINS[0]]
    router.e_score_correction_bias.data = 1e-3 * torch.tensor([1.0, -1, 0, 0, 2, -2000, -2, 1])
    return imported(tmp_path_factory.mktemp("experts"), model)


@pytest.fixture
def export_with(tmp_path, monkeypatch, verifier):
    """Export, with `damage(weights, config)` applied to the files before they are verified."""

    def run(checkpoint, damage):
        def damage_files(folder, edit):
            weights, config = {name: x.clone() for name, x in weights_in(folder).items()}, config_of(folder)
            damage(weights, config)
            save_file(weights, folder / "model.safetensors")
            (folder / "config.json").write_text(json.dumps(config))

        monkeypatch.setattr(to_hf, "attach_edit", damage_files)
        return export(checkpoint, tmp_path / "out", verify=verifier, overwrite=True)

    return run


def swap_rows(weights, _):
    weights[ROUTER][[0, 6]] = weights[ROUTER][[6, 0]]


def drop_small_biases(weights, _):
    weights[BIAS][weights[BIAS] > -1] = 0


def change_one_token(weights, _):
    token = torch.randint(257, (3, 64), generator=torch.Generator().manual_seed(0))[1, 7]
    weights["model.embed_tokens.weight"][token] *= 1.001


LAYER = r"layer 2 \(from 0\): "
FAULTS = {
    "a wrong expert": (lambda w, _: w[f"{MLP}.experts.1.up_proj.weight"].neg_(), LAYER + "expert 1 differs"),
    "a wrong expert that no token reaches": (
        lambda w, _: w[f"{MLP}.experts.{NEVER_CHOSEN}.down_proj.weight"].mul_(1.001),
        LAYER + rf"expert {NEVER_CHOSEN} differs .*\(1 of 8",
    ),
    "two swapped router rows": (swap_rows, LAYER + "the router chooses other experts"),
    "a dropped expert bias": (lambda w, _: w[BIAS].zero_(), LAYER + "the router chooses other experts"),
    "a dropped bias of 1e-3": (drop_small_biases, LAYER + "the router chooses other experts"),
    "another routing scale": (
        lambda _, config: config.update(routed_scaling_factor=1.501),
        r"layer 1 \(from 0\): the router's weights differ",
    ),
    "a wrong shared expert": (
        lambda w, _: w[f"{MLP}.shared_experts.up_proj.weight"].neg_(),
        LAYER + "192 of 192",
    ),
    "the other rotary layout": (
        lambda _, config: config.update(rope_interleave=False),
        r"layer 0 \(from 0\)",
    ),
    "one wrong token": (change_one_token, r"the embedding: \d of 192 tokens"),
    "a wrong final norm": (
        lambda w, _: w["model.norm.weight"].mul_(1.001),
        "the final norm or the output layer",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_and_placed(experts, export_with, tmp_path, fault):
    damage, place = FAULTS[fault]
    with pytest.raises(DirgeoError, match=f"first diverge in {place}"):
        export_with(experts, damage)
    assert not (tmp_path / "out").exists()


def test_a_near_tie_passes_and_the_largest_difference_stays_small(experts, export_with):
    def tip(weights, _):
        weights[ROUTER][TWINS[1]] *= 1 + 1e-6

    agreement = export_with(experts, tip).agreement
    assert agreement.near_ties > 0 and agreement.difference < 1e-4


@pytest.mark.parametrize(
    ("window", "wrong"), [(100, None), (100, 101), pytest.param(4096, None, marks=pytest.mark.slow)]
)
def test_a_window_longer_than_the_usual_sequences(tmp_path, export_with, window, wrong):
    rope = {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0}
    run = imported(tmp_path, tiny_model("mistral", sliding_window=window, rope_parameters=rope))
    assert export_with(run, lambda *_: None).agreement.notes == []
    with pytest.raises(DirgeoError, match=r"first diverge in layer 0"):
        export_with(run, lambda _, config: config.update(sliding_window=wrong))


def test_a_window_too_long_to_reach_is_reported(tmp_path, export_with):
    run = imported(tmp_path, tiny_model("mistral", sliding_window=stages.LONGEST_WINDOW + 2))
    assert "window of 8,193 tokens is longer than" in export_with(run, lambda *_: None).notes[-1]
