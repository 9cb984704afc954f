"""Plan the launches of each layout, and compare its losses and gradient norms with those of one rank."""

import re
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import numpy

from ...analysis.curves import read_curves
from ...errors import DirgeoError
from ...run_record import TRAINING_LOSS
from ..correctness.backends import has_transformer_engine
from ..correctness.training import write_tokens
from ..stages import MEETING, Checks, Context, Job, Result, Status, Unavailable
from . import table
from .launches import Launcher, PlannedLaunch
from .meeting import Meeting, meet
from .table import SAVED_STEP, STEPS, ParallelLayout

GRADIENT_NORM = "grad-norm"
LIMITS = {"fp32": (1e-4, 1e-3), "bf16": (5e-3, 8e-3)}
"""The absolute limit for the loss, and the relative limit for the gradient norm.

In bf16 each limit is above the rounding error, and below the error from a lost all-reduce in the joint
scope's backward pass. docs/reference/testing.md has both figures.
"""
MOST_LANES = 4
"""Launches side by side take turns on a GPU, and each of their collectives waits for a whole round."""


def check_layouts(context: Context) -> Checks:
    assert context.job
    try:
        meeting = meet(context, context.job)
    except DirgeoError as error:
        refusal = Result(Status.FAILED, " ".join(str(error).splitlines()))
        return {MEETING: lambda: refusal}
    plan = _Plan(context, context.job, meeting)
    job = {"ranks": len(meeting.seats), "nodes": meeting.nodes, "gpus": meeting.gpus, "text": str(meeting)}
    met = Result(Status.PASSED, str(meeting), {"summary": {"job": job}})
    return {MEETING: lambda: met} | {layout.name: partial(plan.check, layout) for layout in plan.layouts}


class _Runs(NamedTuple):
    on_one_rank: PlannedLaunch
    until_the_save: PlannedLaunch
    after_the_resume: PlannedLaunch


