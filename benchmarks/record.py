"""Time what a run's record adds to a step, and the reading of a long one.

    python -m benchmarks.record

A step's cost is the host's time in the recorder's callbacks. It does not depend on the model.
"""

import argparse
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from megatron_ext import Edit
from megatron_ext.compat import prepare_megatron
from megatron_ext.compat.patching import patch
from megatron_ext.experiments.reading import read_run
from megatron_ext.run_record import RECORD, RecordWriter

BUDGET = 0.005
"""The share of a step that the record may take."""


def write_steps(folder: Path, steps: int) -> float:
    """Drive the real recorder through a run's steps, and return its seconds for one."""
    prepare_megatron()
    from megatron.training.state import TrainState

    from megatron_ext.training import recorder as module

    state, edit = TrainState(), Edit("value-full")
    patch(module, get_train_state=lambda: state)
    args = SimpleNamespace(dirgeo_record=folder / RECORD, seq_length=2048)
    plan: Any = SimpleNamespace(args=args, edit=edit, ramp=None)
    recorder = module.Recorder(plan, time.time())
    recorder.on_gpu = torch.cuda.is_available()
    recorder.writer = RecordWriter(folder / RECORD, hardware={}, event_file=None)
    start = {"step": 0, "tokens": 0, "last_step": steps, "edit": edit.to_dict(), "ramp": None}
    recorder.writer.write(**start, parameters=None, settings={"seed": 1})
    loss = torch.tensor([2.718281828], device=torch.cuda.current_device())
    context: Any = SimpleNamespace(train_state=state, loss_dict={"lm loss": loss}, grad_norm=loss)
    began = time.process_time()
    for _ in range(steps):
        recorder.on_train_step_start(context)
        recorder.on_train_step_end(context)
        state.iteration += 1
        state.consumed_train_samples += 256
    seconds = (time.process_time() - began) / steps
    torch.cuda.synchronize()
    recorder.on_log(context)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=200_000, help="default %(default)s")
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as scratch:
        each = write_steps(Path(scratch), steps)
        size = sum(path.stat().st_size for path in Path(scratch, RECORD).iterdir())
        began = time.process_time()
        run = read_run(Path(scratch))
        assert run.step == steps and run.is_finished and not run.has_diverged
        reading = time.process_time() - began
    print(
        f"Writing: {each * 1e6:.0f} µs a step, "
        f"which is {BUDGET:.1%} of a step of {each / BUDGET * 1e3:.0f} ms"
    )
    print(f"Reading: {reading:.2f} s for {steps:,} steps, in {size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
