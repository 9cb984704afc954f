"""The tools that come after pretraining compute the edited model, on an export loaded as remote code."""

import copy

import datasets
import peft
import pytest
import torch
import transformers
import trl
from torch.testing import assert_close

from megatron_ext import DirgeoError, Edit
from megatron_ext.families import FAMILIES
from megatron_ext.hf import apply_edit, load_tokenizer
from tests.hf.exports import CLOSE, EDIT, remote, saved_with_reference
from tests.support.hf_models import densely_edited, tiny_model, tokens

EVERYTHING = Edit(["value-full", "residual-attn", "residual-mlp"])
slow = pytest.mark.slow
# Compiling takes time by the layer.
TWO_LAYERS = {
    "llama": {"num_hidden_layers": 2},
    "qwen2": {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]},
}


def assert_edited(actual, expected, unedited):
    assert (expected - unedited).abs().max() > 1e-2
    assert_close(actual, expected, **CLOSE)


@pytest.mark.parametrize("family", ["llama", "gpt2", "deepseek_v3"])
def test_lora_with_its_default_targets_trains_saves_loads_and_merges(tmp_path, family):
    stock, _ = saved_with_reference(folder := tmp_path / "model", family)
    model, ids = peft.get_peft_model(remote(folder), peft.LoraConfig(task_type="CAUSAL_LM")), tokens()
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.02), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", trust_remote_code=True)
    assert_close(loaded(ids).logits, model(ids).logits)
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    stock.load_state_dict((merged := remote(tmp_path / "merged")).state_dict())
    assert_edited(model(ids).logits, densely_edited(stock, EDIT)(ids).logits, stock(ids).logits)
    assert_close(merged(ids).logits, model(ids).logits, **CLOSE)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "deepseek_v3"])
def test_one_lora_config_trains_the_same_tensors_as_on_the_stock_model(tmp_path, family):
    stock, _ = saved_with_reference(tmp_path, family)
    named = ["w1", "w2", "w3"] if family == "mixtral" else ["gate_proj", "up_proj", "down_proj"]
    for targets in "all-linear", ["o_proj", *named], rf".*\.({'|'.join(named)})":
        trained = []
        for model in copy.deepcopy(stock), remote(tmp_path):
            adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets))
            trained.append({name: x.shape for name, x in adapted.named_parameters() if x.requires_grad})
        assert trained[0] == trained[1] and any(".experts." in name for name in trained[1])


def test_peft_still_loses_its_default_targets_on_a_stock_mixture():
    """Once this fails, delete `_keep_default_lora_targets`."""
    with pytest.raises(ValueError, match="No `target_modules` passed"):
        peft.get_peft_model(tiny_model("mixtral"), peft.LoraConfig())


DOCUMENTS = [row[:length].tolist() for row, length in zip(tokens(12, 4), [5, 11, 3, 9], strict=True)]
ONE_STEP = {
    "max_steps": 1,
    "optim": "sgd",
    "learning_rate": 0.1,
    "max_grad_norm": 0,
    "use_cpu": True,
    "bf16": False,
}
ONE_STEP |= {"report_to": [], "save_strategy": "no", "per_device_train_batch_size": 4, "disable_tqdm": True}


def after_a_step_on_each_document_alone(model):
    losses = [model(ids := torch.tensor([x]), labels=ids).loss * (len(x) - 1) for x in DOCUMENTS]
    (loss := sum(losses) / sum(len(x) - 1 for x in DOCUMENTS)).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return loss.detach(), model(tokens()).logits


def with_trainer(folder, data, out):
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    arguments = transformers.TrainingArguments(out, use_cache=True, **ONE_STEP)  # a cache would join them
    return transformers.Trainer(remote(folder), arguments, collator, data)


def with_trl(folder, data, out):
    arguments = trl.SFTConfig(out, packing=True, max_length=16, trust_remote_code=True, **ONE_STEP)
    return trl.SFTTrainer(str(folder), arguments, train_dataset=data, processing_class=load_tokenizer(folder))


@pytest.mark.parametrize("make_trainer", [with_trainer, with_trl])
@pytest.mark.parametrize(
    "edit", [EDIT, pytest.param(Edit("residual-attn"), marks=slow)], ids=["value", "residual"]
)
def test_a_step_on_packed_documents_is_a_step_on_each_alone(tmp_path, make_trainer, edit):
    stock, reference = saved_with_reference(folder := tmp_path / "model", "qwen2", edit)
    (loss, logits), unedited = (
        after_a_step_on_each_document_alone(reference),
        after_a_step_on_each_document_alone(stock),
    )
    trainer = make_trainer(
        folder, datasets.Dataset.from_dict({"input_ids": DOCUMENTS}), str(tmp_path / "run")
    )
    assert len(next(iter(trainer.get_train_dataloader()))["input_ids"]) < len(DOCUMENTS)
    assert trainer.train().training_loss == pytest.approx(loss.item(), abs=1e-4)
    trainer.save_model(str(tmp_path / "tuned"))
    assert_edited(remote(tmp_path / "tuned")(tokens()).logits, logits, unedited[1])


