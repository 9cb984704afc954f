"""Real text is tokenised, trained on through Transformer Engine (TE), resumed and exported.

TE's Python is real, and its binary is the stand-in.
"""

import contextlib
import io
import json
import math
import os
import shlex
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoTokenizer, LlamaForCausalLM

from megatron_ext.cli.main import main
from megatron_ext.demo.corpus import build_corpus, read_passages
from megatron_ext.geometry.edit import TRAINING_SITES
from megatron_ext.hf import load_model, read_config
from tests.convert.conversions import export
from tests.support.comparisons import LIMITS, distance, kernel_of_attention
from tests.support.launchers import BIN, SCRIPT, run_all
from tests.support.on_te.releases import CI_RELEASE, NEWEST, OLDEST, VARIABLE, unpacked_or_skip
from tests.support.ranks import ROOT, free_port
from tests.support.training import Result, Trainer, read_curves

LENGTH, STEPS, RESUMED = 64, 16, 12
VOCABULARY = 512  # on a CPU, the output layer takes most of a step in bf16
LLAMA = f"""
--num-layers 2 --hidden-size 64 --ffn-hidden-size 96 --swiglu --normalization RMSNorm --disable-bias-linear
--seq-length {LENGTH} --max-position-embeddings {LENGTH} --init-method-std 0.1 --bf16 --lr 4e-3
--micro-batch-size 8 --train-iters {STEPS} --save-interval {RESUMED}
"""


class TextTrainer(Trainer):
    """In place of a dataset, it is given the flags that `dirgeo preprocess` printed."""

    def __init__(self, flags, folder):
        super().__init__(Path(flags[flags.index("--data-path") + 1]), folder)
        self.flags = shlex.join(flags)

    def arguments(self, *flags):
        arguments, board = super().arguments(LLAMA, self.flags, *flags)
        index = arguments.index("--vocab-size")
        return arguments[:index] + arguments[index + 2 :], board


@pytest.fixture(scope="module")
def passages():
    """WikiText-2 if it is at hand, and otherwise Python's own documentation and source."""
    data = os.environ.get("DIRGEO_TEST_DATA")
    return read_passages([Path(data, "wikitext-2", "valid.txt")] if data else [])[:100]


@pytest.fixture(scope="module")
def data_flags(passages, tmp_path_factory):
    folder = tmp_path_factory.mktemp("text") / "corpus"
    with mock.patch("megatron_ext.demo.corpus.VOCABULARY", VOCABULARY):
        tokenizer = build_corpus(passages, folder).tokenizer
    files = "--input", folder / "training.jsonl", "--tokenizer", tokenizer, "--output-prefix", folder / "text"
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["preprocess", *map(str, files), "--workers", "1", "--json"]) == 0
    return json.loads(printed.getvalue())["training_flags"]


@pytest.fixture
def train(data_flags, tmp_path):
    return TextTrainer(data_flags, tmp_path)


@pytest.fixture(scope="module")
def held_out(passages, data_flags):
    """The corpus keeps its first passages out of training."""
    tokenizer = AutoTokenizer.from_pretrained(data_flags[data_flags.index("--tokenizer-model") + 1])
    return [tokenizer.encode(passage)[:LENGTH] for passage in passages[:4]]


def logits_on_te(tokens, context):
    tokens = torch.tensor(tokens)
    with torch.no_grad():
        logits = context.model[0].eval()(tokens, torch.arange(LENGTH).expand_as(tokens), None)
    return logits.float().numpy(), kernel_of_attention(context)


def relative_error(logits, expected):
    return ((logits - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(
    ("site", "release"),
    [
        *((site, CI_RELEASE) for site in TRAINING_SITES),
        *(
            pytest.param(site, release, marks=pytest.mark.slow)
            for site in ("value-full", "value-exclude-self")
            for release in (OLDEST, NEWEST)
        ),
    ],
)
def test_real_text_trains_resumes_and_exports(train, held_out, tmp_path, site, release):
    whole = train("--dirgeo-site", site, "--save", tmp_path / "whole", te=release)
    assert "backend: Transformer Engine" in whole.log and "matches the dense reference" in whole.log
    assert whole.losses[-1] < math.log(VOCABULARY / 2)

    resume = f"--ckpt-step {RESUMED} --load", tmp_path / "whole", "--save", tmp_path / "rest"
    rest = train(*resume, te=release, inspect=lambda context: logits_on_te(held_out, context))
    assert (rest.losses, rest.grad_norms) == (whole.losses[RESUMED:], whole.grad_norms[RESUMED:])
    [(trained_logits, kernel)] = rest.values
    assert kernel == ["fused"]

    exported = export(tmp_path / "rest", tmp_path / "exported")
    assert exported.agreement.difference <= exported.agreement.limit
    assert exported.edit.sites == (site,)
    with torch.no_grad():
        logits = load_model(tmp_path / "exported", torch.float32)(torch.tensor(held_out)).logits
        error = relative_error(logits, torch.tensor(trained_logits))
        assert error < 1e-2
        if site != "none":
            stock = read_config(tmp_path / "exported")[0]
            unedited = LlamaForCausalLM.from_pretrained(
                tmp_path / "exported", config=stock, dtype=torch.float32
            )
            other = relative_error(unedited(torch.tensor(held_out)).logits, logits)
            # With the init and rate in LLAMA, each site moves the logits by about 3% or more on either text.
            assert other > max(2e-2, 5 * error)


def torchrun(ranks):
    address = "--master-addr", "127.0.0.1", "--master-port", free_port()
    return [BIN / "torchrun", "--nproc-per-node", ranks, *address, "-m"]


def deepspeed(ranks):
    return [
        BIN / "deepspeed",
        "--num_gpus",
        ranks,
        "--master_addr",
        "127.0.0.1",
        "--master_port",
        free_port(),
        "--module",
    ]


@pytest.mark.parametrize(
    ("launcher", "release"), [(torchrun, CI_RELEASE), pytest.param(deepspeed, NEWEST, marks=pytest.mark.slow)]
)
def test_a_launcher_trains_on_two_context_ranks_as_one_rank_does(train, tmp_path, launcher, release):
    unpacked_or_skip(release)
    flags = "--dirgeo-site value-exclude-self --train-iters 4"
    arguments, board = train.arguments(flags, "--context-parallel-size 2")
    command = [*launcher(2), "tests.support.on_te", SCRIPT, *arguments]
    run_all([command], tmp_path, PYTHONPATH=str(ROOT), **{VARIABLE: release})
    launched = Result((tmp_path / "launcher-1.log").read_text(), read_curves(board), [])
    assert "backend: Transformer Engine" in launched.log
    assert distance(launched, train(flags, te=release)).within(LIMITS["bf16"])
