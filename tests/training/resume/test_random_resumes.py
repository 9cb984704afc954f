"""A resume with changed flags goes on as the run would have, or needs a flag that declares the change."""

import random
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

from megatron_ext.run_record import TRAINING_LOSS
from tests.support.layouts import DISTRIBUTED, EP, MODELS, PP, SP, EngineTrainer, zero
from tests.support.training import read_curves
from tests.training.resume.corpus import note_samples, samples_in, texts_of, write_shards

RESHARDABLE = f"{DISTRIBUTED} --dist-ckpt-optim-fully-reshardable"
OVERRIDE = "--override-opt-param-scheduler"
TWO_RANKS = "--distributed-timeout-minutes 9"  # stands for data parallelism
RESUMES_OF_A_RUN = 4

# The saving launch has one of each.
SAVED = [
    ["", MODELS["Llama"], MODELS["GPT-2"], MODELS["MoE"], MODELS["MoE"], MODELS["MoE"], MODELS["untied MTP"]],
    ["", "", DISTRIBUTED, RESHARDABLE, RESHARDABLE, zero(1), "--optimizer sgd", "--ckpt-format torch"],
    ["", "", "", "--bf16"],
    ["--data-path {a}", "--data-path {a} {b}", "--data-path 3 {a} 1 {b}", "--dataloader-type cyclic"],
    ["--dirgeo-site none", "--dirgeo-site value-full", "--dirgeo-site value-exclude-self residual-mlp"],
    ["", "", "", TWO_RANKS, SP, PP, EP],
]
ENGINE, LAYOUT = 2, 6  # their places among a run's flags
# With these, a resume that trains must have the uninterrupted run's losses.
HARMLESS = {
    "length": [f"--train-iters {steps} {OVERRIDE}" for steps in (7, 40, 100)]
    + ["--train-iters 50", f"--train-iters 60 --phase-transition-iterations 6 {OVERRIDE}"],
    "layout": [TWO_RANKS, SP, PP, EP, "one rank", "--micro-batch-size 1"],
    "engine": [DISTRIBUTED, zero(2), zero(3), "--overlap-grad-reduce --ddp-bucket-size 3000"],
    "folder": ["moved"],
}
# These change the run, so a resume that is not refused must name the flag, or the words after the bar.
CHANGING = {
    "data": [
        "--seed 7", "--seq-length 8", "--split 80,20,0", "--dataloader-type cyclic",
        "--data-path 1 {a} 3 {b}", "--data-path {c}",
        "--override-ckpt-iteration 1", f"--phase-transition-iterations 3 {OVERRIDE}",
    ],
    "batch": [f"--global-batch-size {size} {OVERRIDE}" for size in (4, 16)]
    + ["--global-batch-size 12"],
    "optimizer": [
        "--lr 1e-3", f"--lr 1e-3 {OVERRIDE}", "--clip-grad 0.1", f"--weight-decay 0.3 {OVERRIDE}",
        "--optimizer muon", "--no-load-optim|start", f"--decoupled-lr 1e-4 {OVERRIDE}", "--adam-eps 1e-3",
        "--fp16 --initial-loss-scale 64|16",
    ],
    "model": [
        "--num-layers 4", "--num-layers 1", "--hidden-size 64", "--ffn-hidden-size 48", "--mtp-num-layers 2",
        "--rotary-base 50", "--softmax-type learnable", "--hidden-dropout 0.1", "--num-experts 8",
        "--num-query-groups 1", "--squared-relu", "--attention-output-gate",
    ],
    "edit": [
        "--dirgeo-site residual-attn", "--finetune|new optimizer",
        "--dirgeo-change-edit --dirgeo-site residual-attn --dirgeo-ramp-steps 2 --save {new}|ramp",
    ],
}  # fmt: skip


def ranks_for(flags):
    return 2 if any(flag in (TWO_RANKS, SP, PP, EP) for flag in flags) else 1


