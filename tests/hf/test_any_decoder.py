"""A decoder whose family has no module is edited as a dense reference edits it, or refused with a reason."""

import json
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from megatron_ext import DirgeoError, Edit
from megatron_ext.cli.main import main
from megatron_ext.families import EDIT_POINTS
from megatron_ext.hf import apply_edit, attach_edit, load_model, read_config
from megatron_ext.hf.observe import observe
from megatron_ext.hf.proof.points import prove_points
from tests.hf.any_decoder import dense_edit, lost_features, tiny_config, tiny_decoder
from tests.hf.exports import CLOSE, remote
from tests.support.hf_models import byte_tokenizer, tiny_model

IDS = torch.randint(3, 100, (2, 12), generator=torch.Generator().manual_seed(0))
VALUE = [
    Edit("value-full", 0.25, 0.9),
    Edit("value-exclude-self", -0.5, 0.8, "joint"),
    Edit("drop-diagonal"),
]
RESIDUAL = Edit(["residual-attn", "residual-mlp"], -1, 0.8)


def logits(model, **inputs):
    return model(**{"input_ids": IDS, "use_cache": False, **inputs}).logits


def stepwise(model):
    first = model(input_ids=IDS[:, :-1], use_cache=True)
    cache = {name: x for name, x in first.items() if isinstance(x, transformers.Cache)}
    return model(input_ids=IDS[:, -1:], use_cache=True, **cache).logits[:, -1] if cache else None


@torch.no_grad()
def assert_edits(model, edit):
    """Whole, padded, and with a cache where the stock model's works. Return the logits."""
    mask = torch.ones_like(IDS)
    mask[0, :3] = 0
    stock, step = logits(model), stepwise(model)
    with apply_edit(model, edit):
        whole, padded, cached = logits(model), logits(model, attention_mask=mask), stepwise(model)
        # As in `generate`. A model may then compute its last layers for those tokens alone.
        counts = (1, 3) * model._supports_logits_to_keep()
        ends = [
            [logits(model, logits_to_keep=n, **more) for more in ({}, {"attention_mask": mask})]
            for n in counts
        ]
    with dense_edit(model, edit):
        expected, expected_padded = logits(model), logits(model, attention_mask=mask)
    assert (expected - stock).abs().max() > 1e-3
    assert_close(whole, expected, **CLOSE)
    assert_close(padded[mask == 1], expected_padded[mask == 1], **CLOSE)
    for count, pair in zip(counts, ends, strict=True):
        assert_close(
            [x[:, -count:] for x in pair], [x[:, -count:] for x in (expected, expected_padded)], **CLOSE
        )
    if step is not None and torch.allclose(step, stock[:, -1], atol=1e-4):
        assert_close(cached, expected[:, -1], **CLOSE)
    return expected


# Norms after the sub-layers, fused projections, scaled updates, softcapping, sinks, an MLP beside attention,
# and a hybrid.
@pytest.mark.parametrize("model_type", ["olmo3", "phi3", "granite", "gemma2", "gpt_oss", "cohere", "lfm2"])
def test_every_site_matches_the_dense_reference(model_type):
    model = tiny_decoder(model_type)
    for edit in (*VALUE, RESIDUAL):
        assert_edits(model, edit)


@torch.no_grad()
def test_layers_that_share_keys_and_values_are_edited_with_the_shared_value():
    model = tiny_decoder("gemma4_text")
    assert [layer.self_attn.is_kv_shared_layer for layer in model.model.layers] == [False, False, True, True]
    for edit in VALUE:
        assert_edits(model, edit)
    with dense_edit(model, VALUE[1]):
        expected = IDS
        for _ in range(3):
            expected = torch.cat([expected, logits(model, input_ids=expected)[:, -1:].argmax(-1)], 1)
    with apply_edit(model, VALUE[1]):
        for cache in ("dynamic", "static"):
            options = {"max_new_tokens": 3, "eos_token_id": None, "cache_implementation": cache}
            assert torch.equal(model.generate(IDS, **options), expected)


