"""Every kind of request gives what the model computes, one token at a time, on text as training had it."""

import json
import os
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from lm_eval.api.instance import Instance
from tokenizers import Tokenizer, models
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast

from megatron_ext import DirgeoError
from megatron_ext.analysis.evaluation import Settings
from megatron_ext.analysis.evaluation.backend import _with_stated_decoding
from megatron_ext.analysis.evaluation.digests import checkpoint_digest, model_digest
from megatron_ext.analysis.evaluation.run import Scorer, evaluate_models, tasks_digest
from megatron_ext.analysis.evaluation.transformers_backend import TransformersBackend
from megatron_ext.analysis.text import Reader
from megatron_ext.formats import TRAINED_AS
from megatron_ext.hf import load_model, read_config
from megatron_ext.hf.as_trained import TextEncoder
from tests.analysis.eval_tasks import questions, write_lines, write_yaml_task
from tests.support.hf_models import byte_tokenizer, save_tiny_model, tiny_model

END, BOS, SECOND, CONTEXT = 256, 257, 258, 16
# The tokenizer's template -> the tokens before a prompt, and those that a document's first token follows.
TEMPLATES = {
    "$A": ([], [END]),  # it names a BOS, and never adds it
    "$A <end>": ([], [END]),
    "<bos> $A": ([BOS], [BOS]),
    "<bos> $A <end>": ([BOS], [BOS]),
    "<bos> <second> $A": ([BOS, SECOND], [BOS, SECOND]),
}
PROMPTS = ["", "a", "one two", "é and ü", "a prompt that is longer than the context"]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture(params=TEMPLATES)
def scored(request):
    """The model has no row for the padding token, and its generation_config.json is far from greedy."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<bos>", "extra_special_tokens": ["<second>"]})
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    ids = [("<end>", END), ("<bos>", BOS), ("<second>", SECOND)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(request.param, special_tokens=ids)
    model = tiny_model("llama", vocab_size=259)
    model.generation_config.update(
        repetition_penalty=5.0, num_beams=3, no_repeat_ngram_size=1, min_new_tokens=9
    )
    return model, TransformersBackend(model, TextEncoder(tokenizer), CONTEXT, 3), *TEMPLATES[request.param]


def ids_of(text):
    return byte_tokenizer().encode(text)


def requests(kind, arguments):
    return [Instance(kind, {}, args, 0) for args in arguments]


@torch.no_grad()
def next_token(model, ids):
    assert len(ids) <= CONTEXT
    return model(torch.tensor([ids])).logits[0, -1].double().log_softmax(-1)


def likelihood(model, prompt, answer):
    """The window ends with the answer."""
    whole = (prompt + answer)[-CONTEXT - 1 :]
    return sum(
        float(next_token(model, whole[:i])[whole[i]]) for i in range(len(whole) - len(answer), len(whole))
    )


def test_an_answers_likelihood(scored):
    model, backend, added, start = scored
    pairs = [(prompt, answer) for prompt in PROMPTS for answer in ("x", "y", " yes")]
    expected = [likelihood(model, added + ids_of(p) or start, ids_of(a)) for p, a in pairs]
    assert [x for x, _ in backend.loglikelihood(requests("loglikelihood", pairs))] == pytest.approx(
        expected, abs=1e-4
    )


def test_a_documents_likelihood(scored):
    model, backend, _, start = scored
    texts, expected = (
        ["b", "short", "c" * (CONTEXT + 1 - len(start)), "the text of three whole windows and a rest"],
        [],
    )
    for text in texts:
        whole = start + ids_of(text)
        cuts = [len(start), *range(CONTEXT + 1, len(whole), CONTEXT), len(whole)]
        expected.append(sum(likelihood(model, whole[:a], whole[a:b]) for a, b in pairwise(cuts)))
    found = backend.loglikelihood_rolling(requests("loglikelihood_rolling", [(x,) for x in (*texts, "")]))
    assert found == pytest.approx([*expected, 0], abs=1e-3)


def test_a_greedy_continuation(scored):
    model, backend, added, start = scored
    prompts, expected = [*PROMPTS, *(["<bos>spelt out"] if added == [BOS] else [])], []
    for prompt in prompts:
        ids, new = (added + ids_of(prompt.removeprefix("<bos>")) or start)[-(CONTEXT - 5) :], []
        while len(new) < 5 and END not in new:
            new.append(int(next_token(model, ids + new).argmax()))
        expected.append(backend.tokenizer.decode(new, skip_special_tokens=True))
    options = {"until": [], "max_gen_toks": 5}
    assert backend.generate_until(requests("generate_until", [(x, options) for x in prompts])) == expected


@pytest.mark.parametrize(
    ("given", "stated"),
    [
        ({}, {"do_sample": False, "temperature": 0}),
        ({"do_sample": False, "temperature": 0.7}, {"do_sample": False, "temperature": 0}),
        ({"temperature": 0.7}, {"do_sample": True, "temperature": 0.7, "top_k": 0}),
        ({"do_sample": True, "top_k": 5}, {"do_sample": True, "temperature": 1, "top_k": 5}),
    ],
)
def test_no_backend_is_left_to_its_own_decoding(given, stated):
    assert _with_stated_decoding(requests("generate_until", [("a", given)])[0]).args == ("a", stated)


def test_an_answer_that_would_merge_with_its_prompt_is_scored_whole():
    backend = Tokenizer(models.BPE({"a": 0, "b": 1, "c": 2, "ab": 3, "\n": 4}, [("a", "b")]))
    tokenizer, model = (
        PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>"),
        tiny_model("llama"),
    )
    scorer = TransformersBackend(model, TextEncoder(tokenizer), CONTEXT, 2)
    found = scorer.loglikelihood(requests("loglikelihood", [("ca", "b"), ("ca", "bc"), ("ca", "c")]))
    assert [x for x, _ in found] == pytest.approx(
        [likelihood(model, [2, 0], x) for x in ([1], [1, 2], [2])], abs=1e-4
    )


def test_only_the_trained_positions_are_used():
    model = save_tiny_model(
        "model", "gpt2", dirgeo_trained_as=TRAINED_AS.stamp({"fields": {}, "context": CONTEXT})
    )
    write_lines("long.jsonl", [{"context": PROMPTS[-1], "continuation": " x"}])
    (row,) = evaluate_models(["model"], ["long.jsonl"]).rows
    perplexity = torch.tensor(-likelihood(model, ids_of(PROMPTS[-1]), ids_of(" x"))).exp()
    assert row.scores["long"].all_metrics["perplexity"] == pytest.approx(float(perplexity), rel=1e-4)
    assert row.context == Reader(byte_tokenizer(), read_config("model")[0]).context == CONTEXT


RECORDS = [{"id": i, "q": f"box {i % 6} has", "a": f"thing {i % 6}"} for i in range(12)]  # each one twice
LIKELIHOOD = {
    "output_type": "loglikelihood",
    "doc_to_text": "q",
    "doc_to_target": " {{a}}",
    "doc_to_choice": None,
}
LIKELIHOOD |= {"metric_list": [{"metric": "acc"}]}


def prompts_of(shots, **config):
    files = {"data_files": dict.fromkeys(("train", "validation", "test"), "rows.jsonl")}
    write_yaml_task("own.yaml", dataset_kwargs=files, **LIKELIHOOD | config)
    scorer = Scorer(["own.yaml"], Settings(num_fewshot=shots), byte_tokenizer())
    return [(request.doc, request.args[0]) for request in scorer._requests]


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"fewshot_split": "test"},
        {"training_split": "train"},
        {"test_split": None, "validation_split": "validation", "fewshot_split": "validation"},
        {"fewshot_config": {"sampler": "first_n", "samples": RECORDS[::-1]}},
        {"output_type": "multiple_choice", "doc_to_choice": "{{[a, 'nothing']}}", "doc_to_target": 0},
        {"output_type": "generate_until", "metric_list": [{"metric": "exact_match"}]},
    ],
    ids=str,
)
def test_no_prompt_holds_its_own_answer(config):
    write_lines("rows.jsonl", RECORDS)
    for doc, prompt in prompts_of(5, **config):
        assert doc["a"] not in prompt and prompt.count("thing") == 5


def test_too_few_other_shots_are_refused_and_clean_ones_stay(monkeypatch):
    write_lines("rows.jsonl", RECORDS)
    with pytest.raises(DirgeoError, match=r"(?s)fewer than 11 shots.*Lower --num-fewshot"):
        prompts_of(11)
    ours = prompts_of(2)
    monkeypatch.setattr(
        "megatron_ext.analysis.evaluation.harness.keep_answers_out_of_shots", lambda task: None
    )
    changed = [new != old for new, old in zip(ours, prompts_of(2), strict=True)]
    assert changed == [doc["a"] in prompt for doc, prompt in prompts_of(2)] and any(changed)


@pytest.mark.parametrize("second", ["shards", "pytorch_model.bin", "adapter"])
def test_two_sets_of_weights_are_refused_unless_they_agree(second):
    def save_beside(model):
        if second == "shards":
            model.save_pretrained("model", max_shard_size="20KB")
        else:
            torch.save(model.state_dict(), "model/pytorch_model.bin")

    save_beside(model := save_tiny_model("model", tie_word_embeddings=True))
    load_model("model")
    if second == "adapter":
        Path("model/adapter_config.json").write_text("{}")
    else:
        model.model.norm.weight.data[-1] += 1
        save_beside(model)
    with pytest.raises(DirgeoError, match=r"model holds (two different sets|an adapter)"):
        load_model("model")


def test_a_tasks_digest_follows_its_content_and_not_its_place():
    def digest(records, helper="1", folder=".", settings=None, **config):
        Path(folder).mkdir(exist_ok=True)
        write_lines(data := Path(folder, "quiz.jsonl"), records)
        os.utime(data, (0, 0))
        code = (
            f"def helper():\n    return {helper}\ndef judge(doc, results):\n    return {{'acc': helper()}}\n"
        )
        Path(folder, "judging.py").write_text(code)
        write_yaml_task(task := Path(folder, "own.yaml"), data, process_results="JUDGE", **config)
        task.write_text(task.read_text().replace('"JUDGE"', "!function judging.judge"))
        return tasks_digest([task], settings or Settings(), byte_tokenizer(), 64)

    first, *rest = records = questions(4)
    assert digest(records) == digest(records, folder="moved", settings=Settings(batch_size=1))
    changed = [
        digest(records),
        digest([first | {"gold": (first["gold"] + 1) % 3}, *rest]),
        digest([first | {"choices": [*first["choices"][:2], "new"]}, *rest]),
        digest(records, helper="0"),
        digest(records, description="Choose."),
        *(
            digest(records, settings=Settings(**x))
            for x in ({"limit": 2}, {"num_fewshot": 1}, {"dtype": None})
        ),
    ]
    assert len(set(changed)) == len(changed)


def test_a_models_digest_follows_its_weights_its_config_and_its_tokenizer():
    model, digests = save_tiny_model("model"), []
    for change in (
        lambda: None,
        lambda: (model.lm_head.weight.data[5, 5].add_(1e-6), model.save_pretrained("model")),
        lambda: Path("model/config.json").write_text(
            json.dumps(model.config.to_dict() | {"rms_norm_eps": 0.1})
        ),
        lambda: Path("model/tokenizer_config.json").write_text("{}"),
    ):
        change()
        digests.append(model_digest("model"))
    Path("model/README.md").write_text("A card.")
    assert len(set(digests)) == 4 and model_digest(Path("model").rename("moved")) == digests[-1]


def test_a_checkpoints_digest_sees_other_weights_in_any_part_of_a_shard():
    (folder := Path("iter_0000001")).mkdir()
    digests, size = set(), 1 << 20
    for start in range(0, size, size // 4):
        (folder / "__0_0.distcp").write_bytes(
            bytes(start) + b"x" * (size // 4) + bytes(size - start - size // 4)
        )
        digests.add(checkpoint_digest(folder))
    assert len(digests) == 4


def test_no_secret_is_stored():
    write_lines("quiz.jsonl", questions(3))
    save_tiny_model("model")
    settings = Settings(backend="vllm", vllm_args={"hf_token": "s3cr3t-value", "seed": 3})
    rows = evaluate_models(["model"], ["quiz.jsonl"]).rows
    stored = Scorer(["quiz.jsonl"], settings, byte_tokenizer()).evaluation_of(rows).to_dict()
    assert stored["settings"]["vllm_args"]["seed"] == 3 and "s3cr3t" not in f"{stored} {settings}"
