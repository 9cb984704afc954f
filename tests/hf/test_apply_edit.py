import copy
import json
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_ext import DirgeoError, Edit
from megatron_ext.families import FAMILIES
from megatron_ext.hf import apply_edit, load_model, load_tokenizer
from megatron_ext.hf.carried import masks
from tests.support.hf_models import densely_edited, tiny_model, tokens

CLOSE = {"atol": 1e-4, "rtol": 0}
VALUE_EDITS = [Edit("value-full"), Edit("value-exclude-self", scope="joint"), Edit("drop-diagonal")]
EDITS = [
    *VALUE_EDITS,
    Edit("value-full", 2.0, 0.5, "joint", layers="0,2", heads="1,2,5"),
    Edit("value-exclude-self", -0.5, 0.3, layers="1:", heads="2:"),
    Edit("drop-diagonal", heads=4),
    Edit("residual-attn", layers=-1),
    Edit("residual-mlp", 0.5, 1.5),
    Edit(["value-exclude-self", "residual-attn", "residual-mlp"], 0.5),
]
# The names that transformers 5.17 knows.
pytestmark = pytest.mark.filterwarnings(
    "ignore:`(past_key_values|gradient_checkpointing_enable)` is deprecated"
)
each_value_edit = pytest.mark.parametrize("edit", VALUE_EDITS, ids=lambda edit: edit.value_site)


@pytest.fixture(autouse=True)
def several_blocks_in_a_short_sequence(request, monkeypatch):
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(masks, "BLOCK_QUERIES", 5)


def in_chunks(model, ids, cache, sizes=(3, 1, 6, 1, 1)):
    chunks = ids.split(sizes, 1)
    return torch.cat([model(chunk, past_key_values=cache, use_cache=True).logits for chunk in chunks], 1)


def gradients(model, **inputs):
    model.zero_grad()
    model(**inputs).loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def padded_batch():
    """One row padded on the left, one on the right."""
    mask = torch.ones(2, 12, dtype=torch.long)
    mask[0, :6] = mask[1, -3:] = 0
    return {"input_ids": tokens(), "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp_min(0)}


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_every_edit_matches_the_dense_reference_whole_and_with_a_cache(family):
    model, ids = tiny_model(family), tokens()
    stock = model(ids).logits
    for edit in EDITS:
        expected = densely_edited(model, edit)(ids).logits
        assert (expected - stock).abs().max() > 1e-2, edit
        with apply_edit(model, edit):
            assert_close(model(ids).logits, expected, **CLOSE, msg=str(edit))
            cached = in_chunks(model, ids, transformers.DynamicCache(config=model.config))
            assert_close(cached, expected, **CLOSE, msg=str(edit))


@pytest.mark.parametrize("family", FAMILIES)
def test_scales_of_one_give_the_stock_logits_and_leaving_restores_the_model(family):
    model, ids = tiny_model(family), tokens()
    stock = model(ids).logits

    def state():
        parts = [(sorted(vars(m)), [*m._forward_hooks, *m._forward_pre_hooks]) for m in model.modules()]
        return parts, model.config.to_dict(), model.config.get_text_config()._attn_implementation

    before = state()
    for site in "value-full", "value-exclude-self":
        with apply_edit(model, Edit([site, "residual-attn", "residual-mlp"], 1, 1)):
            assert_close(model(ids).logits, stock, **CLOSE)
    with pytest.raises(KeyError), apply_edit(model, EDITS[-1]):
        raise KeyError
    assert state() == before
    assert torch.equal(model(ids).logits, stock)


def test_gpt_neox_without_its_parallel_residual():
    model, edit = tiny_model("gpt_neox", use_parallel_residual=False), EDITS[-1]
    expected = densely_edited(model, edit)(tokens()).logits
    with apply_edit(model, edit):
        assert_close(model(tokens()).logits, expected, **CLOSE)


@each_value_edit
@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3_text"])
@torch.no_grad()
def test_padded_rows_match_the_rows_alone(family, edit):
    model, batch = tiny_model(family), padded_batch()
    reference = densely_edited(model, edit)
    with apply_edit(model, edit):
        logits = model(**batch).logits
    for row, real in enumerate(batch["attention_mask"].bool()):
        assert_close(logits[row, real], reference(batch["input_ids"][row, real][None]).logits[0], **CLOSE)


@each_value_edit
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "mistral", "gemma3_text"])
@torch.no_grad()
def test_generation_from_left_padded_prompts(family, cache, edit):
    model, ids, mask = tiny_model(family), tokens(4), torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]])
    reference = densely_edited(model, edit)
    options = {
        "max_new_tokens": 4,
        "output_logits": True,
        "return_dict_in_generate": True,
        "eos_token_id": None,
    }
    with apply_edit(model, edit):
        steps = model.generate(ids, attention_mask=mask, cache_implementation=cache, **options)
    for row, start in enumerate([2, 0]):
        expected = reference(steps.sequences[row : row + 1, start:]).logits[0, -5:-1]
        assert_close(torch.stack(steps.logits, 1)[row], expected, **CLOSE)


