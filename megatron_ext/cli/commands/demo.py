"""Train three tiny models through the real launcher, then export, score and compare them.

Needs no GPU and downloads nothing: the text is Python's own standard library and `pydoc` topics.
"""

import argparse
from pathlib import Path

from ...errors import DirgeoError
from ...files import FolderKind, check_output_folder, written_in_place
from ...geometry.edit import NONE, VALUE_EXCLUDE_SELF, VALUE_FULL
from ..shared import console
from ..shared.model_flags import device_and_dtype
from ..shared.progress import ProgressDisplay
from ..shared.verdict_flags import print_report

SITES = (NONE, VALUE_FULL, VALUE_EXCLUDE_SELF)
MARKER = ".dirgeo-demo"
DEMO = FolderKind.marked_by("an earlier demo", MARKER, is_replaced=True)
REMARKS = (
    "This demo shows the tools. It is not evidence about the edit, because the models are tiny and there "
    "is only one seed.",
    "Its zero-shot task is a toy: choosing the true order of the next words in held-out text. Chance is 25%.",
    "The three runs shared the processor, so their step times are rough.",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--text", metavar="FILE", nargs="+", type=Path, default=[], help="train on your own text instead")
    add(
        "--steps",
        metavar="N",
        type=int,
        default=150,
        help="training steps, of 2,048 tokens each (default %(default)s)",
    )
    add("--output", metavar="DIR", type=Path, default=Path("dirgeo-demo"), help="default %(default)s")
    add("--overwrite", action="store_true", help="replace an earlier demo in DIR")


def run(args: argparse.Namespace) -> None:
    if args.steps < 2:
        raise DirgeoError(f"--steps must be 2 or more, not {args.steps}.")
    folder = args.output.resolve()
    check_output_folder(folder, args.overwrite, DEMO, args.text)

    from ...demo.corpus import read_passages

    console.note("1/2 Training a tokenizer and preprocessing the text")
    passages = read_passages(args.text)
    with written_in_place(folder, MARKER):
        _demonstrate(args, passages, folder)


def _demonstrate(args: argparse.Namespace, passages: list[str], folder: Path) -> None:
    from ...demo.corpus import build_corpus

    corpus = build_corpus(passages, folder / "corpus")

    from ...analysis.evaluation import Settings
    from ...analysis.report.findings import PAGE
    from ...demo.launches import deepspeed_launcher, demo_flags
    from ...demo.sample import generate_sample
    from ...experiments.conduct import conduct
    from ...experiments.design import PlannedArm
    from ...experiments.folder import Reporting
    from ...experiments.planning import Experiment
    from ...experiments.report.findings import PLOT
    from ...experiments.scores import Scoring
    from ...quiet import quiet_transformers

    console.note("2/2 Training with deepspeed, then exporting to Hugging Face and scoring on held-out text")
    experiment = Experiment(
        folder, [*map(PlannedArm.of_sites, SITES)], demo_flags(corpus, args.steps), seeds=1
    )
    device, dtype = device_and_dtype(argparse.Namespace(device=None, dtype=None))
    scoring = Scoring([str(corpus.task)], settings=Settings(device=device, dtype=dtype))
    with ProgressDisplay() as progress:
        reporting = Reporting(remarks=REMARKS)
        findings = conduct(experiment, {}, deepspeed_launcher(), len(SITES), scoring, reporting, progress)
    with quiet_transformers():
        samples = {site: generate_sample(folder / site, corpus.prompt) for site in SITES}
    if args.json:
        console.print_json({**findings.to_dict(), "prompt": corpus.prompt, "samples": samples})
        return
    print(f"\nPrompt: {corpus.prompt!r}")
    for site, sample in samples.items():
        print(f"{site}: {sample!r}")
    print(f"\nPlot: {args.output / PLOT}\nReport: {args.output / PAGE}\n")
    print_report(findings, as_json=False)
