"""Run one stage in this process, and append each event to a file as a line of JSON.

The events are the machine's description, the names of the stage's checks, and then each check's result.
"""

import faulthandler
import json
import math
import os
import pkgutil
import platform
import signal
import sys
import time
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

# Absolute imports, since this file runs as a script.
from megatron_ext.geometry.dispatch import why_not_triton
from megatron_ext.qualify.stages import Context, Job, Result, Stage, Status, Unavailable
from megatron_ext.versions import installed_versions


def main(order: dict[str, Any]) -> None:
    stage, scratch = Stage(**order["stage"]), Path(order["scratch"])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    context = Context(
        device, order["deadline"], scratch, order["python"], order["job"] and Job(**order["job"])
    )
    _prepare_for_a_hang(context.deadline)

    def send(**event: object) -> None:
        with Path(order["events"]).open("a") as events:
            print(json.dumps(event), file=events)

    try:
        if order["require_gpu"] and not context.on_gpu:
            raise RuntimeError("torch sees no GPU")
        send(machine=_describe_machine(context))
        checks = pkgutil.resolve_name(stage.function)(context, *stage.arguments)
    except (Exception, SystemExit) as error:
        send(abandoned=asdict(_result_of(error, Status.NOT_MEASURED)))
        return
    send(planned=list(checks))
    for name, check in checks.items():
        try:
            result = check()
        except (Exception, SystemExit) as error:
            result = _result_of(error, Status.NOT_MEASURED if stage.timed else Status.FAILED)
        send(check=name, result=asdict(result))
        if context.on_gpu and not _gpu_still_works():
            send(abandoned=asdict(Result(Status.NOT_MEASURED, f"the GPU reported a fault after '{name}'")))
            return


def _prepare_for_a_hang(deadline: float) -> None:
    """Log where the stage is just before it is killed, and end it even if its supervisor has gone."""
    seconds = max(deadline - time.monotonic(), 2)
    faulthandler.enable()
    faulthandler.dump_traceback_later(seconds - 1)
    signal.alarm(math.ceil(seconds) + 5)


def _describe_machine(context: Context) -> dict[str, Any]:
    reason = why_not_triton(torch.empty(1, dtype=torch.bfloat16, device=context.device))
    return {
        "gpu": torch.cuda.get_device_name() if context.on_gpu else None,
        "kernels": f"plain torch, and not Triton's: {reason}" if reason else "Triton's",
        "versions": {
            "python": platform.python_version(),
            **installed_versions(),
            "CUDA": torch.version.cuda if context.on_gpu else None,
            "cuDNN": torch.backends.cudnn.version() if context.on_gpu else None,
        },
    }


def _result_of(error: BaseException, status: Status) -> Result:
    if isinstance(error, Unavailable):
        return Result(Status.UNAVAILABLE, str(error))
    traceback.print_exception(error)
    if isinstance(error, torch.OutOfMemoryError):
        status = Status.NOT_MEASURED
    first_line = str(error).strip().partition("\n")[0]
    return Result(status, f"{type(error).__name__}: {first_line[:300]}")


def _gpu_still_works() -> bool:
    """Return whether the GPU still responds without an error.

    After an illegal memory access every later call fails, so later checks would be blamed wrongly.
    """
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        traceback.print_exc()
        return False
    return True


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
    # All results are written, and shutting NCCL or a broken CUDA context down can hang.
    sys.stdout.flush()
    os._exit(0)
