"""Train the ladder of ladder.yaml with `dirgeo ab`, and test its forecast on the largest size.

    python examples/gpu_ladder/run.py WORK [--minutes 9] [--records FILE]

The cheap runs come first: a sweep of rates, the three smaller sizes, and the control. The largest size comes
last, seed by seed. A ladder that is cut short reports on what it has, and the same command continues it.
"""

import argparse
import json
import os
import shlex
import signal
import sys
import tarfile
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any

import yaml
from python_text import write_corpus

from megatron_ext import DirgeoError
from megatron_ext.checkpoints.locate import CHECKPOINTS
from megatron_ext.cli.main import main as dirgeo
from megatron_ext.digests import sampled_digest
from megatron_ext.experiments.comparison.paired import Paired
from megatron_ext.experiments.folder import TENSORBOARD, Plan
from megatron_ext.experiments.ladder.scaling import Interval
from megatron_ext.experiments.report.numbers import with_bounds, with_margin
from megatron_ext.files import FolderKind, check_output_folder, staged

LADDER, SWEEP, FORECAST, CORPUS = map(Path, ("ladder", "rates", "forecast", "corpus"))
SUMMARY, CORPUS_DIGEST = Path("summary.txt"), Path("corpus-digest.txt")
TRAINING_TOKENS, BYTES_PER_TOKEN = CORPUS / "training_text_document.bin", 2
MARKER = ".dirgeo-gpu-ladder"
BASELINE, EDIT, CONTROL = "none", "value-full", "zero-output"
CONTROL_ARMS = [f"--arm={BASELINE}=--dirgeo-site none", f"--arm={CONTROL}=--dirgeo-zero-attention-output"]
INTERRUPTED = 130
LOSS_STYLE = "+.4f"

type Sizes = dict[str, dict[str, Any]]
"""The flags of each size, the smallest first."""


def prepare_corpus(characters: int) -> None:
    """Write the tokens, and refuse to continue records whose runs trained on other tokens."""
    if not CORPUS.exists():
        write_corpus(CORPUS, characters)
    digest = sampled_digest(TRAINING_TOKENS)
    if CORPUS_DIGEST.exists() and CORPUS_DIGEST.read_text() != digest:
        raise DirgeoError(
            "This Python's source files are not those that the earlier runs trained on. Continue with the "
            "same packages and the same --characters, or start a new ladder."
        )
    CORPUS_DIGEST.write_text(digest)


def train(configs: list[Path], sizes: Sizes, rates: list[float]) -> None:
    def ab(sizes: Sizes, *options: str) -> None:
        named = [f"--size={name}={_words(flags)}" for name, flags in sizes.items()]
        _run("ab", "--config", *map(str, configs), *named, *options)

    *smaller, largest = sizes
    best = dict.fromkeys(smaller, rates[0])
    if len(rates) > 1:
        # The sweep has a seed of its own, so that its luck does not carry over into the ladder.
        unrated = {name: {flag: x for flag, x in sizes[name].items() if flag != "lr"} for name in smaller}
        arms = [f"--arm={site}=--dirgeo-site {site}" for site in (BASELINE, EDIT)]
        ab(unrated, "--output", str(SWEEP), *arms, "--seeds", "1", "--lr", *map(str, rates), "--", "--seed=1")
        best = {name: x[BASELINE]["rates"]["best"] for name, x in _arms_by_size(_results(SWEEP)).items()}
    best[largest] = best[smaller[-1]]
    sizes = {name: flags | {"lr": best[name]} for name, flags in sizes.items()}
    ab({name: sizes[name] for name in smaller})
    ab({smaller[-1]: sizes[smaller[-1]]}, *CONTROL_ARMS)
    ab(sizes)


def summarize(sizes: Sizes) -> list[str]:
    """Write the ladder's report, and return lines on the rates, the control and the forecast."""
    if not (plan := Plan.read(LADDER)):
        return ["The ladder has not begun."]
    _run("compare", str(LADDER), "--output", "report", "--overwrite")
    results = _results(Path("report"))
    arms = _arms_by_size(results)
    tokens = TRAINING_TOKENS.stat().st_size // BYTES_PER_TOKEN
    lines = [f"The training text has {tokens:,} tokens."]
    lines += _rate_lines() if (SWEEP / "results.json").exists() else []
    lines += [*(trend["sentence"] for trend in results["trends"]), *_control_lines(arms)]
    if largest := next((x for x in results["sizes"] if x["name"] == [*sizes][-1] and x["flops"]), None):
        smaller = [str(LADDER / name) for name, run in plan.runs.items() if run.size != largest["name"]]
        below = max(x["flops"] for x in results["sizes"] if x is not largest)
        target = f"--target={largest['flops'] / below}x"
        _run("compare", *smaller, target, "--output", str(FORECAST), "--overwrite")
        name = largest["name"]
        compared = {
            x["arm"]: arms[name][x["arm"]] for x in results["trends"] if name not in x["sizes_left_out"]
        }
        lines += _forecast_lines(_results(FORECAST)["trends"], largest, compared)
    return lines


def _rate_lines() -> list[str]:
    lines = []
    for size, arms in _arms_by_size(_results(SWEEP)).items():
        for name, arm in arms.items():
            losses = (f"{x:.4f} at {rate}" for rate, x in arm["rates"]["losses"].items() if x is not None)
            lines.append(f"Sweep of {name} at {size}: {', '.join(losses)}.")
    return lines


