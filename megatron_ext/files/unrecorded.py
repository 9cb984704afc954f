"""Recognise the outputs that have no record of their files: those of dirgeo 0.2 and earlier.

Such a folder must hold a file that only dirgeo writes. Another file in it counts as ours if those releases
wrote that name, and as untouched if it is no newer than the file that they wrote last. The names and the
sentences here are those of the past releases, so they do not follow changes to today's output.
"""

import json
import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

type Untouched = dict[str, bool]
"""For each file that dirgeo wrote, whether it is still as it was written."""

_SLACK_SECONDS = 2  # some file systems round their times
_DRAWING_SECONDS = 60
"""The longest that it takes to draw the figures of a report."""

_TOKENIZER = (
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json|(merges|vocab)\.txt"
    r"|(tokenizer|spiece|tiktoken)\.model|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
)
_STOCK_MODEL = rf"(generation_)?config\.json|{_TOKENIZER}"
_COMPRESSED = ("awq-4bit", "wanda-unstructured", "wanda-4of8", "wanda-2of4")
_CHECKPOINT = rf"\.metadata|__\d+_\d+\.distcp|metadata\.json|common\.pt|tokenizer/({_TOKENIZER})"
_TRACKER = "latest_checkpointed_iteration.txt"
_FIGURES = {
    "dirgeo-comparison": "loss",
    "dirgeo-sweep": "sweep-perplexity",
    "dirgeo-profile": "profile-(layers|heads|diagonal)",
    "dirgeo-compression": "compression-(layers|control)",
}
_DEMO_RUN = "(none|value-full|value-exclude-self)"
_DEMO = (
    rf"\.dirgeo-demo|\.?ab\.json(\.lock)?|results\.json|report\.html|loss\.png|corpus/tokenizer/({_TOKENIZER})"
    r"|corpus/(\w+_text_document[./].+|(training|validation|continuation)\.jsonl)"
    rf"|{_DEMO_RUN}(/(train\.log|score\.log|zero-shot\.json"
    r"|(checkpoints|tensorboard|data-cache|dirgeo-record)(/.+)?))?"
)

_EXPORTED, _EDITED = r"Exported from a Megatron-Core checkpoint.* by dirgeo \d", r"Made by dirgeo \d"
_CARD = re.compile(
    r"""---\n
    (((library_name|pipeline_tag|tags|base_model|license\w*|model-index):.*|-\ dirgeo|-\ name:.*|\ .*)\n)+
    ---\n
    \n\#\ (.+\ model\ with\ [\d,]+\ parameters|Edited\ \S+\ model)\n
    \n(Exported\ from.+Megatron's(\ on\ random\ tokens)?|Made\ by\ dirgeo.+are\ unchanged)\.\n
    (\n(It\ has\ no\ edit|It\ carries\ the\ edit|A\ runtime\ that).+(class|model|too)\.\n)*
    \n```python\nfrom\ transformers.+\n\nmodel\ =\ .+\n```\n
    (\n\#\#\ Runtimes\n\nThe\ model\ .+(can\ run\ it|applies|computes\ it)\.\n(\n(\|.+\n){6})?)?
    (\n\#\#\ Notes\ from\ the\ export\n\n(\ {4}.+\n)+)?
    (\n\#\#\ Scores\n\nMeasured\ with\ lm-evaluation-harness\.\n\n(\|.+\n)+)?""",
    re.VERBOSE,
)
_SIBLING_IMPORT = re.compile(r"^\s*from \.(\w+) import ", re.MULTILINE)


def recognise(folder: Path, names: list[str]) -> Untouched:
    """Find dirgeo's files among `names`, the contents of `folder`. Empty if dirgeo did not write it."""
    kinds: tuple[Callable[[Path, list[str]], Untouched], ...]
    kinds = _demo, _model_with_card, _compressed_model, _import, _report, _bundle
    for kind in kinds:
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # not of this kind
            if untouched := kind(folder, names):
                return untouched
    return {}


def is_output_file(path: Path) -> bool:
    return _is_scores(path) or _is_plot_of_scores(path) or _is_report_of_an_ab(path)


def _is_report_of_an_ab(path: Path) -> bool:
    """Recognise one of an A/B report's three files: it must not be much newer than the other two."""
    report = {path.with_name(name) for name in ("results.json", "report.html", "loss.png")}
    others = [_time(other) for other in report - {path} if other.exists()]
    is_in_an_ab = path in report and path.with_name("ab.json").exists()
    return is_in_an_ab and _time(path) <= max(others, default=math.inf) + _DRAWING_SECONDS


