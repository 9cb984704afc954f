import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from lm_eval.tasks import TaskManager
from tokenizers.processors import TemplateProcessing

from megatron_ext import DirgeoError, Edit
from megatron_ext.analysis.evaluation import Evaluation, Settings, suite
from megatron_ext.analysis.evaluation.jsonl_tasks import JsonLinesTask
from megatron_ext.analysis.evaluation.run import evaluate_models
from megatron_ext.analysis.evaluation.settings import PRESETS
from megatron_ext.cli.main import main
from megatron_ext.hf import attach_edit
from tests.analysis.eval_tasks import questions, write_lines, write_yaml_task
from tests.support.hf_models import byte_tokenizer, densely_edited, save_tiny_model, tiny_model

EDIT = Edit(["value-exclude-self", "residual-attn"])

NEEDLE_CODE = """
from datasets import Dataset
from lm_eval.tasks.ruler.common_utils import *

def make(max_seq_lengths, **metadata):
    assert get_tokenizer(resolve_tokenizer_name(metadata)).eos_token == "<end>"
    rows = [{"input": "a", "outputs": [text], "max_length": max_seq_lengths[0]} for text in ("", "needle")]
    return {"test": Dataset.from_list(rows)}
"""
NEEDLE_TASK = """
task: needle
custom_dataset: !function needle.make
process_results: !function needle.process_results
test_split: test
output_type: generate_until
doc_to_text: input
doc_to_target: "{{outputs}}"
generation_kwargs: {until: [], max_gen_toks: 2}
metric_list:
  - {metric: "4096", aggregation: !function needle.aggregate_metrics, higher_is_better: true}
  - {metric: "8192", aggregation: !function needle.aggregate_metrics, higher_is_better: true}
"""


@torch.no_grad()
def scored_directly(model, by_length=True):
    tokenizer, right = byte_tokenizer(), []
    for question in questions():
        scores = []
        for choice in question["choices"]:
            ids = torch.tensor([tokenizer(f"{question['query']} {choice}").input_ids])
            each = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
            scores.append(each[len(question["query"]) - 1 :].sum() / (len(choice) if by_length else 1))
        right.append(float(torch.stack(scores).argmax() == question["gold"]))
    return right


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DISABLE_MULTIPROC", "1")  # or the harness forks a pool to bootstrap
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    save_tiny_model("stock")
    save_tiny_model("edited")
    attach_edit(Path("edited"), EDIT)
    write_lines("quiz.jsonl", questions())


@pytest.fixture
def without_the_harnesss_own_tasks(monkeypatch):
    """Indexing them takes seconds."""
    monkeypatch.setattr(suite, "TaskManager", lambda **kw: TaskManager(**kw | {"include_defaults": False}))


