"""Play the lives of runs: requeues, flags that are dropped or changed, branches, and kills within saves.

Whatever happens, the last whole checkpoint opens, and the run has the losses and the tokens of an unbroken
one, unless a change was declared. No line that a launch prints counts, but a refusal.
"""

import random
import re
import shutil
import signal
from collections import Counter
from functools import cache

import pytest

from megatron_ext.checkpoints.locate import iteration_of, tokens_of
from megatron_ext.run_record import TOKENS, TRAINING_LOSS, joined_curves, read_launches
from megatron_ext.training.resume.save_folder import latest_checkpoint
from tests.support.layouts import stored_tensors
from tests.support.ranks import Job
from tests.support.training import VOCABULARY, _launch
from tests.training.resume.corpus import files_in, killed_at, remedy_in, write_shards

STEPS, LAUNCHES = 12, 5
ALWAYS = "--num-workers 0 --log-interval 1"
COMMON = [
    "--num-layers 1", "--hidden-size 16", "--num-attention-heads 2", "--max-position-embeddings 16",
    "--seq-length 8", "--micro-batch-size 2", "--global-batch-size 4", f"--train-iters {STEPS}", "--lr 1e-2",
    "--init-method-std 0.3", "--attention-dropout 0", "--hidden-dropout 0", "--seed 5", "--split 90,10,0",
    "--eval-iters 0", "--eval-interval 99", f"--tokenizer-type NullTokenizer --vocab-size {VOCABULARY}",
]  # fmt: skip
RUNS = [
    ["--dirgeo-site value-full", "--position-embedding-type rope", "--rotary-base 50", "--qk-layernorm",
     "--lr-decay-style WSD", "--lr-wsd-decay-iters 5", "--lr-warmup-iters 3", "--data-path {0}"],
    ["--dirgeo-site none", "--swiglu", "--ffn-hidden-size 24", "--normalization RMSNorm", "--adam-beta2 0.9",
     "--norm-epsilon 1e-2", "--disable-bias-linear", "--lr-decay-style cosine",
     "--min-lr 1e-3", "--data-path 3 {0} 1 {1}"],
    ["--dirgeo-site value-exclude-self residual-mlp --dirgeo-ramp-out 5 9",
     "--squared-relu --no-bias-gelu-fusion",
     "--clip-grad 0.1", "--weight-decay 0.3", "--eod-mask-loss", "--window-size 3,0", "--data-path {0} {1}"],
    ["--dirgeo-site residual-attn", "--optimizer sgd", "--sgd-momentum 0.5", "--lr-warmup-fraction 0.25",
     "--untie-embeddings-and-output-weights", "--apply-layernorm-1p", "--data-path {1}"],
]  # fmt: skip
RECENT = "--non-persistent-ckpt-type global --non-persistent-save-interval 1"
SAVES = [
    "--save-interval 2",
    "--save-interval 1 --save-retain-interval 4",
    "--save-interval 2 --ckpt-format torch",
    f"--save-interval 5 {RECENT}",
    f"--save-interval 3 --save-retain-interval 6 {RECENT}",
    f"--save-interval 50 {RECENT} --non-persistent-global-ckpt-dir {{save}}-recent",
]
CHANGES = [
    "--lr 3e-3", "--seed 6", "--seq-length 16", "--split 70,30,0", "--data-path {2}", "--global-batch-size 8",
    "--clip-grad 0.3", "--weight-decay 0.2", "--norm-epsilon 0.1", "--hidden-size 32", "--hidden-dropout 0.1",
    "--lr-warmup-init 1e-3", "--vocab-size 128", "--num-attention-heads 4", "--reset-attention-mask",
]  # fmt: skip


class World:
    def __init__(self, folder):
        self.folder, self.events = folder, Counter()
        self.shards = write_shards(folder / "data", [1000, 750, 1000])
        shutil.copytree(folder / "data", folder / "moved")
        self.unbroken = cache(self._unbroken)

    def launch(self, flags, save, before=None, moved=False):
        shards = [path.replace("/data/", "/moved/") for path in self.shards] if moved else self.shards
        places = f"{ALWAYS} --data-cache-path {self.folder}/cache --save {save}"
        words = " ".join([*flags, places]).format(*shards, save=save).split()
        outcome = Job(lambda: _launch(words, before, None)).wait()
        assert "Traceback" not in outcome.log, (words, outcome.log[-2000:])
        self.events["launches"] += 1
        return outcome

    def _unbroken(self, run):
        self.launch([*COMMON, *RUNS[run]], save := self.folder / f"unbroken-{run}").checked()
        return curves_in(save)[TRAINING_LOSS]


def curves_in(save):
    return joined_curves(read_launches(save / "dirgeo-record"))


