"""Read a DeepSpeed JSON file key by key, so that no key is silently ignored."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import hjson

from ...errors import Refusal

# The keys that hold a name or a path. Their text stays text, even if it is "007", "true" or "auto".
TEXT_KEYS = {
    *("output_path", "output_file", "nvme_path", "job_name", "group", "team", "project", "workspace"),
    *("api_key", "experiment_name", "experiment_key"),
}


class ConfigFile:
    """A DeepSpeed JSON, with dotted paths as keys. It collects problems, so that one launch shows all."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.refusals: list[Refusal] = []
        self.content = self._parse()
        self.rest = _flatten(self.content)
        """The keys that have not been taken yet. A key whose value is "auto" or null counts as absent."""

    def take(self, key: str, default: Any = None) -> Any:
        return self.rest.pop(key, default)

    def take_section(self, section: str) -> dict[str, Any]:
        return {key: self.take(key) for key in list(self.rest) if f"{key}.".startswith(f"{section}.")}

    def agree(self, key: str, expected: object, source: str) -> None:
        if (value := self.take(key, expected)) != expected:
            self.refuse(
                key,
                f"is {json.dumps(value)}, but {source} makes it {json.dumps(expected)}",
                'Write "auto", or make the two agree',
            )

    def refuse(self, key: str, fault: str, remedy: str) -> None:
        self.refusals.append(Refusal(True, f'{self.path}: "{key}" {fault}', remedy))

    def _parse(self) -> dict[str, Any]:
        """Parse the file with Hjson, as DeepSpeed does. Hjson allows comments and trailing commas."""
        try:
            raw = self.path.read_bytes()
            config = hjson.loads(raw.decode(json.detect_encoding(raw), "replace"), object_pairs_hook=_unique)
        except OSError as error:
            fault = f"--deepspeed_config {self.path}: {error.strerror}"
        except ValueError as error:
            fault = f"{self.path} is not valid JSON: {error}"
        else:
            if isinstance(config, dict) and config:
                return config
            fault = f'{self.path} must hold an object, such as {{"zero_optimization": {{"stage": 2}}}}'
        self.refusals.append(Refusal(True, fault, "There are examples in examples/deepspeed"))
        return {}


def nested(flat: dict[str, Any]) -> dict[str, Any]:
    """Convert dotted keys to the nested sections that DeepSpeed reads."""
    result: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        section = result
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    return result


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f'"{repeated[0]}" is there twice')
    return dict(pairs)


def _flatten(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in section.items():
        if name.startswith(("_", "//", "#", "$")):  # how people write comments in strict JSON
            continue
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{name}.")
        elif (name in TEXT_KEYS and isinstance(value, str)) or (value := _unquoted(value)) not in (
            "auto",
            None,
        ):
            flat[f"{prefix}{name}"] = value
    return flat


def _unquoted(value: Any) -> Any:
    """Convert a string to a number or a boolean. Shell templates add quotes, and Python prints True."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.lower().removesuffix(","))
    except ValueError:
        return value