@pytest.mark.parametrize(
    "family", [pytest.param(x, marks=() if x in ("llama", "gpt2", "glm4_moe") else slow) for x in FAMILIES]
)
@torch.no_grad()
def test_a_classifier(tmp_path, family):
    stock, reference = saved_with_reference(tmp_path / "model", family)
    auto, ids = transformers.AutoModelForSequenceClassification, tokens(batch=1)
    first = remote(tmp_path / "model", auto, num_labels=3)
    # A new head is random, and so small that it could hide the edit.
    first.score.weight.normal_(generator=torch.Generator().manual_seed(0))
    first.save_pretrained(tmp_path / "classifier")
    model = remote(tmp_path / "classifier", auto)
    expected, unedited = (model.score(x.base_model(ids)[0][:, -1]) for x in (reference, stock))
    assert_edited(model(ids).logits, expected, unedited)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
@pytest.mark.parametrize("task", ["TokenClassification", "QuestionAnswering"])
@torch.no_grad()
def test_the_stock_models_other_heads(tmp_path, family, task):
    stock, reference = saved_with_reference(tmp_path / "model", family)
    first = remote(tmp_path / "model", auto := getattr(transformers, f"AutoModelFor{task}"))
    if first.base_model_prefix != stock.base_model_prefix:  # then the stock head misses these weights too
        first.base_model.load_state_dict(stock.base_model.state_dict())
    first.save_pretrained(tmp_path / "head")
    model, seen = remote(tmp_path / "head", auto), []
    model.base_model.register_forward_hook(lambda *call: seen.append(call[2][0]))
    model(tokens())
    assert_edited(seen[0], *(x.base_model(tokens())[0] for x in (reference, stock)))


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask=None):
        return self.model(ids, attention_mask=mask, use_cache=False).logits


@slow
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("edit", [EDIT, EVERYTHING], ids=["exclude-self", "full"])
def test_an_onnx_graph_is_right_at_another_length(tmp_path, edit, masked):
    import onnxruntime

    stock, reference = saved_with_reference(tmp_path, "qwen2", edit, **TWO_LAYERS["qwen2"])
    short, ids = tokens(4), tokens(13, batch=3)
    mask = (torch.arange(13) >= 3 * masked).long().expand_as(ids)
    example = (short, torch.ones_like(short))[: 1 + masked]
    shapes = [{0: "batch", 1: "tokens"}] * len(example)
    torch.onnx.export(
        Logits(remote(tmp_path)).eval(), example, tmp_path / "graph.onnx", dynamic_shapes=shapes
    )
    session = onnxruntime.InferenceSession(tmp_path / "graph.onnx")
    given = {
        x.name: value.contiguous().numpy()
        for x, value in zip(session.get_inputs(), (ids, mask), strict=False)
    }
    outputs = torch.tensor(session.run(None, given)[0]), *(Logits(x)(ids, mask) for x in (reference, stock))
    assert_edited(*(x[mask == 1] for x in outputs))


@pytest.mark.filterwarnings("ignore")
def test_an_export_that_would_be_wrong_is_refused(tmp_path):
    model = Logits(tiny_model("llama", num_hidden_layers=1))
    with apply_edit(model, Edit("value-exclude-self")), pytest.raises(DirgeoError, match="dynamo=True"):
        torch.onnx.export(model, (tokens(),), tmp_path / "graph.onnx", dynamo=False)
    with apply_edit(model, Edit("drop-diagonal")), pytest.raises(DirgeoError, match="cannot export it"):
        torch.export.export(model, (tokens(),))


def continued(model, prompts):
    """Greedy tokens and their log-probabilities, with prompts that are split between steps."""
    generation = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=9, return_logprobs=True)
    outputs = model.generate_batch(prompts, generation, batching, progress_bar=False)
    assert [x.error for x in outputs.values()] == [None] * len(prompts)
    return {tuple(x.prompt_ids): (x.generated_tokens, torch.tensor(x.logprobs)) for x in outputs.values()}


