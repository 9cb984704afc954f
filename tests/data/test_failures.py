"""Whatever goes wrong, preprocessing says so, ends its workers and leaves no file."""

import errno
import gzip
import json
import os
import resource
import signal
import subprocess
import sys

import psutil
import pytest

from megatron_ext import DirgeoError
from megatron_ext.cli.main import main
from megatron_ext.data.documents import ReadOptions
from megatron_ext.data.preprocess import preprocess
from tests.support.ranks import ROOT

TOOL = ROOT / "tools/preprocess_data.py"


def workers_of(pid=None):
    children = psutil.Process(pid).children()
    return [c for c in children if "megatron_ext.data.workers" in (c.as_dict(["cmdline"])["cmdline"] or [])]


@pytest.fixture(autouse=True)
def nothing_is_left(out):
    yield
    assert not list(out.iterdir())
    assert not workers_of()


def test_a_killed_worker(jsonl, texts, tokenizer, out):
    def kill_one(output, _):
        if len(workers := workers_of()) == 2:
            workers[0].kill()

    with pytest.raises(DirgeoError, match=r"worker died \(exit status -9\)"):
        preprocess(jsonl(texts), tokenizer, out / "x", workers=2, on_progress=kill_one)


def test_an_interruption(jsonl, texts, tokenizer, out):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        preprocess(jsonl(texts), tokenizer, out / "x", workers=2, on_progress=interrupt)


def test_an_archive_that_ends_early(jsonl, texts, tokenizer, out):
    path = jsonl(texts[:20_000])
    path.write_bytes(gzip.compress(path.read_bytes(), 1)[:-100])
    with pytest.raises(DirgeoError, match="cut short"):
        preprocess(path, tokenizer, out / "x", options=ReadOptions(skip_bad=True), workers=1)


@pytest.mark.parametrize("room", [50_000, 300_000], ids=["in the tokens", "in the index"])
def test_a_full_disk(jsonl, texts, tokenizer, out, room):
    path = jsonl(texts[:20_000])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def shrink_disk(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))

    try:
        with pytest.raises(DirgeoError, match=r"Cannot write .*x_text_document: .* Make room"):
            preprocess(path, tokenizer, out / "x", workers=1, on_progress=shrink_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_fault_in_the_second_key_keeps_back_the_first(jsonl, texts, tokenizer, out):
    path = jsonl(texts[:5000])
    path.write_text(path.read_text() + '{"text": "a"}\n')
    with pytest.raises(DirgeoError, match="line 5001: there is no key 'title'"):
        preprocess(path, tokenizer, out / "x", keys=["text", "title"], workers=1)


@pytest.mark.parametrize(
    ("settings", "text", "message"),
    [
        ({"eos_token": None}, "a", "--no-append-eod"),
        ({"unknown": "absent"}, "dog", "tokenizer failed"),
        ({}, "\u200b", "no tokens in any document"),
        ({}, " ", r"no documents \(1 empty, 0 bad\)"),
    ],
)
def test_a_tokenizer_or_text_that_gives_no_data(make_tokenizer, jsonl, out, settings, text, message):
    with pytest.raises(DirgeoError, match=message):
        preprocess(jsonl([text]), make_tokenizer(**settings), out / "x")


def test_a_model_folder_without_its_tokenizer(jsonl, tmp_path, out):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(DirgeoError, match=r"no vocabulary|Cannot load the tokenizer"):
        preprocess(jsonl(["a"]), tmp_path, out / "x")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--workers 0", "at least 1"),
        ("--encoding klingon", "Unknown encoding"),
        ("--json-keys text body", "line 1: there is no key 'body'"),
        ("--tokenizer ./absent", "not a folder"),
        ("--tokenizer absent/", "not a folder"),
        ("--input absent.jsonl", "does not exist"),
        ("--dataset-config en", "needs --dataset"),
        ("--input /dev/null --format jsonl --json-keys text title", "only once"),
    ],
)
def test_mistakes_are_reported_before_the_slow_imports(jsonl, out, capsys, monkeypatch, flags, message):
    for module in ("transformers", "megatron.core.datasets.indexed_dataset"):
        monkeypatch.setitem(sys.modules, module, None)
    usual = ["--input", str(jsonl(["a"])), "--tokenizer", str(out), "--output-prefix", f"{out}/x"]
    assert main(["preprocess", *usual, *flags.split()]) == 1
    error = capsys.readouterr().err
    assert message in error and len(error.splitlines()) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_tool(jsonl, texts, tokenizer, out, number):
    flags = ["--input", *[jsonl(texts)] * 200, "--tokenizer", tokenizer, "--output-prefix", out / "x"]
    with subprocess.Popen(
        [sys.executable, TOOL, *flags, "--workers", "2", "--log-interval", "1"],
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as tool:
        assert any("documents" in line for line in tool.stderr)
        workers = workers_of(tool.pid)
        os.killpg(tool.pid, number)
        assert "Traceback" not in tool.communicate(timeout=60)[1]
    assert tool.returncode == 128 + number
    assert len(workers) == 2 and not any(worker.is_running() for worker in workers)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[\n{"text": "the"},\n{"text": "cat"}\n]', "an array"),
        ('\ufeff\r\n[{"text": "the"},\r\n{"text": "cat"}]', "an array"),
        (json.dumps([{"text": "cat"}], indent=2), "an array"),
        (json.dumps({"text": "cat"}, indent=2), "spans several lines"),
        ('{"data": [\n{"text": "the"},\n{"text": "cat"}\n]}', "spans several lines"),
    ],
)
def test_one_json_value_is_no_bad_record_to_skip(tmp_path, tokenizer, out, text, expected):
    (tmp_path / "corpus.json").write_text(text)
    with pytest.raises(DirgeoError, match=f"{expected}.*jq -c"):
        preprocess(tmp_path / "corpus.json", tokenizer, out / "x", options=ReadOptions(skip_bad=True))


def test_a_second_run_on_one_prefix_is_refused_while_the_first_writes(jsonl, tokenizer, out):
    def start_another(*_):
        preprocess(jsonl(["cat"]), tokenizer, out / "x", workers=1, overwrite=True)

    with pytest.raises(DirgeoError, match="Another process is writing"):
        preprocess(jsonl(["the"]), tokenizer, out / "x", workers=1, overwrite=True, on_progress=start_another)


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_read_only_folder_gets_a_sentence(jsonl, tokenizer, out, monkeypatch, capsys, is_foreseen):
    """Tests may run as root, whom no permission stops."""

    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(out))

    source = jsonl(["cat"])
    monkeypatch.setattr("tempfile.mkdtemp", refuse)
    monkeypatch.setattr("os.access", lambda path, mode: not (is_foreseen and mode == os.W_OK))
    command = "preprocess", "--input", source, "--tokenizer", tokenizer, "--output-prefix", out / "x"
    assert main(list(map(str, command))) == 1
    message = capsys.readouterr().err
    assert "Choose another place" in message and "Errno" not in message
