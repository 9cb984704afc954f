"""`vllm serve` and `dirgeo eval --backend vllm`, as a user runs them. vLLM's CPU kernels are a stand-in."""

import json
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import suppress

import pytest
import torch

from megatron_ext import Edit
from megatron_ext.cli.main import main
from tests.analysis.eval_tasks import write_yaml_task
from tests.serving.environment import BIN, ENGINE, ROOT, as_flags, variables
from tests.serving.models import PROMPT, logprobs, save
from tests.support.ranks import free_port

pytestmark = pytest.mark.vllm

SECRET = "s3cr3t-value"


def post(server, port, path, body):
    """Try until the server listens."""
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode(), headers)
    direct, deadline = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.monotonic() + 300
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionRefusedError):
            try:
                return json.load(direct.open(request, timeout=120))
            except urllib.error.URLError as error:
                raise error.reason if isinstance(error.reason, OSError) else error from None
        time.sleep(1)
    pytest.fail("The server did not start.")


def test_a_real_server_answers_with_the_edited_models_tokens(tmp_path):
    stock, edited = save(folder := tmp_path / "model", "qwen3", Edit(["value-exclude-self", "residual-attn"]))
    expected, unedited = (
        model.generate(torch.tensor([PROMPT]), max_new_tokens=5, eos_token_id=None)[0].tolist()
        for model in (edited, stock)
    )
    port = free_port()
    command = [
        BIN / "vllm",
        "serve",
        folder,
        "--trust-remote-code",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    request = {"prompt": PROMPT, "max_tokens": 5, "temperature": 0, "logprobs": 0, "return_token_ids": True}
    with subprocess.Popen([*command, *as_flags(ENGINE)], cwd=tmp_path, env=variables(tmp_path)) as server:
        try:
            (choice,) = post(server, port, "/v1/completions", request)["choices"]
        finally:
            server.terminate()
    assert choice["token_ids"] == expected[-5:] != unedited[-5:]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(
        logprobs(edited, expected)[-5:].tolist(), abs=1e-4
    )


def evaluate_with_vllm(scratch, arguments, **engine):
    options = json.dumps({name: value for name, value in (ENGINE | engine).items() if name != "dtype"})
    command = [
        BIN / "python",
        "-m",
        "megatron_ext.cli",
        *arguments,
        "--backend",
        "vllm",
        "--vllm-args",
        options,
    ]
    printed = subprocess.run(
        command, cwd=scratch, env=variables(scratch, ROOT), capture_output=True, text=True
    )
    assert printed.returncode == 0 and SECRET not in printed.stdout + printed.stderr, printed.stderr[-5000:]
    return json.loads(printed.stdout)["rows"]


def test_eval_gives_the_same_piqa_answers_on_both_backends(tmp_path, test_data, capsys):
    name, task = "HuggingFaceTB/SmolLM2-135M", str(test_data / "zero-shot/piqa.jsonl")
    folder = tmp_path / "model"
    assert main(["edit", name, str(folder), "--site", "value-full", "--layers", "1:"]) == 0
    capsys.readouterr()
    (folder / "modeling_dirgeo.py").write_text("raise SystemExit('The folder is never trusted.')")
    arguments = ["--tasks", task, "--limit", "40", "--json"]
    assert main(["eval", str(folder), name, *arguments]) == 0
    edited, stock = (row["scores"]["piqa"] for row in json.loads(capsys.readouterr().out)["rows"])
    engine = {
        "max_model_len": 256,
        "max_num_batched_tokens": 512,
        "max_num_seqs": 16,
        "kv_cache_memory_bytes": 2**28,
    }
    (row,) = evaluate_with_vllm(tmp_path, ["eval", folder, *arguments], **engine)
    print("RESULT PIQA", row["scores"]["piqa"]["all_metrics"], "stock", stock["all_metrics"])
    assert row["scores"]["piqa"] == edited and edited["examples"] != stock["examples"]


def test_eval_puts_each_edit_on_a_stock_model_in_an_engine_of_its_own(tmp_path, capsys):
    save(folder := tmp_path / "model", "llama", Edit("none"))
    capsys.readouterr()  # saving imports DeepSpeed, which logs
    rows = [
        {"query": f"{number} is", "choices": ["a", "b", "c", "d"], "gold": number % 4} for number in range(12)
    ]
    (tmp_path / "quiz.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    # The generating task names no temperature, at which the harness would let vLLM sample.
    tasks = [tmp_path / name for name in ("quiz.jsonl", "say.yaml", "read.yaml")]
    # Only ASCII is judged, since vLLM holds back the bytes of an unfinished character.
    (tmp_path / "judging.py").write_text(
        "def total(doc, said):\n    return {'sum': sum(said[0].encode('ascii', 'ignore'))}\n"
    )
    texts = {"doc_to_choice": None, "doc_to_target": "query"}
    say = {"output_type": "generate_until", "generation_kwargs": {"until": [], "max_gen_toks": 2}}
    say |= {"process_results": "JUDGE", "metric_list": [{"metric": "sum", "aggregation": "mean"}]}
    write_yaml_task(tasks[1], tasks[0], **texts, **say)
    tasks[1].write_text(tasks[1].read_text().replace('"JUDGE"', "!function judging.total"))
    read = {"output_type": "loglikelihood_rolling", "metric_list": [{"metric": "bits_per_byte"}]}
    write_yaml_task(tasks[2], tasks[0], **texts, **read)
    arguments = ["eval", str(folder), "--tasks", *map(str, tasks), "--json"]
    arguments += ["--site", "residual-attn", "--with-baseline"]
    assert main(arguments) == 0
    expected = [row["scores"] for row in json.loads(capsys.readouterr().out)["rows"]]
    served = evaluate_with_vllm(tmp_path, arguments, max_num_seqs=8, hf_token=SECRET)
    for row, scores in zip(served, expected, strict=True):
        assert (row["scores"]["quiz"], row["scores"]["say"]) == (scores["quiz"], scores["say"])
        assert row["scores"]["read"]["value"] == pytest.approx(scores["read"]["value"], rel=1e-4)
    assert expected[0]["quiz"] != expected[1]["quiz"]