@each_value_edit
@pytest.mark.parametrize("family", ["llama", "qwen2"])
@torch.no_grad()
def test_chunked_prefill_into_a_static_cache(family, edit):
    model = tiny_model(family)
    expected = densely_edited(model, edit)(tokens()).logits
    with apply_edit(model, edit):
        cache = transformers.StaticCache(config=model.config, max_cache_len=20)
        assert_close(in_chunks(model, tokens(), cache), expected, **CLOSE)


@each_value_edit
@pytest.mark.parametrize("bounds", ["positions", "boolean mask", "additive mask"])
def test_packed_documents_match_the_documents_alone(bounds, edit):
    model, ids, lengths = tiny_model("llama"), tokens(), [3, 1, 8]
    reference = densely_edited(model, edit)
    expected = torch.cat([reference(document).logits for document in ids.split(lengths, 1)], 1)
    visible = torch.block_diag(*(torch.ones(n, n).tril() for n in lengths))[None, None]
    mask = {"positions": None, "boolean mask": visible.bool(), "additive mask": visible.log()}[bounds]
    positions = torch.cat([torch.arange(n) for n in lengths])[None]
    with apply_edit(model, edit):
        logits = model(ids, attention_mask=mask, position_ids=positions, use_cache=False).logits
    assert_close(logits, expected, **CLOSE)


@each_value_edit
def test_gemma_3_with_an_image_whose_tokens_see_each_other(edit):
    model, ids = tiny_model("gemma3"), tokens(batch=1)
    ids[:, 3:7] = model.config.image_token_id
    image = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    inputs = {"pixel_values": image, "token_type_ids": (ids == model.config.image_token_id).long()}
    expected = densely_edited(model, edit)(ids, **inputs).logits
    with apply_edit(model, edit):
        assert_close(model(ids, **inputs).logits, expected, **CLOSE)


@pytest.mark.parametrize("edit", [*VALUE_EDITS, EDITS[4], EDITS[-1]], ids=str)
@pytest.mark.parametrize("checkpointing", [None, "reentrant", "non-reentrant"])
def test_gradients_match_the_reference_on_a_padded_batch(checkpointing, edit):
    model, batch = tiny_model("qwen2").train(), padded_batch()
    real = batch["attention_mask"].bool()
    batch |= {"labels": batch["input_ids"].masked_fill(~(real & real.roll(1, 1)), -100), "use_cache": False}
    expected = gradients(densely_edited(model, edit), **batch)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    with apply_edit(model, edit):
        assert_close(gradients(model, **batch), expected, **CLOSE)


@pytest.mark.parametrize("edit", [*VALUE_EDITS, EDITS[-1]], ids=str)
def test_attention_dropout_acts_on_the_weights_before_the_edit(edit):
    model, ids = tiny_model("gpt2", attn_pdrop=0.3).train(), tokens(5)
    reference = densely_edited(model, edit)
    torch.manual_seed(0)
    expected = gradients(reference, input_ids=ids, labels=ids)
    torch.manual_seed(0)
    with apply_edit(model, edit):
        assert_close(gradients(model, input_ids=ids, labels=ids), expected, **CLOSE)


def test_a_residual_edit_comes_before_gpt2s_dropout():
    model, seen = tiny_model("gpt2", resid_pdrop=0.5).train(), []
    with apply_edit(model, Edit(["residual-attn", "residual-mlp"])):
        for part in model.transformer.h[0].attn, model.transformer.h[0].mlp:
            part.register_forward_hook(lambda *call: seen.append(call[2][0]))
        model(tokens())
    assert [0.4 < (update == 0).float().mean() < 0.6 for update in seen] == [True, True]