def run(capsys, *arguments):
    assert main(["eval", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_scores_match_a_direct_computation_with_and_without_the_edit():
    result = evaluate_models(["stock", "edited"], ["quiz.jsonl"])
    stock, edited = (
        scored_directly(tiny_model("llama")),
        scored_directly(densely_edited(tiny_model("llama"), EDIT)),
    )
    assert stock != edited
    assert [row.scores["quiz"].examples for row in result.rows] == [stock, edited]
    assert [row.edit for row in result.rows] == [Edit("none"), EDIT]
    differences = np.subtract(edited, stock)
    paired = result.difference(result.rows[1])
    assert (paired.value, paired.stderr) == pytest.approx(
        (differences.mean(), differences.std(ddof=1) / 24**0.5)
    )


def test_edit_flags_give_the_saved_models_scores(capsys):
    flags = "--site", "value-exclude-self", "residual-attn", "--with-baseline"
    applied = run(capsys, "stock", "--tasks", "quiz.jsonl", *flags)["rows"]
    saved = run(capsys, "stock", "edited", "--tasks", "quiz.jsonl")["rows"]
    assert [(row["edit"], row["scores"]) for row in applied] == [
        (row["edit"], row["scores"]) for row in saved
    ]


def test_batch_size_does_not_change_a_score(monkeypatch):
    monkeypatch.setattr("multiprocessing.Pool", lambda *_: pytest.fail("A forked pool can hang at its exit."))
    write_lines(
        "cloze.jsonl", [{"context": q["query"], "continuation": q["choices"][0]} for q in questions()]
    )
    tasks = ["quiz.jsonl", "cloze.jsonl"]
    one, many = (evaluate_models(["edited"], tasks, settings=Settings(batch_size=n)).rows[0] for n in (1, 13))
    assert one.scores["quiz"] == many.scores["quiz"]
    assert one.scores["cloze"].all_metrics["perplexity"] == pytest.approx(
        many.scores["cloze"].all_metrics["perplexity"], rel=1e-4
    )


def test_a_yaml_task_and_a_json_lines_file_agree(capsys):
    write_yaml_task("same.yaml")
    scores = run(capsys, "stock", "--tasks", "quiz.jsonl,same.yaml", "--metric", "acc")["rows"][0]["scores"]
    assert (
        scores["quiz"]["examples"]
        == scores["same"]["examples"]
        == scored_directly(tiny_model("llama"), False)
    )
    assert scores["quiz"]["all_metrics"] == scores["same"]["all_metrics"]


def test_the_papers_table_from_local_copies_of_its_tasks(without_the_harnesss_own_tasks, capsys):
    write_lines("short.jsonl", [question | {"query": "q" * n} for n, question in enumerate(questions(27), 1)])
    Path("tasks").mkdir()
    for name in PRESETS["paper-seven"]:
        write_yaml_task(f"tasks/{name}.yaml", "short.jsonl")
    result = run(capsys, "stock", "--paper-table", "--include-path", "tasks", "--limit", "1")
    sites = ["residual-attn", "value-full", "value-exclude-self", "drop-diagonal"]
    edits = [Edit("none"), *(Edit(site, scope="joint", layers="1:") for site in sites)]
    assert [Edit.from_dict(row["edit"]) for row in result["rows"]] == edits
    assert {name: (s["metric"], s["shots"]) for name, s in result["rows"][4]["scores"].items()} == {
        "openbookqa": ("acc_norm", 0),
        "piqa": ("acc_norm", 0),
        "boolq": ("acc", 0),
        "rte": ("acc", 0),
        "winogrande": ("acc", 5),
        "hellaswag": ("acc_norm", 10),
        "arc_challenge": ("acc_norm", 25),
    }
    assert len({row["scores"]["hellaswag"]["prompts"] for row in result["rows"]}) == 1


def test_a_group_is_weighted_as_the_harness_says_and_counts_once(without_the_harnesss_own_tasks):
    write_lines("few.jsonl", questions(8))
    Path("tasks").mkdir()
    write_yaml_task("tasks/large.yaml")
    write_yaml_task("tasks/small.yaml", "few.jsonl")
    group = {"group": "both", "task": ["large", "small"], "aggregate_metric_list": [{"metric": "acc"}]}
    Path("tasks/both.yaml").write_text(json.dumps(group))
    result = evaluate_models(["stock"], ["both", "quiz.jsonl"], settings=Settings(include_path="tasks"))
    assert result.averages == {
        "both": {"large": 0.75, "small": 0.25},
        "mean": {"large": 0.375, "small": 0.125, "quiz": 0.5},
    }
    assert result.rows[0].scores["large"].metric == "acc"


def test_generation_and_perplexity_tasks_run_and_a_perplexity_is_not_averaged(capsys):
    no_choices = {"doc_to_choice": None, "doc_to_target": "query"}
    generation = {"generation_kwargs": {"until": ["\n"], "max_gen_toks": 3}, "output_type": "generate_until"}
    write_yaml_task("say.yaml", **no_choices, **generation, metric_list=[{"metric": "exact_match"}])
    rolling = {"output_type": "loglikelihood_rolling", "metric_list": [{"metric": "byte_perplexity"}]}
    write_yaml_task("read.yaml", **no_choices, **rolling)
    assert main(["eval", "stock", "edited", "--tasks", "say.yaml", "read.yaml", "--output", "out.json"]) == 0
    result, printed = Evaluation.load(Path("out.json")), capsys.readouterr().out
    assert result.names == ["say", "read"]
    assert f"{result.rows[1].scores['read'].value:.3f}" in printed
    assert f"Edit: {EDIT}" in printed


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(encoding, newline):
    record = json.dumps(
        {"query": "é\u2028?", "choices": ["a", "b"], "gold": 1.0, "id": 3}, ensure_ascii=False
    )
    Path("saved.jsonl").write_bytes(f"{record}{newline} {newline}\ufeff{record}".encode(encoding))
    expected = {"prompt": "é\u2028? ", "choices": ["a", "b"], "target": 1}
    assert list(JsonLinesTask(Path("saved.jsonl")).eval_docs) == [expected] * 2


@pytest.mark.parametrize(
    ("query", "choice", "cue", "prompt"),
    [
        ("Q", "a", "Answer:", "Q\nAnswer: "),
        ("Q\n", "a", "Answer:", "Q\nAnswer: "),
        ("Q\n", "a", None, "Q\n"),
        ("Q", " a", None, "Q"),
    ],
)
def test_a_query_and_its_answer_are_one_space_apart(query, choice, cue, prompt):
    write_lines("one.jsonl", [{"query": query, "choices": [choice, choice], "gold": 0}])
    assert JsonLinesTask(Path("one.jsonl"), cue).eval_docs[0]["prompt"] == prompt


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"query": "q", "choices": ["a", "b"], "gold": 2}', "gold must be an index from 0 to 1, not 2"),
        ('{"query": "q", "choices": ["a", "b"], "gold": "1"}', 'not "1"'),
        ('{"query": "q", "choices": ["a", "b"], "gold": true}', "not true"),
        ('{"query": "q", "choices": ["a", ""], "gold": 0}', "none of them empty"),
        ('{"question": "q"}', "expected"),
        ('{"context": "q", "continuation": "a"}', "one kind of task"),
        ('{"query": ', "one JSON object per line"),
    ],
)
def test_a_bad_line_is_named(line, message):
    Path("bad.jsonl").write_text(json.dumps(questions()[0]) + "\n" + line)
    with pytest.raises(DirgeoError, match=f"bad.jsonl, line 2: .*{message}"):
        JsonLinesTask(Path("bad.jsonl"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("stock ./absent", "absent is not a folder"),
        ("stock no--such", "no--such is not a folder here, and cannot be read from the Hub"),
        ("stock edited --site value-full", "edited already has the edit"),
        ("stock edited --site none", "edited was saved with the edit"),
        ("stock --site none --with-baseline", "each model twice"),
        ("stock --layers 1:", "need --site"),
        ("stock --paper-table --site value-full", "Drop --site"),
        ("stock --site value-full --layers 9", "3 layers"),
        ("stock --batch-size 0", "--batch-size must be 1 or more"),
        ("stock --device gpu", "Cannot use --device gpu"),
        ("stock --output quiz.jsonl", "not written by dirgeo"),
        ("stock --output stock --overwrite", "is a folder"),
        ("stock --output quiz.jsonl/scores.json", "not a writable folder"),
        ("stock --metric f1", "Choose from acc, acc_norm"),
        ("stock --num-fewshot 24", "to 23 or less"),
        ("stock --tasks paper-sixx", "Did you mean paper-six"),
        ("stock --tasks absent.jsonl", "does not exist"),
        ("stock --tasks quiz.jsonl stock/../quiz.jsonl", "twice"),
        ("stock --tasks broken.yaml", "Cannot load the task broken.yaml"),
        ("stock --tasks unsafe.yaml", "--confirm-run-unsafe-code"),
    ],
)
def test_mistakes_are_named_before_any_scoring(arguments, message, without_the_harnesss_own_tasks, capsys):
    write_yaml_task("broken.yaml", "absent.jsonl")
    write_yaml_task("unsafe.yaml", unsafe_code=True)
    tasks = [] if "--tasks" in arguments else ["--tasks", "quiz.jsonl"]
    assert main(["eval", *arguments.split(), *tasks]) == 1
    printed = capsys.readouterr()
    assert message in printed.err
    assert "Scoring" not in printed.err
    assert not printed.out