class Pairs:
    def __init__(self, folder):
        self.folder, self.runs = folder, {}
        self.paths = dict(zip("abc", write_shards(folder / "data", [3000, 2000, 3000]), strict=True))
        shutil.copytree(folder / "data", folder / "moved")
        self.train = EngineTrainer(self.paths["a"], folder)

    def launch(self, flags, **places):
        given = [flag.format(**self.paths | places) if isinstance(flag, str) else flag for flag in flags]
        job, board = self.train.start(
            *given, "--exit-interval 6", ranks=ranks_for(flags), before=note_samples
        )
        outcome = job.wait()
        return outcome, {} if outcome.failed else read_curves(board).get(TRAINING_LOSS, {})

    def saved_run(self, seed):
        """Six steps, with a checkpoint after three. Flags that are refused from the start are drawn again."""
        draw = random.Random(f"saved {seed}")
        while seed not in self.runs:
            flags = ["--data-path {a}", *(draw.choice(group) for group in SAVED)]
            folder = self.folder / f"run-{seed}"
            outcome, losses = self.launch([*flags, f"--save-interval 3 --save {folder}"])
            assert "Traceback" not in outcome.log, (flags, outcome.log[-2000:])
            if not outcome.failed:
                self.runs[seed] = flags, folder, losses, samples_in(outcome.log)
        return self.runs[seed]

    def ending(self, seed):
        """Resume, assert that nothing changed unsaid, and tell how it ended."""
        draw = random.Random(seed)
        flags, folder, losses, samples = self.saved_run(seed // RESUMES_OF_A_RUN)
        groups = HARMLESS | CHANGING if seed % 2 else HARMLESS
        drawn = {name: draw.choice(groups[name]) for name in draw.sample(list(groups), draw.randint(1, 2))}
        flags, places, words = list(flags), {"new": self.folder / f"branch-{seed}"}, []
        for name, change in drawn.items():
            if name in CHANGING:
                change, _, word = change.partition("|")
                words += [] if change in flags else [word or change.split()[0]]
            if change == "--micro-batch-size 1" and MODELS["MoE"] in flags:
                words.append("--micro-batch-size")  # the balancing loss is taken over each micro-batch
            if name == "layout" and change != "--micro-batch-size 1":
                is_possible = change != "one rank" and (change != EP or MODELS["MoE"] in flags)
                flags[LAYOUT] = change if is_possible else ""
            elif name == "engine" and "--optimizer sgd" not in flags:
                flags[ENGINE] = change
            elif change == "moved":
                places |= {key: self.folder / "moved" / Path(path).name for key, path in self.paths.items()}
            else:
                flags.append(change)
        if "--finetune" in flags:  # a new run, which says so and continues nothing
            words = ["new optimizer"]
        outcome, resumed = self.launch([*flags, f"--save-interval 9 --ckpt-step 3 --load {folder}"], **places)
        context = f"seed {seed}: {flags} with {drawn}\n{outcome.log[-1500:]}"
        assert "Traceback" not in outcome.log, context
        if outcome.failed:
            message = outcome.log.rpartition("dirgeo: ")[2]
            print(f"seed {seed}: {list(drawn.values())}: {message}")
            assert re.search("--[a-z]|_[a-z]+_", message), context
            assert outcome.codes[0] == 1 and "lm loss" not in outcome.log, context
            assert len(message.strip().splitlines()) < 9 and set(drawn) != {"folder"}, context
            return "refused"
        lines = outcome.log.partition("lm loss")[0].splitlines()
        said = "\n".join(line for line in lines if line.startswith("dirgeo: "))
        context += f"\n{said}"
        assert resumed and all(word in said for word in words), context
        if "--finetune" not in flags:
            read = {sample for step, sample in samples if step <= 3}
            assert not texts_of(read) & texts_of(sample for _, sample in samples_in(outcome.log)), context
        if words:
            return "named"
        tolerance = 2e-2 if "--bf16" in flags else 1e-4
        assert resumed == pytest.approx({step: losses[step] for step in (4, 5, 6)}, abs=tolerance), context
        assert "WARNING" not in said.replace("WARNING: ignored", ""), context
        return "went on"


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [range(start, start + 20) for start in range(0, 100, 20)], ids=str)
def test_a_resume_goes_on_or_names_what_differs(tmp_path, seeds):
    pairs, endings, faults = Pairs(tmp_path), Counter(), []
    for seed in seeds:
        try:
            endings[pairs.ending(seed)] += 1
        except AssertionError as fault:
            faults.append(str(fault))
    print(f"RESULT {dict(endings)}")
    assert not faults, "\n\n".join(faults)
    assert endings["went on"] >= 3 and endings["named"] + endings["refused"] >= 3
