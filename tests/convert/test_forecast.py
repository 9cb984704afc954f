"""The line that a launch prints says what the export then does."""

import random
import re
from collections import Counter

import pytest

from megatron_ext.matching.obstacles import NotExportableError
from tests.convert.conversions import EXPERTS, FAMILIES, LATENT, PLAIN, SIGMOID, YARN, export, save_checkpoint
from tests.support.hf_models import byte_tokenizer

SHARED = "--moe-shared-expert-intermediate-size 20"
# From each list one entry is drawn. The empty ones keep most of the models exportable.
CHOICES = [
    ["--normalization RMSNorm"] * 5 + [""],
    ["--swiglu"] * 6 + ["--quick-geglu --disable-bias-linear", "--squared-relu --no-bias-gelu-fusion", ""],
    ["--disable-bias-linear"] * 4 + ["--disable-bias-linear --add-qkv-bias", ""],
    [""] * 3 + ["--qk-layernorm"],
    [""] * 4 + ["--untie-embeddings-and-output-weights", "--apply-layernorm-1p", "--num-query-groups 4"],
    [""] * 6
    + [f"--position-embedding-type {kind}" for kind in ("none", "learned_absolute", f"yarn {YARN}")]
    + ["--rotary-percent 0.5", "--rotary-interleaved", "--no-rope-freq 2", "--use-rope-scaling"],
    [""] * 5 + ["--window-size 5,0", "--window-size 5,0 --window-attn-skip-freq 2"],
    [""] * 4
    + [
        f"--disable-bias-linear {experts}"
        for experts in (
            *(EXPERTS, SIGMOID, SIGMOID, f"{EXPERTS} --moe-router-pre-softmax --moe-layer-freq [1,0]"),
            *(f"{EXPERTS} {SHARED}", f"{EXPERTS} {SHARED} --moe-shared-expert-gate"),
            f"{EXPERTS} --moe-router-score-function sigmoid --moe-router-topk 1",
            *(f"{SIGMOID} --moe-router-topk 2", f"{EXPERTS} --moe-router-topk-scaling-factor 2"),
        )
    ],
    [""] * 14 + ["--softmax-type off-by-one", "--mtp-num-layers 1", "--apply-query-key-layer-scaling"],
    [f"--dirgeo-site {site}" for site in ("none", "value-full", "residual-attn", "residual-mlp")],
]
LATENTS = ["--q-lora-rank 8", f"--q-lora-rank 8 {YARN}", "", "--dirgeo-no-query-norm", "--rope-type rope"]


def random_flags(seed):
    generator = random.Random(seed)
    flags = [generator.choice(choices) for choices in CHOICES]
    if generator.random() < 0.25:
        # Megatron refuses the others beside latent attention.
        flags = [flag for flag in flags if not re.search("yarn|interleaved|geglu|relu|query-groups", flag)]
        flags += [LATENT, generator.choice(LATENTS)]
    return " ".join(filter(None, flags))


def forecast_and_outcome(train, folder, *flags):
    (line,) = re.findall("dirgeo: export: (.*)", save_checkpoint(train, folder / "run", *flags).log)
    try:
        exported = export(folder / "run", folder / "out")
    except NotExportableError as error:
        return line, f"NOT POSSIBLE: {error.obstacle}. See docs/reference/families.md."
    return line, f"as {exported.family}"


@pytest.mark.slow
def test_over_random_architectures(train, tmp_path):
    outcomes = Counter()
    for seed in range(60):
        line, outcome = forecast_and_outcome(train, tmp_path / str(seed), flags := random_flags(seed))
        print(f"{flags}\n    {line}")
        assert line == outcome, flags
        outcomes[outcome.partition(":")[0]] += 1
    print(outcomes)
    assert len(outcomes) >= 9 and outcomes["NOT POSSIBLE"] >= 10


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (
            f"{LATENT.replace('--qk-layernorm', '')} --q-lora-rank 8 {SIGMOID} --moe-router-topk 2",
            "DeepSeek-V3 comes closest, but this run has no --qk-layernorm, a --moe-router-topk that is not",
        ),
        (f"{PLAIN} --qk-l2-norm --softmax-type off-by-one", "has --qk-l2-norm, --softmax-type off-by-one."),
    ],
    ids=["of a family", "of the table"],
)
def test_the_flags_that_prevent_an_export_are_named(train, tmp_path, flags, named):
    line, outcome = forecast_and_outcome(train, tmp_path, flags)
    assert line == outcome and named in line


def test_a_tokenizer_that_changes_the_family_changes_the_line(train, tmp_path):
    byte_tokenizer().save_pretrained(tmp_path / "bytes")
    flags = "--window-size=-1,0 --tokenizer-type HuggingFaceTokenizer --tokenizer-model", tmp_path / "bytes"
    line, outcome = forecast_and_outcome(train, tmp_path, FAMILIES["qwen2"], *flags)
    assert line == outcome
