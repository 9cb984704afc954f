"""Run the shell commands of the manual, as they are written.

They run in a folder where the names of Hub models and of data sets are tiny local copies. `SMALLER` appends
flags that shorten a command. A block that needs more than this machine is in `ELSEWHERE`, with its test.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_ext.cli.main import main
from tests.docs.pages import PAGES, TUTORIALS, shell_blocks
from tests.support.hf_models import save_tiny_model
from tests.support.ranks import ROOT, free_port
from tests.support.training import TINY

# A piece of a block -> what checks those commands in its place.
ELSEWHERE = {
    "make demo": "tests/demo/test_demo.py",  # and `make test` is the quick part of this run
    " qualify": "tests/qualify/test_command.py",
    "make bundle": "tests/qualify/test_bundle.py",
    "scripts.gpu_visit": "tests/qualify/test_gpu_visit.py",
    "benchmarks.step_goals": "tests/qualify/test_gpu_visit.py",
    "examples/gpu_ladder": "tests/experiments/test_gpu_ladder.py",
    "docker build": "tests/examples/test_docker.py",
    "hostfile.sh": "tests/examples/test_jobs.py",
    "sbatch": "tests/examples/test_slurm.py",
    "prepare-data.sh": "tests/examples/test_recipes.py",  # these download tens of gigabytes
    "apt-get install": "tests/examples/test_kubernetes.py",
    "vllm serve": "tests/serving/test_commands.py",
    "--backend vllm": "tests/serving/test_commands.py",
    ".venv-compress": "Makefile",  # `make test-compress` installs the same
}
SMALLER = {
    r"^dirgeo eval (?!.*--tasks)": "--tasks piqa.jsonl",
    r"^dirgeo ab(?! --config)": "--train-iters 2",
    r"^dirgeo compression": "--make wanda-2of4",  # AWQ needs the other environment
    r"^dirgeo profile": "--prompt 'The keys'",  # the tiny tokenizer has a token per byte
    r"^lm_eval": "--include_path tasks --device cpu",
    r"^python examples/evidence.py": "--length 0.01 --seeds 1 --lr 0.002 --sizes small",
    r"benchmarks\.hf_edit": "--rounds 3 --output results",
    r"benchmarks\.operation": "--rounds 3 --output results",
    r"/pytest ": "--collect-only",  # `make test-full` runs those tests themselves
    r"^make bench$": "--dry-run",  # its parts: benchmarks.operation above, and tests/qualify
}
# Later pages use what earlier ones made.
FIRST = [f"docs/how-to/{name}.md" for name in ("data", "training", "conversion", "hugging-face", "ab")]
NAMES = [*FIRST, *sorted(PAGES.keys() - {*FIRST, *TUTORIALS})]
TOKENIZER = "openai-community/gpt2"
TASK = """task: piqa
dataset_path: json
dataset_kwargs: {data_files: {test: piqa.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: query
doc_to_choice: choices
doc_to_target: gold
metric_list: [{metric: acc}]
"""


def runnable(name):
    blocks = shell_blocks(PAGES[name])
    return [
        line for block in blocks if not any(key in "\n".join(block) for key in ELSEWHERE) for line in block
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    for name in (
        "pretrain_gpt_dirgeo.py",
        "examples",
        "benchmarks",
        "tests",
        "Makefile",
        "pyproject.toml",
        "constraints.txt",
    ):
        (folder / name).symlink_to(ROOT / name)
    (folder / ".venv").symlink_to(sys.prefix)
    shape = {"vocab_size": 1024, "max_position_embeddings": 8192, "attention_bias": False, "mlp_bias": False}
    for name in (
        "HuggingFaceTB/SmolLM2-135M",
        "Qwen/Qwen3-1.7B",
        "openai-community/gpt2",
        "exports/baseline",
    ):
        save_tiny_model(folder / name, **shape)
    paragraphs = [f"Line {n}. " + "The quick brown fox jumps over the lazy dog. " * 4 for n in range(1000)]
    quiz = [{"query": f"Is {n} even?", "choices": ["yes", "no"], "gold": n % 2} for n in range(4)]
    files = {
        "wikitext-2/test.txt": "\n\n".join(paragraphs),
        "wikitext-2/valid.txt": "\n\n".join(paragraphs),
        "books/emma.txt": "\n\n".join(paragraphs),
        "corpus.jsonl": "\n".join(json.dumps({"text": text}) for text in paragraphs),
        "own.jsonl": "\n".join(json.dumps({"text": text[::-1]}) for text in paragraphs),
        "piqa.jsonl": "\n".join(map(json.dumps, quiz)),
        "tasks/piqa.yaml": TASK,
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    with contextlib.chdir(folder):
        flags = f"--input own.jsonl --tokenizer {TOKENIZER} --output-prefix own"
        assert main(["preprocess", *flags.split()]) == 0
    shutil.unpack_archive(ROOT / "tests/released/6e6fa9d.tar.xz", folder / "released", filter="data")
    (folder / "dirgeo-demo").symlink_to("released/runs")
    return folder


def adapted(line):
    line = line.replace(" /data/", " data/").replace("=/data/", "=data/").replace(" | grep '^|'", "")
    # Each run spends far longer on imports than on training. A ladder has too many, and is only planned.
    line = re.sub(r"--seeds \d+( --target)?", lambda x: f"--dry-run {x[0]}" if x[1] else "--seeds 1", line)
    tokenizer = f"HuggingFaceTokenizer --tokenizer-model {TOKENIZER} --data-path own_text_document"
    flags = re.sub(r"NullTokenizer --vocab-size \d+", tokenizer, " ".join(TINY.split()))
    line = line.replace("<Megatron flags>", flags)
    line = re.sub(r"\b(deepspeed|torchrun) (?=\S*[ .])", rf"\1 --master_port {free_port()} ", line, count=1)
    return " ".join([line, *(flags for pattern, flags in SMALLER.items() if re.search(pattern, line))])


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if runnable(name)])
def test_the_commands_of_a_page_run(folder, name):
    script = "\n".join(adapted(line) for line in runnable(name))
    variables = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    variables |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    options = {"cwd": folder, "env": os.environ | variables, "stdin": subprocess.DEVNULL, "timeout": 900}
    run = subprocess.run(["bash", "-exc", script], capture_output=True, text=True, **options)
    assert run.returncode == 0, run.stdout[-1000:] + run.stderr[-4000:]


def test_every_exception_is_still_needed_and_names_a_real_check():
    shown = [line for text in PAGES.values() for block in shell_blocks(text) for line in block]
    assert [key for key in ELSEWHERE if not any(key in line for line in shown)] == []
    assert [pattern for pattern in SMALLER if not any(re.search(pattern, line) for line in shown)] == []
    assert [path for path in ELSEWHERE.values() if not (ROOT / path).exists()] == []