def test_a_model_that_gives_nan_gets_no_score():
    model = tiny_model("llama")
    model.model.norm.weight.data[0] = float("nan")
    model.save_pretrained("stock")
    with pytest.raises(DirgeoError, match="stock gives NaN"):
        evaluate_models(["stock"], ["quiz.jsonl"], settings=Settings(limit=1))


def test_an_answer_longer_than_the_context_is_named():
    save_tiny_model("short", max_position_embeddings=4)
    with pytest.raises(DirgeoError, match="5 tokens of its own, and the model's context is 4"):
        evaluate_models(["short"], ["quiz.jsonl"])


def test_a_task_built_like_rulers_gets_the_tokenizer_and_the_length():
    """RULER's own generators download text, so this one borrows only its tokenizer lookup and its scoring."""
    Path("needle.py").write_text(NEEDLE_CODE)
    Path("needle.yaml").write_text(NEEDLE_TASK)
    (Path("edited") / "modeling_dirgeo.py").write_text("raise SystemExit('ran')")
    score = partial(evaluate_models, tasks=["needle.yaml"], settings=Settings(ruler_length=8192))
    with pytest.raises(DirgeoError, match="RULER needs 8192 tokens of context and edited has 2048"):
        score(["edited"])
    save_tiny_model("long", max_position_embeddings=8192)
    needle = score(["long"]).rows[0].scores["needle"]
    assert (needle.metric, needle.value, needle.stderr) == ("8192", 0.5, 0.5)


