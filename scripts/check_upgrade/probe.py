"""Describe one release of a library as data. Each release needs a process of its own."""

import ast
import gc
import hashlib
import inspect
import os
import re
import sys
import textwrap
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from megatron_ext.errors import summarize
from megatron_ext.versions import version_of

from .uses import Use

DEFINITION = re.compile(r"(?:\bdef |\bclass |\bself\.(?=\w+(?::.*)? = )|^    (?=\w+: ))(\w+)", re.MULTILINE)


@dataclass
class Release:
    version: str = ""
    missing: dict[str, str] = field(default_factory=dict)
    """A dotted path -> the error of its import, or nothing if just its last part is missing."""
    refused_calls: dict[Use, str] = field(default_factory=dict)
    parameters: dict[str, list[str]] = field(default_factory=dict)
    """Of each function that dirgeo replaces."""
    code: dict[str, str] = field(default_factory=dict)
    """A digest of the same functions, without their comments."""
    settings: dict[str, str] = field(default_factory=dict)
    """Each setting's default."""
    defined: set[str] = field(default_factory=set)
    """The names of all its functions, classes and fields."""
    words: set[str] = field(default_factory=set)


def silence() -> None:
    """The libraries print and warn as they are imported."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(nowhere, stream.fileno())


def describe(package: str, library: str, uses: list[Use], folder: Path | None) -> Release:
    """Describe the release in `folder`, or else the installed one."""
    gc.disable()  # it would take a fifth of the time of the imports
    if folder:
        sys.path.insert(0, str(folder))
    if library == "megatron":
        _prepare_for_megatron(folder)
    release = Release(str(version_of(package)))
    found = {}
    for name in sorted({use.name for use in uses}):
        try:
            found[name] = _resolve(name)
        except Exception as error:  # an import can raise anything
            is_plain = getattr(error, "name", None) in (name, name.rpartition(".")[2])
            release.missing[name] = "" if is_plain else summarize(error)
    for use in uses:
        if callable(found.get(use.name)):
            _describe_function(release, use, found[use.name])
    try:
        release.settings = SETTINGS[library]()
    except Exception as error:
        if not folder:  # or no setting would be compared, and the check would pass
            raise
        release.missing["its settings"] = summarize(error)
    for path in _files_of(library):
        text = path.read_text(errors="replace")
        release.defined.update(DEFINITION.findall(text))
        release.words.update(re.findall(r"\w+", text))
    return release


def _prepare_for_megatron(folder: Path | None) -> None:
    from megatron_ext.compat import apply_patches
    from megatron_ext.compat.without_gpu.libraries import hide_gpu_libraries

    if folder:  # a namespace package would take what this release lacks from the installed one
        vars(import_module("megatron"))["__path__"] = [str(folder / "megatron")]
    hide_gpu_libraries()
    apply_patches("fixes.imports")


def _resolve(name: str) -> Any:
    """Unlike `pkgutil.resolve_name`, this tells a module that is gone from one that fails to import."""
    path, *parts = name.split(".")
    value = import_module(path)
    for part in parts:
        path = f"{path}.{part}"
        if hasattr(value, "__path__") and inspect.ismodule(value) and not hasattr(value, part):
            value = import_module(path)
        else:
            value = getattr(value, part)
    return value


def _describe_function(release: Release, use: Use, function: Callable[..., Any]) -> None:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # compiled code
        return
    if call := use.call:
        bind = signature.bind if call.is_whole else signature.bind_partial
        try:
            bind(*range(call.positional), **dict.fromkeys(call.keywords))
        except TypeError as error:
            release.refused_calls[use] = str(error)
    if use.replaced:
        release.parameters[use.name] = list(signature.parameters)
        with suppress(OSError, TypeError, SyntaxError):  # it has no source
            tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
            release.code[use.name] = hashlib.sha256(ast.dump(tree).encode()).hexdigest()


def _files_of(library: str) -> list[Path]:
    spec = find_spec(library)
    folders = getattr(sys.modules.get(library), "__path__", spec and spec.submodule_search_locations)
    return [path for folder in folders or () for path in Path(folder).rglob("*.py")]


def _shown(default: Any) -> str:
    return "..." if default is MISSING or callable(default) else re.sub(r" at 0x\w+", "", repr(default))


def _megatron_settings() -> dict[str, str]:
    from megatron.core.transformer import MLATransformerConfig
    from megatron.training.arguments import add_megatron_arguments
    from megatron.training.models.gpt import GPTModelConfig

    configs = MLATransformerConfig, GPTModelConfig
    defaults = {each.name: each.default for config in configs for each in fields(config)}
    defaults |= vars(add_megatron_arguments(ArgumentParser()).parse_args([]))
    return {name: _shown(default) for name, default in defaults.items()}


def _deepspeed_settings() -> dict[str, str]:
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    known = DeepSpeedZeroConfig.model_fields
    return {f"zero_optimization.{each.alias or name}": _shown(each.default) for name, each in known.items()}


def _transformers_settings() -> dict[str, str]:
    """Each family's config keys, and the modules and weights of its model."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from megatron_ext.families import FAMILIES

    settings: dict[str, str] = {}
    for family in (name for name, x in FAMILIES.items() if not getattr(x, "is_last_resort", False)):
        config = AutoConfig.for_model(family)
        defaults = config.to_dict()
        defaults.pop("transformers_version")
        settings |= {f"{family}.{key}": _shown(default) for key, default in defaults.items()}
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        for name, _ in (*model.named_modules(), *model.named_parameters()):
            settings[f"{family}/{re.sub(r'\b\d+\b', 'N', name)}"] = "..."
    return settings


SETTINGS = {
    "megatron": _megatron_settings,
    "deepspeed": _deepspeed_settings,
    "transformers": _transformers_settings,
}
