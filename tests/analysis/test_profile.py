from collections import defaultdict

import numpy as np
import pytest
import torch

from megatron_ext import DirgeoError, Edit
from megatron_ext.analysis.profile.diagonal import Probe, diagonal_view
from megatron_ext.analysis.profile.measure import measure_profile
from megatron_ext.hf import apply_edit, attach_edit
from tests.analysis.pages import AWKWARD, Page
from tests.analysis.workshop import lengths, lone_windows, passes
from tests.support.hf_models import WITHOUT_HYBRIDS, tiny_model, tokens


@torch.no_grad()
def by_hand(model, ids):
    """Each layer of a Llama, from its weights and transformers' own attention matrix."""
    model.set_attn_implementation("eager")
    result = model(ids, output_attentions=True, output_hidden_states=True)
    for layer, z, weights in zip(model.model.layers, result.hidden_states, result.attentions, strict=False):
        z, weights = z[0], weights[0]
        v = layer.self_attn.v_proj(layer.input_layernorm(z)).view(-1, 2, 8).repeat_interleave(3, 1)
        o = torch.einsum("hts,shd->thd", weights, v)
        attention = layer.self_attn.o_proj(o.flatten(1))
        mlp = layer.mlp(layer.post_attention_layernorm(z + attention))
        own = weights.diagonal(dim1=1, dim2=2).T
        pairs = {
            "attention": (attention, z),
            "mlp": (mlp, z + attention),
            "block": (attention + mlp, z),
            "value-full": (o, v),
            "value-exclude-self": (o - own[..., None] * v, v),
        }
        yield (
            {name: torch.div(*lengths(*pair)) for name, pair in pairs.items()} | {"self-weight": own},
            weights,
            v,
        )


def test_the_profile_matches_one_made_from_the_attention_matrix(workshop):
    result = workshop.result("profile model")
    values = defaultdict(list)
    for ids, positions in lone_windows(passes(workshop.model).text):
        for layer, (quantities, _, _) in enumerate(by_hand(workshop.model, ids)):
            for name, by_token in quantities.items():
                values[name, layer].append(by_token[positions])
    assert len(values) == 6 * 3
    for (name, layer), pieces in values.items():
        stored, by_token = result["profile"][name], torch.cat(pieces)
        # A window that opens with one token twice gives layer 0 an output with no perpendicular part.
        by_token = by_token.nan_to_num(100, posinf=100).double().numpy()
        weights = np.interp(by_token, (50, 100), (1, 0))
        mean = np.average(by_token, 0, weights)
        deviation = np.average((by_token - mean) ** 2, 0, weights) ** 0.5
        assert stored["mean"][layer] == pytest.approx(mean.tolist(), rel=1e-4)
        assert stored["deviation"][layer] == pytest.approx(deviation.tolist(), rel=1e-3)
    assert len(list((workshop.folder / "out").glob("profile-*.png"))) == 3


@pytest.mark.parametrize("scope", ["head", "joint"])
@pytest.mark.parametrize("site", ["value-full", "value-exclude-self"])
def test_the_changed_diagonal_gives_the_edited_output(site, scope):
    model, ids, outputs = tiny_model("llama"), tokens(batch=1), []
    view = diagonal_view(model, Probe(ids[0].tolist(), [], 1, 4, 0.25, scope))
    model.model.layers[1].self_attn.o_proj.register_forward_pre_hook(lambda _, args: outputs.append(args[0]))
    with apply_edit(model, Edit(site, 0.25, scope=scope, layers=1)):
        model(ids)
    _, weights, value = list(by_hand(model, ids))[1]
    torch.testing.assert_close(torch.tensor(view.weights), weights[4])
    changed = torch.tensor(view.weights) + torch.tensor(view.change[site]).diag()
    torch.testing.assert_close(changed @ value[:, 4], outputs[0].view(-1, 6, 8)[:, 4])


@pytest.mark.parametrize("family", WITHOUT_HYBRIDS)
def test_every_family_gives_the_same_profile_in_any_batches(family):
    model = tiny_model(family)
    alone, together = (measure_profile(model, passes(model, size)) for size in (1, 9))
    assert len(alone) == 6
    for name, layers in alone.items():
        assert len(layers) == 3
        assert layers[2].mean == pytest.approx(together[name][2].mean, rel=5e-3)


def test_activations_that_overflow_are_not_averaged_away():
    model = tiny_model("llama")
    model.model.layers[1].mlp.down_proj.bias.data[0] = torch.inf
    with pytest.raises(DirgeoError, match="not finite"):
        measure_profile(model, passes(model))


def test_a_prompt_alone_is_profiled_and_stays_text(workshop, undrawn):
    attach_edit(workshop.folder / "model", Edit("value-full"))
    workshop.flags = ["--output", "out"]
    result = workshop.result("profile model --layer -1", "--prompt", AWKWARD)
    view = result["diagonal"]
    assert ("".join(view["tokens"]), view["layer"], result["setup"]["tokens"]) == (AWKWARD, 2, len(AWKWARD))
    assert result["setup"]["edit"].startswith("value-full")
    page = Page((workshop.folder / "out/report.html").read_text())
    assert AWKWARD in page.texts
    assert "b" not in page.tags


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--layer 3", "none of the model's 3 layers"),
        ("--head -7", "none of the model's 6 heads"),
        ("--prompt a", "Lengthen --prompt"),
        (f"--prompt {'a' * 65}", "Shorten --prompt"),
    ],
)
def test_mistakes_are_refused(workshop, flags, message):
    assert message in workshop.refusal("profile model", *flags.split())