@pytest.mark.slow
def test_the_presets_name_tasks_of_the_harness():
    assert {"ruler", *PRESETS["paper-six"], *PRESETS["paper-seven"]} <= TaskManager().task_index.keys()


@pytest.mark.slow
def test_plain_lm_eval_gives_the_same_scores_on_an_edited_model(tmp_path):
    write_yaml_task("same.yaml")
    command = "-m lm_eval --model hf --model_args pretrained=edited,trust_remote_code=True --device cpu"
    command += " --tasks same.yaml --output_path out --log_samples"
    environment = os.environ | {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, *command.split()], check=True, env=environment)
    lines = next(tmp_path.rglob("samples_same*.jsonl")).read_text().splitlines()
    expected = scored_directly(densely_edited(tiny_model("llama"), EDIT))
    assert [json.loads(line)["acc_norm"] for line in lines] == expected


@pytest.mark.slow
def test_gpt2_gets_its_published_piqa_score(test_data, capsys):
    task = str(test_data / "zero-shot/piqa.jsonl")
    result = run(capsys, "openai-community/gpt2", "--tasks", task, "--answer-cue", "Answer:")
    assert result["rows"][0]["summary"]["piqa"]["value"] == pytest.approx(0.6251, abs=0.003)


@pytest.mark.parametrize("start", ["", "<end> "], ids=["no BOS", "a BOS"])
def test_an_end_token_that_the_tokenizer_adds_is_not_scored(start):
    for name, end in ("stock", ""), ("edited", " <end>"):
        save_tiny_model(name)
        tokenizer = byte_tokenizer()
        tokens = [("<end>", tokenizer.eos_token_id)]
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            f"{start}$A{end}", special_tokens=tokens
        )
        tokenizer.save_pretrained(name)
    plain, with_end = (
        row.scores["quiz"] for row in evaluate_models(["stock", "edited"], ["quiz.jsonl"]).rows
    )
    assert with_end.examples == plain.examples and with_end.all_metrics == plain.all_metrics
    assert (plain.examples == scored_directly(tiny_model("llama"))) == (not start)


GENERATES = {"output_type": "generate_until", "doc_to_choice": None, "doc_to_target": "query"}
GENERATES |= {"metric_list": [{"metric": "exact_match"}], "generation_kwargs": {"max_gen_toks": 10**6}}


@pytest.mark.parametrize(
    ("changes", "shots", "expected"),
    [
        (GENERATES, None, "max_gen_toks asks for 1000000 new tokens.*--tasks"),
        ({}, 99, "Lower --num-fewshot"),
        ({"doc_to_text": " "}, None, "only white space"),
        ({"doc_to_choice": ["a" * 9999, "b", "c"]}, None, "10000 tokens of its own"),
    ],
)
def test_what_the_harness_would_assert_is_refused_before_any_scoring(changes, shots, expected):
    write_yaml_task("odd.yaml", **changes)
    begun = []
    with pytest.raises(DirgeoError, match=f"(?s){expected}"):
        evaluate_models(["stock"], ["odd.yaml"], settings=Settings(num_fewshot=shots), report=begun.append)
    assert begun == ["Loading the tasks"]
