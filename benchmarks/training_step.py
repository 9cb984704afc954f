"""Time a whole Megatron layer and a training step at each site, beside stock Megatron's."""

import subprocess
import sys
from typing import Any

import torch

from megatron_ext.qualify.speed import step
from megatron_ext.qualify.speed.timing import Timing
from megatron_ext.versions import version_of

from . import timing

CASES = {"one layer": step.layer_call, "training step": step.step_call}


def main() -> None:
    parser = timing.argument_parser(__doc__, rounds=15)
    parser.add_argument("--shape", choices=step.SHAPES, help="default: cpu, or both large ones on a GPU")
    options = parser.parse_args()
    if options.shape is None and options.device == "cuda":
        for shape in ("1.4B", "2.7B"):  # Megatron starts once a process
            subprocess.run([sys.executable, "-m", __spec__.name, *sys.argv[1:], "--shape", shape], check=True)
        return
    if options.device == "cpu" and torch.cuda.is_available():
        parser.error("Megatron uses any GPU that it sees. Set CUDA_VISIBLE_DEVICES= to time the CPU.")
    shape = options.shape or "cpu"
    flags = step.flags_of(shape)

    def measure(context: Any) -> dict[str, dict[str, Timing]]:
        names = {} if version_of("transformer-engine") else {step.STOCK: "stock Megatron's T×T attention"}
        built = {names.get(each, str(each)): layers for each, layers in step.variants(context).items()}
        return {
            case: timing.compare(case, {name: call(context, x) for name, x in built.items()}, options)
            for case, call in CASES.items()
        }

    cases = step.with_model(flags, measure)
    timing.report(f"training-step-{shape}", cases, {"flags": " ".join(flags)}, options)


if __name__ == "__main__":
    main()
