"""Write and amend a model card, the README.md that the Hub shows.

A card contains no path of the machine that made the model, since cards get published.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from textwrap import indent
from typing import Any

import yaml
from huggingface_hub import CardData, RepoCard

from ..errors import DirgeoError, explaining
from ..files import amending, staged
from ..geometry.edit import Edit
from ..redaction import redacted
from .carried.carried_code import OWN_TYPE
from .loading import read_config
from .model_files import find_file
from .runtimes import missed_by_own_code, vllm_command

CARD = "README.md"
_FOLDER = "path/to/this/folder"
_LICENCE_KEYS = ("license", "license_name", "license_link")
_SCORES = re.compile(r"\n## Scores\n.*?(?=\n## |\Z)", re.DOTALL)


@dataclass(frozen=True)
class CardScore:
    task: str
    metric: str
    value: float
    stderr: float | None
    shots: int
    examples: int
    interval: tuple[float, float] | None = None


def inherited_from(source: str | Path) -> dict[str, Any]:
    """Return the card's entries for a model made from `source`: its base model and its licence.

    A local folder has no known name on the Hub. If dirgeo made the folder, its base model is inherited.
    """
    path = find_file(source, CARD)
    try:
        stated = _read(path)[0] if path else {}
    except DirgeoError:  # a damaged card does not affect the weights
        stated = {}
    entries = {key: stated[key] for key in _LICENCE_KEYS if isinstance(stated.get(key), str)}
    if not Path(source).exists():
        return {"base_model": str(source), **entries}
    is_ours = "dirgeo" in (stated.get("tags") or ()) and "base_model" in stated
    return {"base_model": stated["base_model"], **entries} if is_ours else entries


def write_card(
    folder: Path,
    title: str,
    about: str,
    edit: Edit,
    inherited: Mapping[str, Any],
    notes: Sequence[str] = (),
) -> None:
    """Write the card of the model in `folder`. `about` says how the model was made."""
    config = read_config(folder.absolute())[0]
    option = "" if edit.is_none and config.model_type != OWN_TYPE else ", trust_remote_code=True"
    text = f"""
# {title}

{about}

```python
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("{_FOLDER}"{option})
```

## Runtimes

{_runtimes(config, edit)}
"""
    if notes:  # indented as code, because a note can quote a name from the checkpoint
        text += "\n## Notes from the export\n\n" + indent("\n".join(notes), "    ") + "\n"
    entries = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["dirgeo"]}
    _write(folder, redacted({**entries, **inherited}), redacted(text))


def _runtimes(config: Any, edit: Edit) -> str:
    command, is_own = vllm_command(config, edit, _FOLDER), config.model_type == OWN_TYPE
    in_vllm = f"Yes: `{command}`" if command else "No"
    if edit.is_none and not is_own:
        if command and (missed := missed_by_own_code(config)):
            in_vllm += f". Without that flag, vLLM lacks this model's {', '.join(missed)}"
        opening = "The model has no edit now, and is a stock model of its family."
        rows = [
            ("transformers", "Yes"),
            ("vLLM", in_vllm),
            ("Any other runtime that supports the family", "Yes, if it reads every setting in `config.json`"),
        ]
    else:
        sentences = (
            ["transformers has no built-in class for this model, so this folder has its own code."]
            if is_own
            else []
        )
        if not edit.is_none:
            sentences.append(f"The model carries the edit `{edit}`, which the code in this folder applies.")
        opening, since = " ".join(sentences), "5.27" if is_own else "5.17"
        rows = [
            (
                f"transformers {since} or later, with PEFT and TRL",
                "Yes, with `trust_remote_code=True`, and without dirgeo",
            ),
            ("vLLM", in_vllm),
            ("llama.cpp and Ollama", "No. The converter to GGUF refuses the model"),
            (
                "Any other runtime with its own code for the family",
                "No. The weights alone are a different model",
            ),
        ]
    return f"{opening}\n\n| Runtime | Runs it |\n|---|---|\n" + "\n".join(f"| {a} | {b} |" for a, b in rows)


def amend_card(folder: Path, entries: Mapping[str, Any], scores: Sequence[CardScore] = ()) -> dict[str, Any]:
    """Set entries of the card's header, and replace its scores if any are given. Return the header."""
    header, text = _read(folder / CARD) if (folder / CARD).exists() else ({}, "")
    if "license" in entries:
        header = {key: value for key, value in header.items() if key not in _LICENCE_KEYS}
    header |= redacted(entries)
    if scores:
        header["model-index"] = [{"name": folder.resolve().name, "results": list(map(_result, scores))}]
        table = "\n## Scores\n\n" + _table(scores)
        text = _SCORES.sub(lambda _: table, text, count=1) if _SCORES.search(text) else text + table
    with amending(folder, CARD):
        _write(folder, header, text)
    return header


def _result(score: CardScore) -> dict[str, Any]:
    return {
        "task": {"type": "text-generation"},
        "dataset": {"name": score.task, "type": score.task, "args": {"num_few_shot": score.shots}},
        "metrics": [{"type": score.metric, "value": score.value}],
    }


def _table(scores: Sequence[CardScore]) -> str:
    rows = [("Task", "Metric", "Score", "95% interval", "Shots", "Examples"), ("---",) * 6]
    for task, metric, value, _, shots, examples, interval in map(astuple, scores):
        ends = " to ".join(f"{end:.3g}" for end in interval or ())
        rows.append((_as_text(task), _as_text(metric), f"{value:.4g}", ends, str(shots), f"{examples:,}"))
    return "Measured with lm-evaluation-harness.\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _as_text(name: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(name.split()))


def _read(path: Path) -> tuple[dict[str, Any], str]:
    with explaining(
        f"{path} is not a model card",
        "Correct its header, or delete it.",
        (ValueError, TypeError, yaml.YAMLError),
    ):
        card = RepoCard(path.read_text(encoding="utf-8"))
    return card.data.to_dict(), card.text


def _write(folder: Path, header: Mapping[str, Any], text: str) -> None:
    if (path := folder / CARD).is_symlink():  # into the Hub's cache
        path.unlink()
    with staged(path, overwrite=True) as draft:
        draft.write_text(f"---\n{CardData(**header).to_yaml()}\n---\n{text}", encoding="utf-8")
