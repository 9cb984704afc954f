"""The line that a launch prints says what the export then does. `test_any_model.py` has random models."""

import re

from megatron_ext.matching.obstacles import NotExportableError
from tests.convert.conversions import EXPERTS, FAMILIES, LATENT, PLAIN, SIGMOID, export, save_checkpoint
from tests.support.hf_models import byte_tokenizer


def forecast_and_outcome(train, folder, *flags):
    (line,) = re.findall("dirgeo: export: (.*)", save_checkpoint(train, folder / "run", *flags).log)
    try:
        exported = export(folder / "run", folder / "out")
    except NotExportableError as error:
        return line, f"NOT POSSIBLE: {error.obstacle}. See docs/reference/families.md."
    return line, f"as {exported.family}"


def test_the_flags_that_rule_out_the_stock_families_are_named(train, tmp_path):
    flags = f"{LATENT.replace('--qk-layernorm', '')} --q-lora-rank 8 {SIGMOID} --moe-router-topk 2"
    line, outcome = forecast_and_outcome(train, tmp_path, flags)
    assert outcome == "as Megatron GPT" and line.startswith(f"{outcome}. It will carry its own code: ")
    assert "DeepSeek-V3 comes closest, but this run has no --qk-layernorm, a --moe-router-topk that" in line
    assert "trust_remote_code=True" in (tmp_path / "out/README.md").read_text()


def test_the_flags_that_prevent_an_export_are_named(train, tmp_path):
    line, outcome = forecast_and_outcome(train, tmp_path, PLAIN, EXPERTS, "--moe-expert-capacity-factor 1")
    assert line == outcome and "has --moe-expert-capacity-factor 1.0." in line


def test_a_tokenizer_that_changes_the_family_changes_the_line(train, tmp_path):
    byte_tokenizer().save_pretrained(tmp_path / "bytes")
    flags = "--window-size=-1,0 --tokenizer-type HuggingFaceTokenizer --tokenizer-model", tmp_path / "bytes"
    line, outcome = forecast_and_outcome(train, tmp_path, FAMILIES["qwen2"], *flags)
    assert line == outcome
