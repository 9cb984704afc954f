"""A run that ramps its edit out is a stock model to llama.cpp's own converter and program."""

import json
import math
import re
import subprocess
import sys
from pydoc_data.topics import topics

import pytest
import torch

from megatron_ext.cli.main import main
from megatron_ext.convert import export_checkpoint
from tests.support.layouts import MODELS
from tests.support.ranks import ROOT
from tests.support.training import Trainer

TOOLS = ROOT / ".llama-cpp"
CONTEXT = 64


@pytest.mark.slow
@pytest.mark.skipif(not (TOOLS / ".ready").exists(), reason="`make test-llama-cpp` installs llama.cpp")
def test_llama_cpp_gives_transformers_perplexity(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    # The converter takes only tokenizers that it knows.
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    text = " ".join(topics["assignment"].encode("ascii", "ignore").decode().split())[:4000].strip()
    (tmp_path / "text.txt").write_text(text)
    (tmp_path / "corpus.jsonl").write_text(f"{json.dumps({'text': text})}\n" * 10)
    options = "--input", tmp_path / "corpus.jsonl", "--tokenizer", tmp_path / "tokenizer", "--append-eod"
    assert (
        main(["preprocess", *map(str, options), "--output-prefix", str(tmp_path / "own"), "--workers", "1"])
        == 0
    )
    Trainer(tmp_path / "own_text_document", tmp_path)(
        MODELS["Llama"],
        f"--num-layers 2 --hidden-size 64 --num-attention-heads 2 --seq-length {CONTEXT} "
        "--init-method-std 0.05",
        f"--max-position-embeddings {CONTEXT} --global-batch-size 2 --train-iters 60 --lr 1e-2 "
        "--save-interval 60",
        "--dirgeo-site value-full --dirgeo-ramp-out 30 50 --tokenizer-type HuggingFaceTokenizer",
        *("--tokenizer-model", tmp_path / "tokenizer", "--save", tmp_path / "run"),
    )
    export_checkpoint(tmp_path / "run", tmp_path / "hf", verify=False)

    def output(*command):
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout + done.stderr

    [converter] = TOOLS.glob("*/vendor/llama.cpp/convert_hf_to_gguf.py")
    output(
        sys.executable, converter, tmp_path / "hf", "--outfile", tmp_path / "model.gguf", "--outtype", "f32"
    )
    sizes = "-c", CONTEXT, "-b", CONTEXT, "-t", 1
    printed = output(
        TOOLS / "env/bin/llama-perplexity", "-m", tmp_path / "model.gguf", "-f", tmp_path / "text.txt", *sizes
    )
    theirs = float(re.search(r"Final estimate: PPL = (\S+)", printed)[1])

    # llama.cpp scores the second half of each window.
    ids = torch.tensor(tokenizer(text)["input_ids"])
    windows = ids[: len(ids) // CONTEXT * CONTEXT].view(-1, CONTEXT)
    labels = windows.masked_fill(torch.arange(CONTEXT) <= CONTEXT // 2, -100)
    with torch.no_grad():
        ours = math.exp(AutoModelForCausalLM.from_pretrained(tmp_path / "hf")(windows, labels=labels).loss)
    print(f"RESULT perplexity {theirs} in llama.cpp, {ours:.4f} in transformers")
    assert theirs == pytest.approx(ours, rel=0.01) and ours < 500