def _is_scores(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(64).startswith(b'{"format": "dirgeo-evaluation"')
    return False


def _is_plot_of_scores(path: Path) -> bool:
    """Recognise a plot of `dirgeo eval`, which was drawn just after the scores, under the same stem."""
    beside = (other for other in path.parent.iterdir() if other.stem == path.stem and _is_scores(other))
    with suppress(OSError), path.open("rb") as file:
        return b"Matplotlib" in file.read(256) and any(
            0 <= _time(path) - _time(x) < _DRAWING_SECONDS for x in beside
        )
    return False


def _model_with_card(folder: Path, names: list[str]) -> Untouched:
    card = (folder / "README.md").read_text(encoding="utf-8")
    if not re.search(f"^({_EXPORTED}|{_EDITED})", card, re.MULTILINE):
        return {}
    copied = r"|LICENSE|(pre)?processor_config\.json" if re.search(_EDITED, card) else ""
    ours = [*_matching(names, _STOCK_MODEL + copied), *_weights(folder, names), *_carried_code(folder, names)]
    return _no_newer(folder, ours, _time(folder / "README.md")) | {
        "README.md": bool(_CARD.fullmatch(card)) and not (folder / "README.md").is_symlink()
    }


def _compressed_model(folder: Path, names: list[str]) -> Untouched:
    """Recognise a compressed model by its folder's name. Unlike other tools, dirgeo saved it unquantized."""
    if folder.name not in _COMPRESSED or "quantization_config" in _json(folder / "config.json"):
        return {}
    last = _time(folder / "tokenizer_config.json")
    return _no_newer(folder, [*_matching(names, _STOCK_MODEL), *_weights(folder, names)], last)


def _weights(folder: Path, names: list[str]) -> list[str]:
    for whole in ("model.safetensors", "pytorch_model.bin"):
        if whole in names:
            return [whole]
        if (index := f"{whole}.index.json") in names:
            return [index, *({*_json(folder / index)["weight_map"].values()} & {*names})]
    return []


def _carried_code(folder: Path, names: list[str]) -> set[str]:
    found: set[str] = set()
    pending = ["modeling_dirgeo.py", "modeling_megatron_gpt.py"]
    while pending:
        if (name := pending.pop()) in names and name not in found:
            found.add(name)
            pending += [f"{x}.py" for x in _SIBLING_IMPORT.findall((folder / name).read_text("utf-8"))]
    return found


def _import(folder: Path, names: list[str]) -> Untouched:
    if "--pretrained-checkpoint" not in (folder / "flags.txt").read_text(encoding="utf-8"):
        return {}
    ours = _no_newer(
        folder, _matching(names, rf"flags\.txt|release/({_CHECKPOINT})"), _time(folder / _TRACKER)
    )
    return ours | {_TRACKER: (folder / _TRACKER).read_text() == "release"}


def _report(folder: Path, names: list[str]) -> Untouched:
    figures = _FIGURES[_json(folder / "results.json")["format"]]
    ours = _matching(names, rf"results\.json|report\.html|{figures}\.(pdf|png)")
    # The last file differs by release. The folder's own time is that of its last new entry.
    last = min(_time(folder), min(_time(folder / name) for name in ours) + _DRAWING_SECONDS)
    return _no_newer(folder, ours, last)


def _bundle(folder: Path, names: list[str]) -> Untouched:
    ours = {"manifest.json", "run.py", *_json(folder / "manifest.json")["wheels"].values()} & {*names}
    return _no_newer(folder, ours, _time(folder))


def _demo(folder: Path, names: list[str]) -> Untouched:
    """Recognise an old demo, or a current demo that was killed before it could write its record."""
    if ".dirgeo-demo" not in names:
        return {}
    last = min((_time(folder / name) for name in ("loss.png", "report.html") if name in names), default=None)
    untouched = _no_newer(
        folder, _matching(names, _DEMO), math.inf if last is None else last + _DRAWING_SECONDS
    )
    for export in {found[0] for name in names if (found := re.match(f"{_DEMO_RUN}/hf/", name))}:
        inside = [name.removeprefix(export) for name in names if name.startswith(export)]
        untouched |= {export + name: x for name, x in recognise(folder / export, inside).items()}
    return untouched


def _matching(names: list[str], pattern: str) -> list[str]:
    return [name for name in names if re.fullmatch(pattern, name)]


def _no_newer(folder: Path, names: Iterable[str], last: float) -> Untouched:
    return {x: not (folder / x).is_symlink() and _time(folder / x) <= last + _SLACK_SECONDS for x in names}


def _time(path: Path) -> float:
    return path.lstat().st_mtime


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes())