class _Plan:
    def __init__(self, context: Context, job: Job, meeting: Meeting) -> None:
        self.meeting, self.folder, self.ranks = meeting, meeting.folder, job.ranks
        self.has_transformer_engine = has_transformer_engine()
        # Transformer Engine's fused attention needs 16 bits. Without it, fp32 allows tighter limits.
        self.precision = "bf16" if self.has_transformer_engine else "fp32"
        self.layouts, self.kinds = table.layouts(job.ranks), job.kinds
        self.launches: dict[str, PlannedLaunch] = {}
        if meeting.leads:
            write_tokens(self.folder / "tokens", 2 * STEPS * table.batch_size(job.ranks) * table.LENGTH)
        self.runs = {layout: self._runs(layout) for layout in self.layouts if not any(self._needs(layout))}
        if not context.on_gpu:
            _import_for_the_ranks()
        lanes = min(max(job.processes // job.ranks, 1), MOST_LANES) if job.rank is None else 1
        self.launcher = Launcher(meeting, [*self.launches.values()], context.scratch, lanes, job.hang_seconds)

    def check(self, layout: ParallelLayout) -> Result:
        if needs := " and ".join(self._needs(layout)):
            raise Unavailable(f"needs {needs}")
        runs = self.runs[layout]
        for launch in runs:
            try:
                self.launcher.finish(launch)
            except DirgeoError as error:
                return Result(Status.NOT_MEASURED, str(error))
        if fault := next((launch.fault for launch in runs if launch.fault), None):
            return Result(Status.FAILED, fault)
        return self._compare(runs) if self.meeting.leads else Result(Status.MEASURED, "rank 0 has the result")

    def _needs(self, layout: ParallelLayout) -> Iterator[str]:
        if layout.kind not in self.kinds:
            yield f"{layout.kind} in --layouts"
        if self.ranks % layout.ranks_multiple:
            yield f"a multiple of {layout.ranks_multiple} ranks"
        if layout.kind == "context" and not self.has_transformer_engine:
            yield "Transformer Engine"
        if layout.zero_stage and not find_spec("deepspeed"):
            yield "DeepSpeed"

    def _runs(self, layout: ParallelLayout) -> _Runs:
        """Plan the launches that check one layout.

        All start from one checkpoint, because the random weights of a launch depend on its layout.
        """
        model, name = table.MODELS[layout.model], _folder_name(layout.name)
        source = f"{layout.model}-weights"
        weights = self._launch(source, 1, f"{model} --dirgeo-site none --train-iters 1", save=source)
        start = f"{model} {layout.edit} --finetune"
        reference = _folder_name(f"one rank {layout.model} {re.sub('--dirgeo-[a-z]+', '', layout.edit)}")
        on_one_rank = self._launch(reference, 1, start, weights, load=source)
        engine = {}
        if layout.zero_stage:
            engine = {"deepspeed_config": f"{name}.json"}
            if self.meeting.leads:
                table.write_zero_settings(self.folder / f"{name}.json", layout.zero_stage)
        flags = f"{start} {layout.flags} --exit-interval {SAVED_STEP}"
        first = self._launch(name, self.ranks, flags, weights, load=source, save=name, **engine)
        # With no --dirgeo-site: the edit must come from the checkpoint.
        second = self._launch(
            f"{name}-resumed", self.ranks, f"{model} {layout.flags}", first, load=name, **engine
        )
        return _Runs(on_one_rank, first, second)

    def _launch(
        self, name: str, ranks: int, flags: str, after: PlannedLaunch | None = None, **paths: str
    ) -> PlannedLaunch:
        """Plan one launch. `paths` are flags whose values are paths in the shared folder."""
        words = f"{table.COMMON} {table.batch_flags(self.ranks, ranks == 1)} {flags}".split()
        words += ["--bf16"] if self.precision == "bf16" else []
        words += ["--save-interval", str(SAVED_STEP)] if "save" in paths else []
        paths |= {
            "data-path": "tokens",
            "data-cache-path": f"{name}-cache",
            "tensorboard-dir": f"{name}-logs",
        }
        for flag, path in paths.items():
            words += [f"--{flag}", str(self.folder / path)]
        return self.launches.setdefault(name, PlannedLaunch(name, ranks, words, after))

    def _compare(self, runs: _Runs) -> Result:
        expected, before, after = (read_curves(self.folder / f"{launch.name}-logs") for launch in runs)
        steps = [list(curves.get(TRAINING_LOSS, ())) for curves in (before, after)]
        if steps != [[*range(1, SAVED_STEP + 1)], [*range(SAVED_STEP + 1, STEPS + 1)]]:
            return Result(Status.FAILED, f"it ran steps {steps[0]}, and after the resume steps {steps[1]}")
        (loss, its_reference), (norm, norms_reference) = (
            numpy.array([[*before[tag].values(), *after[tag].values()], [*expected[tag].values()]])
            for tag in (TRAINING_LOSS, GRADIENT_NORM)
        )
        errors = numpy.abs([loss - its_reference, norm / norms_reference - 1]).max(1)
        if not numpy.isfinite(errors).all():
            return Result(Status.FAILED, "a loss or a gradient norm is not finite")
        limits = LIMITS[self.precision]
        return Result(
            Status.PASSED if (errors <= limits).all() else Status.FAILED,
            f"compared with one rank, the loss differs by {errors[0]:.1e} and the gradient norm by "
            f"{errors[1]:.1e}; limits {limits[0]:.0e} and {limits[1]:.0e} in {self.precision}",
            {"losses": loss.tolist(), "on_one_rank": its_reference.tolist(), "errors": errors.tolist()},
        )


def _folder_name(text: str) -> str:
    return re.sub(r"[^\w+]+", "-", text).strip("-")


def _import_for_the_ranks() -> None:
    """Import slow modules once. On a CPU the ranks are forked from this process, and inherit them."""
    for module in ("...training.launch", "torch.utils.tensorboard", "torch._dynamo"):
        import_module(module, __package__)
    if find_spec("deepspeed"):
        import_module("...training.zero.engine", __package__)
