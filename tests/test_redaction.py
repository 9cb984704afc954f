import json

import pytest

from megatron_ext.redaction import HIDDEN, names_a_secret, redacted
from megatron_ext.settings.table import SETTINGS

SECRET = "s3cr3t-value"


@pytest.mark.parametrize(
    "shape",
    [
        {"hf_token": "%s", "tensor_parallel_size": 8},
        {"token": "%s"},
        {"comet": {"api_key": "%s", "project": "p"}},
        {"model_loader_extra_config": {"s3": [{"secretAccessKey": "%s"}]}},
        {"credentials": {"user": "%s"}},
        {"headers": {"Authorization": "%s"}},
        ["--lr", "1", "--wandb-api-key", "%s", "--seed", "2"],
        ["--hf-token=%s", "kept"],
        ["--vllm-args", '{"hf_token": "%s", "seed": 1}'],
        "HF_TOKEN=%s python train.py",
        "--export=ALL,WANDB_API_KEY=%s,A=1",
        "run --password '%s' --seed 1",
        "non-default args: {'hf_token': '%s'}",
        "https://%s@example.org/data.jsonl",
        "https://example.org/a.json?X-Amz-Signature=%s&part=1",
        "Authorization: Bearer %s",
    ],
)
def test_only_the_secret_is_hidden(shape):
    given, expected = (json.loads(json.dumps(shape) % word) for word in (SECRET, HIDDEN))
    assert redacted(given) == expected
    assert redacted(expected) == expected
    assert SECRET in str(given)


def test_a_secret_is_known_by_its_form_or_by_where_else_it_stands(monkeypatch):
    assert redacted("s3://me:p@ss@bucket/a@b") == f"s3://{HIDDEN}@bucket/a@b"
    assert redacted(f"401 for hf_{'a1' * 17}.") == f"401 for {HIDDEN}."
    assert redacted(f"bad {SECRET}", {"engine": {"hf_token": SECRET}}) == f"bad {HIDDEN}"
    monkeypatch.setenv("WANDB_API_KEY", SECRET)
    assert redacted({"name": f"run-{SECRET}"}) == {"name": f"run-{HIDDEN}"}


def test_ordinary_settings_stay():
    settings = {
        "fim_pad_token": "<pad>",
        "json_key": "text",
        "tokenizer_model": "/models/hf_tokenizer@2",
        "hf_token": True,
        "command": ("--use-auth-token", "--max-tokens", "5", "--eos-token", "</s>"),
        "url": "https://example.org:80/a@b?key=text",
        3: None,
    }
    assert redacted(settings) == settings
    assert [name for name in SETTINGS if names_a_secret(name)] == []