@pytest.mark.parametrize(
    ("family", "edit"),
    [("llama", EVERYTHING), ("qwen2", EDIT), pytest.param("mistral", Edit("residual-mlp"), marks=slow)],
    ids=lambda x: x if isinstance(x, str) else "+".join(x.sites),
)
@torch.no_grad()
def test_continuous_batching(tmp_path, family, edit):
    stock, reference = saved_with_reference(tmp_path, family, edit)
    model = remote(tmp_path)
    implementation = model.config._attn_implementation
    for _ in range(2):
        for prompt, (new, logprobs) in continued(model, DOCUMENTS).items():
            ids = torch.tensor([[*prompt, *new]])
            expected, unedited = (
                x(ids).logits[0, -6:-1].log_softmax(-1)[range(5), new] for x in (reference, stock)
            )
            assert_edited(logprobs, expected, unedited)
    assert model.config._attn_implementation == implementation
    assert_close(model(tokens()).logits, reference(tokens()).logits, **CLOSE)


def test_continuous_batching_inside_apply_edit_leaves_a_stock_model():
    model = tiny_model("llama")
    before = continued(model, DOCUMENTS[:1])
    with apply_edit(model, Edit("value-full")):
        assert str(continued(model, DOCUMENTS[:1])) != str(before)
    assert str(continued(model, DOCUMENTS[:1])) == str(before)


@pytest.mark.parametrize(
    ("family", "edit", "backend"),
    [
        ("qwen2", EDIT, "aot_eager"),
        ("llama", EVERYTHING, "eager"),
        pytest.param("llama", EVERYTHING, "inductor", marks=slow),
        pytest.param("gpt2", Edit("value-exclude-self", scope="joint"), "inductor", marks=slow),
        pytest.param("deepseek_v3", EVERYTHING, "eager", marks=slow),
        pytest.param("mistral", Edit("drop-diagonal", heads="1:"), "eager", marks=slow),
    ],
    ids=lambda x: x if isinstance(x, str) else "+".join(x.sites),
)
def test_a_whole_graph_gives_the_logits_and_gradients_on_a_padded_batch(tmp_path, family, edit, backend):
    torch.compiler.reset()
    stock, reference = saved_with_reference(tmp_path, family, edit, **TWO_LAYERS.get(family, {}))
    model, ids = (
        remote(tmp_path, experts_implementation="batched_mm" if "deepseek" in family else None),
        tokens(),
    )
    model.loss_type = "ForCausalLM"  # or GPT-2, the stock one too, logs a warning inside the graph
    mask = torch.ones_like(ids)
    mask[1, -3:] = 0
    inputs = {
        "input_ids": ids,
        "attention_mask": mask,
        "labels": ids.masked_fill(mask == 0, -100),
        "use_cache": False,
    }
    outputs = [x(**inputs) for x in (torch.compile(model, fullgraph=True, backend=backend), reference, stock)]
    assert_edited(*(output.logits[mask == 1] for output in outputs))
    for output in outputs:
        output.loss.backward()
    assert_close(*([p.grad for p in x.parameters()] for x in (model, reference)), **CLOSE)


@pytest.mark.parametrize("edit", [EDIT, pytest.param(EVERYTHING, marks=slow)], ids=["exclude-self", "full"])
@torch.no_grad()
def test_one_whole_graph_decodes_every_step_from_a_static_cache(tmp_path, edit):
    torch.compiler.reset()
    stock, reference = saved_with_reference(tmp_path, "llama", edit, **TWO_LAYERS["llama"])
    model, ids, graphs = remote(tmp_path), tokens(), []
    step = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    cache = transformers.StaticCache(config=model.config, max_cache_len=20)
    model(ids[:, :6], past_key_values=cache)
    logits = torch.cat([step(token.clone(), cache=cache).logits for token in ids[:, 6:].split(1, 1)], 1)
    assert_edited(logits, reference(ids).logits[:, 6:], stock(ids).logits[:, 6:])
    assert len(graphs) == 1


@slow
@pytest.mark.parametrize("breaks", [False, True], ids=["whole graph", "a break in every MLP"])
def test_compiling_with_gradient_checkpointing(tmp_path, breaks):
    torch.compiler.reset()
    _, reference = saved_with_reference(tmp_path, "llama", EVERYTHING)
    model, ids = remote(tmp_path).train(), tokens()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for layer in model.model.layers if breaks else ():
        layer.mlp.act_fn.forward = torch.compiler.disable(copy.copy(layer.mlp.act_fn).forward)
    # A layer's hooks pass values to each other, which torch counts as a side effect.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=not breaks):
        for each in torch.compile(model, fullgraph=not breaks, backend="aot_eager"), reference:
            each(ids, labels=ids, use_cache=False).loss.backward()
    assert_close(*([p.grad for p in x.parameters()] for x in (model, reference)), **CLOSE)