def _control_lines(arms_by_size: dict[str, dict[str, Any]]) -> list[str]:
    for size, arms in arms_by_size.items():
        edit, control = (arms.get(name, {}).get("loss_difference") for name in (EDIT, CONTROL))
        if edit and control and arms[EDIT]["step"] == arms[CONTROL]["step"]:
            seeds = edit["by_seed"].keys() & control["by_seed"].keys()
            gap = Paired.of({int(x): edit["by_seed"][x] - control["by_seed"][x] for x in seeds})
            return [
                f"At {size}, the loss changes by {_paired(edit)} with {EDIT}, and by {_paired(control)} with "
                f"{CONTROL}. The first minus the second is {with_margin(gap, LOSS_STYLE)}."
            ]
    return ["The control has not finished."]


def _forecast_lines(trends: list[dict[str, Any]], largest: dict[str, Any], arms: dict[str, Any]) -> list[str]:
    """Set each forecast beside the result. `arms` has those whose comparison is finished and fair."""
    lines = []
    for trend in (trend for trend in trends if trend["arm"] != CONTROL):
        forecast, change = trend["forecast"] or {}, arms.get(trend["arm"], {}).get("equal_cost_difference")
        measured = largest["multipliers"].get(trend["arm"])
        lines.append(
            f"Compute multiplier of {trend['arm']} at {largest['name']}. Forecast from the smaller sizes: "
            f"{_interval(forecast.get('multiplier'))}. Measured: {_interval(measured)}. "
            f"Change in loss at equal cost. Forecast: {_interval(forecast.get('loss_change'), LOSS_STYLE)}. "
            f"Measured: {_paired(change)}."
        )
    return lines


def _paired(stored: dict[str, Any] | None) -> str:
    return with_margin(Paired(**stored), LOSS_STYLE) if stored else "none"


def _interval(stored: dict[str, float] | None, style: str = ".2f") -> str:
    return with_bounds(Interval(**stored), style) if stored else "none"


def _results(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "results.json").read_bytes())


def _arms_by_size(results: dict[str, Any]) -> dict[str, dict[str, Any]]:
    by_label = {arm["label"]: arm for arm in results["arms"]}
    return {
        x["name"]: {by_label[label]["name"]: by_label[label] for label in x["arms"]} for x in results["sizes"]
    }


def _words(flags: dict[str, Any]) -> str:
    return shlex.join(word for flag, value in flags.items() for word in (f"--{flag}", str(value)))


def _run(*command: str) -> None:
    """Run a `dirgeo` command. Its tables are in the reports, so only its progress and its errors show."""
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        if status := dirgeo(command):
            sys.exit(status)


def pack_records(archive: Path) -> None:
    """Keep what a report and a later call need. A run that is not finished then starts again."""

    def is_kept(path: Path) -> bool:
        return not {CORPUS.name, CHECKPOINTS, TENSORBOARD} & {*path.parts} and path.resolve() != archive

    files = [path for path in sorted(Path().rglob("*")) if path.is_file() and is_kept(path)]
    with staged(archive, overwrite=True) as draft, tarfile.open(draft, "w:gz") as tar:
        for path in files:
            tar.add(path)


def run(args: argparse.Namespace) -> None:
    configs = [path.resolve() for path in (Path(__file__).with_name("ladder.yaml"), *args.config)]
    sizes = [x["sizes"] for x in (yaml.safe_load(path.read_bytes()) for path in configs) if "sizes" in x][-1]
    records = args.records and args.records.resolve()
    check_output_folder(args.work, True, FolderKind.marked_by("this ladder", MARKER))
    if records and records.exists() and not (args.work / MARKER).exists():
        with staged(args.work, overwrite=True) as draft, tarfile.open(records) as tar:
            tar.extractall(draft, filter="data")
    args.work.mkdir(parents=True, exist_ok=True)
    # The config's paths are relative, so that the records can be continued in any folder.
    with chdir(args.work):
        Path(MARKER).touch()
        for number in (signal.SIGALRM, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)
        signal.alarm(round(60 * args.minutes))
        prepare_corpus(args.characters)
        try:
            train(configs, sizes, args.rates)
        finally:
            signal.alarm(0)
            try:
                SUMMARY.write_text("\n".join(summarize(sizes)) + "\n", encoding="utf-8")
                print(SUMMARY.read_text(encoding="utf-8"))
            finally:
                if records:
                    pack_records(records)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("work", type=Path, help="a folder for the tokens, the runs and the reports")
    add("--config", type=Path, nargs="+", default=[], metavar="FILE", help="files that override ladder.yaml")
    about = "the peak rates to sweep. With only one, all runs take it; default: %(default)s"
    add("--rates", type=float, nargs="+", default=[1.5e-3, 3e-3, 6e-3], metavar="RATE", help=about)
    add(
        "--characters",
        type=int,
        default=200_000_000,
        metavar="N",
        help="of text, at most; default: %(default)s",
    )
    add("--minutes", type=float, default=0, help="stop training after this time, and report")
    about = "at the end, pack the records into this .tar.gz. A new WORK continues from it"
    add("--records", type=Path, metavar="FILE", help=about)
    try:
        run(parser.parse_args())
    except (DirgeoError, OSError, tarfile.TarError, yaml.YAMLError) as error:
        sys.exit(f"{parser.prog}: {error}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


if __name__ == "__main__":
    main()
