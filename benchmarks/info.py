"""Time `dirgeo info` from the shell, on the record of a long run that had many launches."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from megatron_ext import Edit
from megatron_ext.run_record import RECORD, RecordWriter

STEPS, LAUNCHES, LIMIT = 200_000, 150, 2.0
SETTINGS = {f"setting_{number}": "a value" for number in range(1000)}  # about as many as Megatron has


def write_record(folder: Path) -> None:
    bounds = [STEPS * number // LAUNCHES for number in range(LAUNCHES + 1)]
    for number in range(LAUNCHES):
        start, writer = bounds[number], RecordWriter(folder / RECORD, hardware={}, event_file=None)
        ids = {"launch": f"launch {number}", "resumed": f"launch {number - 1}" if number else None}
        edit = {"edit": Edit("value-full").to_dict(), "ramp": None}
        writer.write(
            **ids, **edit, step=start, tokens=start, last_step=STEPS, parameters=1, settings=SETTINGS
        )
        for step in range(start + 1, bounds[number + 1] + 1):
            writer.write(step=step, tokens=step, loss=3.0, grad_norm=1.0, seconds=1.0, scales=[0.0, 1.0])
        writer.write(ending="stopped", cause="")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_record(Path(folder))
        began = time.perf_counter()
        table = subprocess.check_output([sys.executable, "-m", "megatron_ext.cli", "info", folder], text=True)
        seconds = time.perf_counter() - began
    if f"{STEPS:,} of {STEPS:,}" not in table:
        sys.exit(f"It did not find the last step:\n{table}")
    print(f"{STEPS:,} steps in {LAUNCHES} launches: {seconds:.2f} s")
    sys.exit(f"That is over the limit of {LIMIT:g} s." if seconds > LIMIT else 0)


if __name__ == "__main__":
    main()
