"""Reproduce docs/explanation/evidence.md with `dirgeo ab`, on the demo's model and text.

    python examples/evidence.py OUT

It sweeps the learning rate for three edits, and then branches a baseline with and without a ramp. If it is
interrupted, start it again.
"""

import argparse
import shutil
import sys
from pathlib import Path

from megatron_ext.cli.main import main as dirgeo
from megatron_ext.demo.corpus import build_corpus, read_passages
from megatron_ext.demo.launches import demo_flags
from megatron_ext.files import FolderKind, check_output_folder

SITES = ("none", "value-full", "value-exclude-self")
RATES = ("0.001", "0.002", "0.004")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=600, help="of 2,048 tokens each (default %(default)s)")
    parser.add_argument("--lr", nargs="+", default=RATES, help="the rates; the branches take the middle one")
    parser.add_argument("--seeds", default="3", help="default %(default)s")
    parser.add_argument("--sites", nargs="+", default=SITES, help="the sweep's arms, the baseline first")
    parser.add_argument("--jobs", default="1", help="runs at a time (default %(default)s)")
    args = parser.parse_args()
    out = args.out.resolve()
    marker = f".dirgeo-evidence-{args.steps}"
    check_output_folder(out, True, FolderKind.marked_by(f"these runs at {args.steps} steps", marker))
    out.mkdir(parents=True, exist_ok=True)
    (out / marker).touch()
    shutil.rmtree(out / "corpus", ignore_errors=True)  # it is rebuilt to the same bytes
    corpus = build_corpus(read_passages([]), out / "corpus")

    half, middle = max(args.steps // 2, 1), float(args.lr[len(args.lr) // 2])
    flags = [*demo_flags(corpus, args.steps), "--eval-interval", str(max(args.steps // 10, 1))]
    flags += ["--save-interval", str(half)]
    ab = ["ab", "--seeds", args.seeds, "--jobs", args.jobs, "--output"]
    if status := dirgeo([*ab, str(out / "rates"), "--sites", *args.sites, "--lr", *args.lr, "--", *flags]):
        return status
    trunk = out / f"rates/none-lr{middle!r}/checkpoints/iter_{half:07d}"
    branch = ["--branch-from", str(trunk), "--ramp-steps", "0", str(max(args.steps // 6, 1))]
    return dirgeo([*ab, str(out / "branches"), *branch, "--", *flags, "--lr", str(middle)])


if __name__ == "__main__":
    sys.exit(main())
