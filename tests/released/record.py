"""Record a release: a tiny file of each format that it stores.

Run it in a checkout of that release. It writes NAME.tar.xz here, which must never change.

    python -m tests.released.record NAME
"""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

HERE = Path(__file__).resolve().parent
EDIT = "--dirgeo-site value-exclude-self residual-mlp --dirgeo-parallel-scale 0.25 --dirgeo-scope joint"
TRAINING = """
--num-layers 2 --hidden-size 16 --ffn-hidden-size 16 --num-attention-heads 2 --swiglu --normalization RMSNorm
--disable-bias-linear --position-embedding-type rope --seq-length 32 --max-position-embeddings 32
--init-method-std 0.2 --attention-dropout 0 --hidden-dropout 0 --make-vocab-size-divisible-by 1
--micro-batch-size 2 --train-iters 4 --lr 1e-2 --log-interval 1 --eval-iters 1 --eval-interval 2
--num-workers 0 --tokenizer-type HuggingFaceTokenizer --tokenizer-model tokenizer
--data-path tokens_text_document --split 80,20,0 --data-cache-path cache
"""
RUNS = {
    "none": "--dirgeo-site none",
    "edited": f"{EDIT} --dirgeo-log-interval 2",
    "zero": "--dirgeo-site value-full --deepspeed --deepspeed_config zero.json",
}
TEXT = "--input text.jsonl --max-tokens 64"
COMMANDS = {
    "compare": "compare runs/none runs/edited",
    "sweep": f"sweep runs/none/hf {TEXT} --site value-full --parallel-scales 0 --perp-scales 1",
    "profile": f"profile runs/edited/hf {TEXT}",
    "compression": f"compression runs/none/hf {TEXT} --make wanda-2of4 --calibration text.jsonl",
}
RAMP = "--dirgeo-change-edit --dirgeo-site value-full --dirgeo-ramp-steps 2"
AB = f"ab --seeds 2 --tasks quiz.jsonl --output ab -- {TRAINING} --save-interval 4"
PREPROCESS = "preprocess --input text.jsonl --tokenizer tokenizer --workers 1 --output-prefix"


def write_inputs():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    vocabulary = {token: index for index, token in enumerate([*"0123456789 +=a", "<end>"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained("tokenizer")
    sums = [(f"{a} + {b} =", a + b) for a in range(10) for b in range(10)]
    texts = ({"text": f"{query} {answer}"} for query, answer in sums)
    quiz = ({"query": query, "choices": [str(n), str(n + 1)], "gold": 0} for query, n in sums[::9])
    for name, records in ("text", texts), ("quiz", quiz):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    Path("zero.json").write_text(json.dumps({"zero_optimization": {"stage": 2}}))


def train(run, flags):
    folders = f"--save runs/{run}/checkpoints --save-interval 2 --tensorboard-dir runs/{run}/tensorboard"
    arguments = f"{TRAINING} {folders} {flags}".split()
    subprocess.run([sys.executable, "-m", "megatron_ext.training", *arguments], check=True)


def forget_the_machine():
    for events in list(Path().rglob("events.out.tfevents.*")):
        events.rename(events.with_name("events.out.tfevents"))  # its name holds the host's
    for log in Path().rglob("*.log"):
        log.write_text(log.read_text().replace(sys.prefix, ".venv").replace(str(HERE.parents[1]), "."))


def write_files():
    from megatron_ext.cli.main import main

    def dirgeo(command):
        assert main(command.split()) == 0

    write_inputs()
    dirgeo(f"{PREPROCESS} tokens")
    for run, flags in RUNS.items():
        train(run, flags)
    train("ramped", f"{RAMP} --load runs/none/checkpoints --ckpt-step 2 --save-interval 1")
    dirgeo(AB)
    shutil.rmtree("cache")
    forget_the_machine()
    for run in ("runs/none", "runs/edited"):
        dirgeo(f"export {run}/checkpoints {run}/hf --no-verify")
        dirgeo(f"eval {run}/hf --tasks quiz.jsonl --output {run}/zero-shot.json")
    dirgeo("import runs/edited/hf imported --no-verify")
    Path("imported/flags.txt").write_text(
        Path("imported/flags.txt").read_text().replace(f"{Path.cwd()}/", "")
    )
    for name, command in COMMANDS.items():
        with mock.patch.object(Path, "unlink"):  # so that the sweep leaves its progress file
            dirgeo(f"{command} --output {name}")
        Path(name, "results.json").rename(f"{name}.json")
        shutil.rmtree(name)


if __name__ == "__main__":
    (release,) = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_files()
        shutil.make_archive(str(HERE / release), "xztar")
