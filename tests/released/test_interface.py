"""A program written against a release keeps working: its names, their arguments and its flags remain."""

import ast
import json
import re
from pathlib import Path

import pytest

from scripts.public_names import PUBLIC
from tests.released.interface import describe
from tests.support.ranks import ROOT, on_ranks

RELEASES = {path.stem: json.loads(path.read_bytes()) for path in Path(__file__).parent.glob("*.json")}


@pytest.fixture(scope="module")
def today():
    return on_ranks(describe)[0]


def accepts_every_old_call(old, new):
    """Parameters may be added if they have defaults, and stand last or are keywords."""
    positional = [parameter for parameter in old if parameter[0] != "*"]
    added = [parameter for parameter in new if parameter not in old]
    return new[: len(positional)] == positional and set(old) <= set(new) and all("=" in x for x in added)


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_name_takes_its_released_arguments(today, release):
    for name, parameters in RELEASES[release]["names"].items():
        assert accepts_every_old_call(parameters, today["names"][name]), name


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_flag_keeps_its_values_and_its_default(today, release):
    for flag, facts in RELEASES[release]["flags"].items():
        assert set(facts) <= set(today["flags"][flag]), flag
    added = today["flags"].keys() - RELEASES[release]["flags"].keys()
    commands = {flag.split()[0] for flag in RELEASES[release]["flags"]}
    assert not [x for x in added if x.split()[0] in commands and "required=True" in today["flags"][x]]


@pytest.mark.parametrize("new", [["b=1", "a"], ["a"], ["a", "b=2"], ["a", "b=1", "c"], ["a", "*b=1"]])
def test_a_break_is_noticed(new):
    assert accepts_every_old_call(["a", "b=1"], ["a", "b=1", "*c=2"])
    assert not accepts_every_old_call(["a", "b=1"], new)


def test_whatever_is_exported_or_shown_is_listed_as_public():
    listed = {f"megatron_ext{module}.{name}" for module, names in PUBLIC.items() for name in names.split()}
    shown = set()
    for path in (*ROOT.glob("docs/**/*.md"), ROOT / "README.md", *ROOT.glob("examples/**/*.py")):
        for module, names in re.findall(r"from (megatron_ext\S*) import (.+)", path.read_text()):
            shown |= {f"{module}.{name.split()[0]}" for name in names.split(",")}
    for path in (ROOT / "megatron_ext").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for names in re.findall(r"^__all__ = (\[.*?\])", path.read_text(), re.DOTALL | re.MULTILINE):
            shown |= {f"{module}.{name}" for name in ast.literal_eval(names)}
    assert shown - listed == set()
