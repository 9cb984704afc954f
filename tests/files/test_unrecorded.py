"""Outputs of the releases that kept no record of their files."""

import os
import shutil
import time
from pathlib import Path

import pytest

from megatron_ext import DirgeoError
from megatron_ext.files import amending, check_output_file, ownership

RELEASES = sorted((Path(__file__).parents[1] / "released").glob("*.tar.xz"))
FOLDERS = ("runs/none/hf", "runs/edited/hf", "imported")
# As dirgeo 0.2 wrote it, after `dirgeo card`.
LATER_CARD = """---
library_name: transformers
pipeline_tag: text-generation
tags:
- dirgeo
license: mit
model-index:
- name: hf
  results:
  - task:
      type: text-generation
---

# Llama model with 3,904 parameters

Exported from a Megatron-Core checkpoint by dirgeo 0.2.0. Its run trained it on 256 tokens, in 4 steps. \
In float32 its logits are within 1.0e-06 of Megatron's on random tokens.

```python
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("path/to/this/folder", trust_remote_code=True)
```

## Runtimes

The model carries the edit `value-full`, which the code in this folder applies.

| Runtime | Runs it |
|---|---|
| transformers 5.17 or later, with PEFT and TRL | Yes, with `trust_remote_code=True`, and without dirgeo |
| vLLM | Yes: `vllm serve path/to/this/folder --trust-remote-code` |
| llama.cpp and Ollama | No. The converter to GGUF refuses the model |
| Any other that has its own code for the family | No. The weights alone are another model |

## Notes from the export

    The export has no tokenizer.

## Scores

Measured with lm-evaluation-harness.

| Task | Metric | Score | Standard error | Shots | Examples |
| --- | --- | --- | --- | --- | --- |
| quiz | acc | 0.5 | 0.1 | 0 | 12 |
"""


@pytest.fixture(scope="module", params=RELEASES, ids=lambda path: path.name)
def unpacked(request, tmp_path_factory):
    shutil.unpack_archive(request.param, folder := tmp_path_factory.mktemp("released"), filter="data")
    return folder


@pytest.fixture
def stored(unpacked, tmp_path):
    return shutil.copytree(unpacked, tmp_path / "stored")


def add_old_file(path):
    path.touch()
    os.utime(path, (0, 0))


def age(folder):
    for path in (*folder.rglob("*"), folder):
        os.utime(path, (time.time() - 3600,) * 2)


def test_untouched_outputs_are_ours(unpacked):
    assert [ownership.foreign_in(unpacked / name) for name in FOLDERS] == [{}] * 3
    check_output_file(unpacked / "runs/none/zero-shot.json", overwrite=True)
    for name in ("runs/none/checkpoints", "tokenizer"):
        assert [*ownership.foreign_in(unpacked / name)] == ownership.contents(unpacked / name)


def test_added_and_edited_files_are_not(stored):
    model, imported = stored / "runs/edited/hf", stored / "imported"
    added = {"LICENSE", "train.py", "model-00001-of-00002.safetensors", "pytorch_model.bin"}
    for name in added:
        add_old_file(model / name)
    (model / "config.json").write_text("{}")
    (model / "chat_template.jinja").touch()
    assert ownership.foreign_in(model).keys() == added | {"config.json", "chat_template.jinja"}
    add_old_file(imported / "release/notes.txt")
    with (imported / "flags.txt").open("a") as flags:
        flags.write("--lr 1e-4")
    assert ownership.foreign_in(imported).keys() == {"release/notes.txt", "flags.txt"}


def test_a_card_is_ours_only_word_for_word(stored):
    card = stored / "runs/none/hf/README.md"
    for text in (card.read_text(), LATER_CARD):
        card.write_text(text)
        assert not ownership.foreign_in(card.parent)
        for changed in (text + "Mine.\n", text.replace("\n```python", "\nMine.\n\n```python")):
            card.write_text(changed)
            assert ownership.foreign_in(card.parent).keys() == {"README.md"}


def test_amending_gives_an_old_export_its_record(stored):
    model = stored / "runs/edited/hf"
    (model / "generation_config.json").write_text("{}")
    with amending(model, "*.py", "README.md"):
        for name in ("README.md", "edit.py", "new.py"):
            (model / name).write_text("amended")
    assert ownership.foreign_in(model).keys() == {"generation_config.json"}


def test_reports_compressed_models_and_bundles(stored):
    (report := stored / "report").mkdir()
    (stored / "sweep.json").rename(report / "results.json")
    for name in ("report.html", "sweep-perplexity.png", "sweep-perplexity.pdf", "sweep-mine.png"):
        (report / name).touch()
    compressed = (stored / "runs/none/hf").rename(stored / "wanda-2of4")
    (compressed / "README.md").write_text("mine")
    (bundle := stored / "bundle").mkdir()
    (bundle / "manifest.json").write_text('{"wheels": {"dill": "dill-1.whl"}}')
    for name in ("run.py", "dill-1.whl", "mine-1.whl"):
        (bundle / name).touch()
    age(stored)
    (report / "report.html").write_text("edited")
    assert ownership.foreign_in(report).keys() == {"sweep-mine.png", "report.html"}
    assert ownership.foreign_in(compressed).keys() == {"README.md"}
    assert ownership.foreign_in(bundle).keys() == {"mine-1.whl"}
    assert "config.json" in ownership.foreign_in(compressed.rename(stored / "my-model"))


def test_a_demo_and_the_report_of_an_ab(stored):
    if not (demo := stored / "ab").exists():
        pytest.skip("this release had no `dirgeo ab`")
    for seed in demo.glob("*-seed*"):
        shutil.rmtree(seed)
    add_old_file(demo / ".dirgeo-demo")
    assert not ownership.foreign_in(demo)
    add_old_file(demo / "none/hf/LICENSE")
    (demo / "none/checkpoints/latest_checkpointed_iteration.txt").write_text("8")
    assert len(ownership.foreign_in(demo)) == 2
    (demo / "report.html").write_text("edited")
    check_output_file(demo / "results.json", overwrite=True)
    with pytest.raises(DirgeoError, match="never replaces"):
        check_output_file(demo / "report.html", overwrite=True)


def test_a_plot_is_ours_only_beside_its_scores(stored):
    (plot := stored / "runs/none/zero-shot.png").write_bytes(b"\x89PNG...SoftwareMatplotlib version")
    with pytest.raises(DirgeoError, match="never replaces"):
        check_output_file(plot, overwrite=True)
    age(plot.parent)
    check_output_file(plot, overwrite=True)