@pytest.mark.parametrize("edit", [*VALUE_EDITS, EDITS[-1]], ids=str)
def test_autocast(edit):
    model, ids = tiny_model("qwen3"), tokens()
    stock, expected = model(ids).logits, densely_edited(model, edit)(ids).logits
    with apply_edit(model, edit), torch.autocast("cpu", torch.bfloat16):
        output = model(ids, labels=ids)
    output.loss.backward()
    assert (output.logits - expected).norm() < 0.15 * (stock - expected).norm()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.size = max([self.size, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        return result


@each_value_edit
@torch.no_grad()
def test_no_tensor_is_t_by_t_even_with_padding_and_a_window(edit, monkeypatch):
    monkeypatch.setattr(masks, "BLOCK_QUERIES", 64)
    model, ids = tiny_model("gemma3_text").model, tokens(512, batch=1)
    with apply_edit(model, edit), LargestTensor() as largest:
        model(ids)
        model(ids, attention_mask=(torch.arange(512) > 9)[None])
    assert largest.size <= 64 * 512


def test_the_edit_holds_without_a_block_in_a_second_block_and_in_a_copy():
    model, ids, edit = tiny_model("llama"), tokens(), EDITS[-1]
    stock, expected = model(ids).logits, densely_edited(model, edit)(ids).logits
    applied = apply_edit(model, edit)
    clone = copy.deepcopy(model)
    applied.remove()
    assert_close(clone(ids).logits, expected, **CLOSE)
    assert torch.equal(model(ids).logits, stock)
    with applied:
        assert_close(model(ids).logits, expected, **CLOSE)


def test_an_adapter_around_the_output_projection_is_edited_with_it():
    def adapt(model):
        for layer in model.model.layers:
            layer.self_attn.o_proj = torch.nn.Sequential(layer.self_attn.o_proj, torch.nn.Tanh())
        return model

    model, edit = tiny_model("llama"), Edit("residual-attn")
    expected = adapt(densely_edited(model, edit))(tokens()).logits
    with apply_edit(model, edit):
        assert_close(adapt(model)(tokens()).logits, expected, **CLOSE)


def test_threads_do_not_swap_streams():
    model, edit, inputs = tiny_model("llama"), Edit("residual-mlp"), [tokens(seed=1), tokens(seed=2)]
    expected = [densely_edited(model, edit)(ids).logits for ids in inputs]
    both_inside = Barrier(2, timeout=20)
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: (both_inside.wait(), None)[1])
    with apply_edit(model, edit), ThreadPoolExecutor(2) as pool:
        assert_close([output.logits for output in pool.map(model, inputs)], expected, **CLOSE)


def test_an_edit_that_stops_running_is_an_error():
    model = tiny_model("llama")
    with apply_edit(model, Edit("value-full", layers="1:")):
        model(tokens())
        model.set_attn_implementation("eager")
        with pytest.raises(DirgeoError, match="Layer 1 ran without its value-full edit"):
            model(tokens())
    with apply_edit(model, Edit("residual-mlp")):
        model.model.layers[2].mlp = torch.nn.Identity()
        with pytest.raises(DirgeoError, match="Layer 2 ran without its residual-mlp edit"):
            model(tokens())


def test_what_cannot_be_edited_is_refused_by_name():
    settings = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 8}
    opt = transformers.OPTForCausalLM(transformers.OPTConfig(**settings))
    for model, edit, message in [
        (opt, Edit("residual-attn"), "type 'opt'"),
        (torch.nn.Linear(1, 1), Edit("value-full"), "not Linear"),
        (tiny_model("gpt2", add_cross_attention=True), Edit("value-full"), "cross-attention"),
        (tiny_model("llama"), Edit("value-full", heads=6), "6 heads"),
        (tiny_model("llama"), Edit("residual-attn", heads=0), "cannot edit single heads"),
    ]:
        with pytest.raises(DirgeoError, match=message):
            apply_edit(model, edit)


def test_calls_that_would_lose_the_edit_are_refused(tmp_path):
    model, ids = tiny_model("llama"), tokens()
    static, causal = (
        transformers.StaticCache(config=model.config, max_cache_len=20),
        torch.ones(1, 1, 12, 20).tril(),
    )
    with apply_edit(model, Edit("value-full")):
        for call, message in [
            (lambda: apply_edit(model.model, Edit("residual-mlp")), "already has the edit value-full"),
            (lambda: model.save_pretrained(tmp_path), "without its edit"),
            (lambda: model(ids, output_attentions=True), "output_attentions"),
            (lambda: model(ids, attention_mask=causal), "not support an attention bias"),
            (lambda: model(ids, attention_mask=causal.bool(), past_key_values=static), "StaticCache"),
        ]:
            with pytest.raises(DirgeoError, match=message):
                call()
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@torch.no_grad()
def test_smollm2_gives_the_expected_losses(test_data):
    name = "HuggingFaceTB/SmolLM2-135M"
    model, text = load_model(name, torch.float32), (test_data / "wikitext-2/test.txt").read_text()[:20_000]
    ids = torch.tensor(load_tokenizer(name)(text, add_special_tokens=False).input_ids[:1024]).view(4, 256)
    errors = []
    for line in (test_data / "smollm2-135m-edits.jsonl").read_text().splitlines():
        row = json.loads(line)
        expected, edit = row.pop("loss"), Edit(row.pop("site"), **row)
        with apply_edit(model, edit):
            errors.append((abs(model(ids, labels=ids).loss.item() - expected), str(edit)))
    print("largest error:", max(errors))
    assert len(errors) == 29
    assert max(errors)[0] < 1e-4, max(errors)


@pytest.mark.slow
@pytest.mark.parametrize("edit", [Edit("residual-mlp"), Edit("value-exclude-self")], ids=str)
@torch.no_grad()
def test_a_model_that_was_compiled_before_takes_the_edit_and_gives_it_up(edit):
    model, ids = tiny_model("llama", num_hidden_layers=1), tokens(4)
    compiled, expected = torch.compile(model, backend="eager"), densely_edited(model, edit)(ids).logits
    stock = compiled(ids).logits
    with apply_edit(model, edit):
        assert_close(compiled(ids).logits, expected, **CLOSE)
    assert_close(compiled(ids).logits, stock, **CLOSE)