def test_attention_in_chunks_starts_a_new_chunk_behind_a_full_cache():
    assert_edits(tiny_decoder("llama4_text"), VALUE[0])


@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss"])
def test_softcapping_and_sinks_have_their_gradients_and_are_observed(model_type):
    model, seen = tiny_decoder(model_type), []
    for layer in model.model.layers:
        layer.self_attn.attn_logit_softcapping = 0.1  # low enough to matter
    gradients = []
    for editing in apply_edit, dense_edit:
        with editing(model, VALUE[1]):
            loss = model(IDS, labels=IDS).loss
        gradients.append(torch.autograd.grad(loss, [*model.parameters()]))
    assert_close(*gradients, **CLOSE)
    with apply_edit(model, Edit("value-full", 1, 1, heads="1,2")):
        unchanged = logits(model)
    stock = model(IDS, output_attentions=True)
    assert_close(unchanged, stock.logits, **CLOSE)
    with observe(model, on_attention=seen.append):
        model(IDS)
    for layer, weights in zip(seen, stock.attentions, strict=True):
        assert_close(layer.self_weight, torch.einsum("bhtt->bth", weights))
        assert_close(layer.output, torch.einsum("bhts,bshd->bthd", layer.weights(), layer.value), **CLOSE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_proof_finds_the_points_that_the_families_state(dtype):
    for family in ("gpt2", "gemma3", "olmo2", "deepseek_v3"):
        model = tiny_model(family).to(dtype).train()
        random_state, found = torch.get_rng_state(), prove_points(model)
        assert vars(found) == vars(EDIT_POINTS[family]) | {"is_found": True}
        assert all(x.training for x in model.modules()) and torch.equal(random_state, torch.get_rng_state())


def sabotaged(change):
    model = tiny_decoder("phi3")
    change(model.model.layers[2])
    return model


def with_own_attention(layer):
    layer.self_attn.forward = lambda hidden_states, **_: (hidden_states, None)


def passing(**extra):
    def change(layer):
        layer.self_attn.register_forward_pre_hook(lambda _, a, given: (a, given | extra), with_kwargs=True)

    return change


def with_a_norm_after_the_sum(layer):
    forward = layer.forward
    layer.forward = lambda *args, **kwargs: torch.nn.functional.rms_norm(forward(*args, **kwargs), [32])


@pytest.mark.parametrize(
    ("model", "site", "reason"),
    [
        (lambda: tiny_decoder("bloom"), "residual-mlp", "do not use transformers' attention interface"),
        (lambda: tiny_decoder("mamba"), "value-full", "not a stack of attention layers"),
        (lambda: sabotaged(with_own_attention), "value-full", "layer 2 does not use"),
        (lambda: sabotaged(passing(indices=IDS)), "value-full", "takes indices"),
        (
            lambda: sabotaged(passing(softcap=0.1)),
            "value-full",
            "computes something that dirgeo's attention does not",
        ),
        (lambda: sabotaged(with_a_norm_after_the_sum), "residual-attn", "layer 2 does something else"),
    ],
)
def test_what_cannot_be_proved_is_refused_with_the_reason(model, site, reason):
    with pytest.raises(DirgeoError, match=reason):
        apply_edit(model(), Edit(site))


def test_a_hybrid_refuses_an_edit_that_reaches_no_attention():
    model = tiny_decoder("lfm2")
    with pytest.raises(DirgeoError, match="layers 0 have no softmax attention"):
        apply_edit(model, Edit("value-full", layers="0"))
    with pytest.raises(DirgeoError, match="layer 0 has no softmax attention"), observe(model, print):
        pass


@torch.no_grad()
def test_the_command_saves_the_points_that_it_proved(tmp_path):
    (model := tiny_decoder("olmo3")).save_pretrained(tmp_path / "stock")
    edit, out = Edit(["value-exclude-self", *RESIDUAL.sites], 0.5), tmp_path / "out"
    assert (
        main(["edit", str(tmp_path / "stock"), str(out), "--site", *edit.sites, "--parallel-scale=.5"]) == 0
    )
    with dense_edit(model, edit):
        expected = logits(model)
    remote(out).save_pretrained(tmp_path / "again")
    assert main(["refresh", str(tmp_path / "again")]) == 0
    for loaded in load_model(out), remote(tmp_path / "again"):
        assert_close(logits(loaded), expected, **CLOSE)
    assert read_config(out)[0].to_dict().keys() == read_config(tmp_path / "stock")[0].to_dict().keys()
    config = json.loads((out / "config.json").read_text())
    for points, message in [(None, "lacks dirgeo_edit_points"), ({"version": 1}, "damaged")]:
        (out / "config.json").write_text(json.dumps(config | {"dirgeo_edit_points": points}))
        with pytest.raises(DirgeoError, match=message):
            load_model(out)


NOT_MADE = {
    "gemma3n": "Its vision tower needs timm. gemma3n_text is its decoder.",
    **dict.fromkeys(
        ("gemma4_assistant", "gemma4_unified_assistant"), "It runs only on another model's cache."
    ),
    **dict.fromkeys(("musicgen", "musicgen_melody"), "AutoModelForCausalLM cannot build it from its config."),
}


def outcome_of(model_type, folder):
    if model_type in NOT_MADE:
        return "not made", NOT_MADE[model_type]
    model, proved, reasons = tiny_decoder(model_type), {}, []
    stock = transformers.CONFIG_MAPPING[model_type]()
    assert lost_features(stock.to_dict(), tiny_config(model_type).to_dict()) == [], model_type
    logits(model)  # so that no refusal comes from a tiny config that does not fit together
    for kind, edits in ("value", VALUE), ("residual", [RESIDUAL]):
        try:
            apply_edit(model, edits[0]).remove()
        except DirgeoError as error:
            reasons.append(str(error).partition(": ")[2])
        else:
            for edit in reversed(edits):
                proved[kind] = edit, assert_edits(model, edit)
    if not proved:
        return "refused", reasons[0]
    edit, expected = next(iter(proved.values()))
    model.save_pretrained(folder)
    try:
        attach_edit(folder, edit)
    except DirgeoError as error:
        reasons.append(f"Not saved: {error}")
    else:
        assert_close(logits(load_model(folder)), expected, **CLOSE)
    return f"edited at the {' and '.join(proved)} sites", " ".join(reasons)


@pytest.mark.slow
def test_every_causal_model_of_transformers(tmp_path):
    outcomes = defaultdict(list)
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        outcome, reason = outcome_of(model_type, tmp_path / model_type)
        outcomes[outcome].append(model_type)
        print(f"{model_type}: {outcome}. {reason}")
    # These are the figures of docs/reference/testing.md. Nothing else notices a new refusal.
    assert {outcome: len(types) for outcome, types in outcomes.items()} == {
        "edited at the value and residual sites": 114,
        "edited at the value sites": 29,
        "edited at the residual sites": 8,
        "refused": 48,
        "not made": 5,
    }
    known = {"olmo3", "phi3", "granite", *EDIT_POINTS} - {"megatron_gpt"}
    assert known <= {*outcomes["edited at the value and residual sites"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "profile",
        "sweep --site residual-attn --parallel-scales 0 --perp-scales 1",
        "compression --make wanda-2of4 --calibration text.txt --context 32 --calibration-windows 2",
    ],
)
def test_the_analyses_take_such_a_model(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (model := tiny_decoder("granite")).resize_token_embeddings(257, mean_resizing=False)
    model.save_pretrained("model")
    byte_tokenizer().save_pretrained("model")
    Path("text.txt").write_text("The ferry leaves the north pier at noon. " * 40)
    name, *flags = command.split()
    assert (
        main([name, "model", *flags, "--input", "text.txt", "--max-tokens", "64", "--output", "report"]) == 0
    )
    assert json.loads(Path("report/results.json").read_text())
