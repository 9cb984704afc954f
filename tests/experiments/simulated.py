"""Runs whose true losses are known: in memory, as records, and as TensorBoard logs."""

from pathlib import Path
from typing import NamedTuple

from megatron_ext import Edit
from megatron_ext.experiments.comparison.study import Study
from megatron_ext.experiments.report.wording import verdict_sentence
from megatron_ext.experiments.runs import Run
from megatron_ext.run_record import RECORD, RecordWriter, stored_number


def run(
    site, seed, last, rate=0.1, seconds=1.0, steps=(500, 1000), batch=1, settings=None, name=None, **fields
):
    """The loss falls by 0.001 with each of 1,000 steps, to `last`. It is validated at `steps`."""
    losses = {step: last + (1000 - step) / 1000 for step in steps}
    curves = {
        "lm loss validation": losses,
        "lm loss": losses,
        "tokens": {step: step * batch for step in steps},
        "iteration-time": dict.fromkeys(steps, seconds),
    }
    folder = Path(name or f"{site}-{rate}-{seed}")
    edit = site if isinstance(site, Edit) else Edit(site)
    fields = {"last_step": 1000, "curves": curves if steps else {}} | fields
    return Run(folder, edit, seed, {"lr": rate} | (settings or {}), **fields)


class Worded(NamedTuple):
    word: str
    why: object
    seeds_needed: int | None
    is_fair: bool
    sentence: str


def verdicts(runs, **options):
    return {
        x.arm.label: Worded(v.word, v.reason and v.reason.why, v.seeds_needed, v.is_fair, verdict_sentence(x))
        for x in Study(runs, **options).judged
        for v in [x.verdict]
    }


def verdict(runs, **options):
    [only] = verdicts(runs, **options).values()
    return only


def write_launch(folder, edit, seed, losses, start=0, last_step=None, ending=None, ramp=None, **settings):
    """One launch's record. It validates every 10 steps, and a step has 64 tokens and takes a second."""
    writer = RecordWriter(folder / RECORD, hardware={"device": "X", "ranks": 1, "nodes": 1}, event_file=None)
    writer.write(
        step=start,
        tokens=64 * start,
        last_step=last_step or start + 10 * len(losses),
        edit=edit.to_dict(),
        ramp=ramp and ramp.to_dict(),
        parameters=None,
        settings={"seed": seed, "seq_length": 8, "lr": 0.1, "eval_iters": 1} | settings,
    )
    for index, loss in enumerate(map(stored_number, losses), 1):
        step = start + 10 * index
        writer.write(step=step, tokens=64 * step, loss=loss, grad_norm=1, seconds=1)
        writer.write(step=step, measured={"lm loss validation": loss})
    if ending:
        writer.write(ending=ending, cause="")
    return writer.path
