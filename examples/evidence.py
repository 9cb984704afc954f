"""Reproduce docs/evidence.md: four edits, three paired seeds, on the demo's model and text.

    python examples/evidence.py OUT

It skips the runs that have finished, so an interrupted one can be started again.
"""

import argparse
import os
import shutil
import sys
from itertools import batched
from pathlib import Path

from megatron_ext.analysis.comparison.runs import CHECKPOINTS
from megatron_ext.checkpoints.locate import tracked_folder
from megatron_ext.cli.demo import train
from megatron_ext.cli.main import main as dirgeo
from megatron_ext.demo.corpus import build_corpus, read_passages
from megatron_ext.demo.launches import Launch
from megatron_ext.files import FolderKind, check_output_folder

SITES = ("none", "value-full", "value-exclude-self", "residual-attn")
SEEDS = (1, 2, 3)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=600, help="of 2,048 tokens each (default %(default)s)")
    args = parser.parse_args()
    out = args.out.resolve()
    marker = f".dirgeo-evidence-{args.steps}"
    check_output_folder(out, True, FolderKind.marked_by(f"these runs at {args.steps} steps", marker))
    out.mkdir(parents=True, exist_ok=True)
    (out / marker).touch()
    shutil.rmtree(out / "corpus", ignore_errors=True)  # it is rebuilt to the same bytes
    corpus = build_corpus(read_passages([]), out / "corpus")
    launches = [Launch(site, seed, out / "runs" / f"{site}-{seed}") for seed in SEEDS for site in SITES]
    pending = [launch for launch in launches if tracked_folder(launch.folder / CHECKPOINTS) is None]
    for together in batched(pending, os.cpu_count() or 1):
        for launch in together:
            shutil.rmtree(launch.folder, ignore_errors=True)
        train(list(together), corpus, args.steps)
    return dirgeo(["compare", str(out / "runs"), "--output", str(out / "report"), "--overwrite"])


if __name__ == "__main__":
    sys.exit(main())