class History:
    def __init__(self, world, seed):
        self.world, self.draw, self.home = world, random.Random(seed), world.folder / f"history-{seed}"
        self.run, self.saving = seed % len(RUNS), self.draw.choice(SAVES)
        self.flags, self.save, self.source = [*COMMON, *RUNS[self.run]], self.home / "trunk", ""
        self.saved_step, self.tokens, self.step_tokens = 0, {0: 0}, 4 * 8
        self.changed_after = STEPS
        """Up to this step, the run is the unbroken one."""
        self.declared = ""
        """It stays on the command line until a checkpoint has the change."""

    def play(self):
        was_killed = False
        for _ in range(self.draw.randint(LAUNCHES - 1, LAUNCHES + 1)):
            if self.saved_step and not self.declared and self.draw.random() < 0.15:
                self.branch()
            if self.saved_step and not self.declared and self.draw.random() < 0.3:
                self.change()
            is_killed = self.draw.random() < 0.6
            killing = killed_at(self.draw.randint(1, 70), self.save) if is_killed else None
            outcome = self.launch("" if is_killed else f"--exit-interval {self.draw.randint(1, 4)}", killing)
            is_killed = outcome.codes == [-signal.SIGKILL]
            self.world.events.update(kills=is_killed, second_kills=is_killed and was_killed)
            was_killed = is_killed or not outcome.checked()
        self.launch("").checked()
        assert self.saved_step == STEPS
        shutil.rmtree(self.home)

    def command(self):
        """Once the run has a checkpoint, any flag may be forgotten."""
        draw, has_checkpoint = self.draw, latest_checkpoint(self.save) is not None
        share = draw.choice([0, 0.2, 1]) if self.saved_step and not self.declared else 0
        flags = [flag for flag in self.flags if draw.random() >= share]
        self.world.events["dropped flags"] += len(self.flags) - len(flags)
        loads = [self.source, "", f"--load {self.save}"] if has_checkpoint else [self.source]
        # On CPU, the initial position table depends on the micro-batch: Megatron's warm-up draws first.
        may_split = self.saved_step and "--eod-mask-loss" not in self.flags
        layout = draw.choice(["", "", "--micro-batch-size 1"]) if may_split else ""
        return [*flags, self.saving, draw.choice(loads), layout, self.declared]

    def branch(self):
        if latest := latest_checkpoint(self.save):
            self.source = f"--load {self.save}" + self.draw.choice(
                ["", f" --ckpt-step {iteration_of(latest)}"]
            )
            self.save = self.save.with_name(f"{self.save.name}+")
            self.world.events["branches"] += 1

    def change(self):
        change = self.draw.choice([flag for flag in CHANGES if flag not in self.flags])
        if self.saved_step == STEPS:
            return
        before = files_in(self.save)
        refused = self.world.launch([*self.command(), change], self.save)
        message = refused.log.rpartition("dirgeo: ")[2]
        assert refused.codes == [1] and "lm loss" not in refused.log, (change, refused.log[-1500:])
        # A launch may point the tracker at a save that a kill left whole and unnamed.
        after = files_in(self.save)
        assert all(after[path] == before[path] for path in before if not path.name.startswith("latest_"))
        self.world.events["refusals"] += 1
        if "add: " in message and self.draw.random() < 0.5:
            name = change.split()[0]
            others = (flag.partition(f" {name} ")[0] for flag in self.flags if flag.split()[0] != name)
            self.flags = [*others, change]
            self.declared, self.changed_after = remedy_in(message), min(self.changed_after, self.saved_step)
            self.step_tokens *= 2 if name in ("--seq-length", "--global-batch-size") else 1
            self.world.events["declared changes"] += 1

    def launch(self, more, before=None):
        flags = [*self.command(), more]
        outcome = self.world.launch(flags, self.save, before, moved=self.draw.random() < 0.2)
        context = f"{flags}\n{outcome.log[-1500:]}"
        assert outcome.codes in ([0], [-signal.SIGKILL]), context
        steps = [int(x) for x in re.findall(r"\] iteration +(\d+)/", outcome.log)]
        assert not steps or steps[0] == self.saved_step + 1, context
        self.tokens |= {
            x: self.tokens[self.saved_step] + (x - self.saved_step) * self.step_tokens for x in steps
        }
        if latest := latest_checkpoint(self.save):
            reported = map(
                int, re.findall(r"successfully saved checkpoint from iteration +(\d+)", outcome.log)
            )
            step = iteration_of(latest)
            assert step >= max([self.saved_step, *reported]), context
            assert "--ckpt-format" in self.saving or all(
                x.isfinite().all() for x in stored_tensors(latest).values()
            )
            assert tokens_of(latest) == self.tokens[step], context
            self.declared, self.saved_step = "" if step > self.saved_step else self.declared, step
        curves, unbroken = curves_in(self.save), self.world.unbroken(self.run)
        assert set(steps[:-1]) <= curves.get(TRAINING_LOSS, {}).keys(), context
        for step, loss in curves.get(TRAINING_LOSS, {}).items():
            assert step > self.changed_after or loss == pytest.approx(unbroken[step], abs=1e-4), context
            assert step > self.saved_step or curves[TOKENS][step] == self.tokens[step], context
        return outcome


@pytest.mark.parametrize(
    "seeds",
    [
        (1, 2),
        *(pytest.param(range(x, min(x + 14, 100)), marks=pytest.mark.slow) for x in range(0, 100, 14)),
    ],
    ids=str,
)
def test_a_run_lives_through_any_history(tmp_path, seeds):
    world, faults = World(tmp_path), []
    for seed in seeds:
        try:
            History(world, seed).play()
        except AssertionError as fault:
            faults.append(f"seed {seed}: {fault}")
    print(f"RESULT {dict(world.events)}")
    assert not faults, "\n\n".join(faults)
    assert world.events["kills"] and world.events["dropped flags"]
