"""Train three tiny models through the real launcher, then export, score and compare them.

Needs no GPU and downloads nothing: the text is Python's own standard library and `pydoc` topics.
"""

import argparse
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import DirgeoError
from ...files import FolderKind, check_output_folder
from ...geometry.edit import NONE, VALUE_EXCLUDE_SELF, VALUE_FULL
from ..shared import console
from ..shared.model_flags import device_and_dtype
from ..shared.progress import ProgressDisplay

if TYPE_CHECKING:
    from ...demo.corpus import DemoCorpus
    from ...demo.launches import Launch

SITES = (NONE, VALUE_FULL, VALUE_EXCLUDE_SELF)
MARKER = ".dirgeo-demo"
REMARKS = (
    "This is a demo of the tools, and no evidence about the edit: the models are tiny, "
    "and there is one seed.",
    "Its zero-shot task is a toy: choosing the true order of the next words in held-out text. Chance is 25%.",
    "The three runs shared the processor, so their step times are rough.",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--text", metavar="FILE", nargs="+", type=Path, default=[], help="train on your own text instead")
    add("--steps", metavar="N", type=int, default=150, help="of 2,048 tokens each (default %(default)s)")
    add("--output", metavar="DIR", type=Path, default=Path("dirgeo-demo"), help="default %(default)s")
    add("--overwrite", action="store_true", help="replace an earlier demo in DIR")


def run(args: argparse.Namespace) -> None:
    if args.steps < 2:
        raise DirgeoError(f"--steps must be 2 or more, not {args.steps}.")
    folder = args.output.resolve()
    check_output_folder(folder, args.overwrite, FolderKind.marked_by("an earlier demo", MARKER), args.text)

    from ...demo.corpus import build_corpus, read_passages

    console.note("1/2 Training a tokenizer and preprocessing the text")
    passages = read_passages(args.text)
    # Written in place, not staged: the logs are there to be read while it runs, and after a failure.
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True)
    (folder / MARKER).touch()
    corpus = build_corpus(passages, folder / "corpus")

    from ...analysis.evaluation import Settings
    from ...analysis.report.findings import PAGE
    from ...demo.launches import deepspeed_launcher, demo_flags
    from ...demo.sample import generate_sample
    from ...experiments.comparison.findings import PLOT
    from ...experiments.conduct import Reporting, conduct
    from ...experiments.design import PlannedArm
    from ...experiments.planning import Experiment
    from ...quiet import quiet_transformers

    console.note("2/2 Training with deepspeed, then exporting to Hugging Face and scoring on held-out text")
    experiment = Experiment(
        folder, [*map(PlannedArm.of_sites, SITES)], demo_flags(corpus, args.steps), seeds=1
    )
    device, dtype = device_and_dtype(argparse.Namespace(device=None, dtype=None))
    reporting = Reporting([str(corpus.task)], Settings(device=device, dtype=dtype), remarks=REMARKS)
    with ProgressDisplay() as progress:
        findings = conduct(experiment, deepspeed_launcher(), len(SITES), reporting, progress)
    with quiet_transformers():
        samples = {site: generate_sample(folder / site, corpus.prompt) for site in SITES}
    if args.json:
        console.print_json({**findings.to_dict(), "prompt": corpus.prompt, "samples": samples})
        return
    print(f"\nPrompt: {corpus.prompt!r}")
    for site, sample in samples.items():
        print(f"{site}: {sample!r}")
    console.print_findings(findings, as_json=False)
    print(f"\nPlot: {args.output / PLOT}\nReport: {args.output / PAGE}")


def train(launches: list["Launch"], corpus: "DemoCorpus", steps: int) -> None:
    """Train the launches side by side, and show their progress."""
    from ...experiments.processes import run_commands

    commands = {launch.folder: launch.command(corpus, steps) for launch in launches}
    with ProgressDisplay() as progress:
        run_commands(commands, len(launches) or 1, progress)
