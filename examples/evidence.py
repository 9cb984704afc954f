"""Measure the edit with `dirgeo ab`: two ladders of three sizes, on your text.

    python examples/evidence.py OUT TEXT...

It first finds each baseline's best learning rate at each size, with a seed of its own. The edits then train
at their baseline's rate, which can only understate their gain. If it is interrupted, start it again.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

from megatron_ext.cli.main import main as dirgeo
from megatron_ext.demo.corpus import build_corpus, read_passages
from megatron_ext.demo.launches import demo_flags
from megatron_ext.files import FolderKind, check_output_folder

SIZES = {  # layers, width, steps
    "small": (2, 64, 300),
    "medium": (3, 96, 500),
    "large": (4, 128, 800),
}
HEAD = 32
EDIT, QK_NORM = "--dirgeo-site value-full", "--qk-layernorm"
LADDERS = {
    "none": {"none": "", "value-full": EDIT, "ramp-out": f"{EDIT} --dirgeo-ramp-out 65% 85%"},
    "qk-norm": {"qk-norm": QK_NORM, "qk-norm+value-full": f"{QK_NORM} {EDIT}"},
}
FIRST_RATE = 0.002
CONTEXT = 128
OVERHEAD = "1.5%"  # predicted for a GPU, since a shared CPU's step times are noise


def size_flags(layers: int, width: int, steps: int) -> str:
    interval = max(steps // 10, 1)
    return (
        f"--num-layers {layers} --hidden-size {width} --num-attention-heads {width // HEAD} "
        f"--ffn-hidden-size {width * 11 // 4} --train-iters {steps} --eval-interval {2 * interval} "
        f"--dirgeo-log-interval {interval}"
    )


def ab(output: Path, arms: dict[str, str], options: list[str], flags: list[str]) -> None:
    named = [f"--arm={name}={own}" for name, own in arms.items()]
    command = ["ab", "--output", str(output), "--overhead", OVERHEAD, *named, *options, "--", *flags]
    if status := dirgeo(command):
        sys.exit(status)


def best_rates(output: Path, flags: list[str], guess: float) -> dict[str, float]:
    """Sweep the baselines around `guess`, and widen the sweep until neither is best at its edge."""
    rates = [guess / 2, guess, guess * 2]
    baselines = {name: arms[name] for name, arms in LADDERS.items()}
    while True:
        ab(output, baselines, ["--seeds", "1", "--lr", *map(str, rates)], [*flags, "--seed", "1"])
        results = json.loads((output / "results.json").read_text(encoding="utf-8"))
        best = {arm["label"]: arm["rates"]["best"] for arm in results["arms"]}
        if min(best.values()) <= min(rates):
            rates = [min(rates) / 2, *rates]
        elif max(best.values()) >= max(rates):
            rates = [*rates, max(rates) * 2]
        else:
            return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("text", type=Path, nargs="+", help="up to 6 million characters of it are used")
    parser.add_argument("--length", type=float, default=1, help="multiply every run's steps by this")
    parser.add_argument("--lr", type=float, help="train every run at this rate, and sweep none")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--seeds", default="3", help="default %(default)s")
    args = parser.parse_args()
    out, marker = args.out.resolve(), ".dirgeo-evidence-ladders"
    check_output_folder(out, True, FolderKind.marked_by("these ladders", marker))
    passages = read_passages(args.text)
    out.mkdir(parents=True, exist_ok=True)
    (out / marker).touch()
    shutil.rmtree(out / "corpus", ignore_errors=True)  # the same text gives the same bytes
    flags = [*demo_flags(build_corpus(passages, out / "corpus"), 1), "--min-lr", "1e-4"]
    flags += ["--seq-length", str(CONTEXT)]

    ladders: dict[str, list[str]] = {baseline: [] for baseline in LADDERS}
    rates = dict.fromkeys(LADDERS, args.lr or FIRST_RATE)
    for name in args.sizes:
        layers, width, steps = SIZES[name]
        size = size_flags(layers, width, round(steps * args.length))
        if not args.lr:
            rates = best_rates(out / f"rates-{name}", [*flags, *size.split()], min(rates.values()))
        for baseline, sizes in ladders.items():
            sizes.append(f"--size={name}={size} --lr {rates[baseline]}")
    for baseline, sizes in ladders.items():
        ab(out / f"ladder-{baseline}", LADDERS[baseline], [*sizes, "--seeds", args.seeds], flags)


if __name__ == "__main__":
    main()
