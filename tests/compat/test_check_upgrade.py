"""The upgrade check finds what dirgeo takes from a library, and each way in which that can move."""

import json
import subprocess
import sys
from importlib import import_module
from textwrap import dedent

import pytest

from scripts.check_upgrade import probe
from scripts.check_upgrade.report import what_moved
from scripts.check_upgrade.uses import find_members, find_uses, source_files
from tests.support.ranks import ROOT, on_ranks

OURS = """
import library.tools as tools
from library import Base, Other, kept, renamed
from library.broken import anything

kept(1, scale=2)
tools.helper()
for kind in (Base, Other):
    wrap(kind, "load")(print)
patch(tools, build=None)

class Ours(Base):
    def on_step(self, context):
        return context.batch_size, tools.only_in_some_releases

    def of_our_own(self): ...
"""
OLD = {
    "__init__": """
        def kept(x, scale=1): ...
        def renamed(): ...
        class Context:
            batch_size: int
        class Base:
            def load(self, state): return 1
            def on_step(self, context): ...
        class Other:
            def load(self, state): return 1
        SETTINGS = {"width": "1", "depth": "2"}
    """,
    "tools": "def helper(): ...\ndef build(size): ...",
    "broken": "anything = 1",
}
NEW = {
    "__init__": """
        def kept(x, factor=1): ...
        class Base:
            def load(self, state):
                return 1  # only a comment is new
        class Other:
            def load(self, state): return 2
        SETTINGS = {"width": "3", "height": "2"}
    """,
    "tools": "def build(size, device): ...",
    "broken": "import a_new_dependency",
}


@pytest.fixture
def compare(tmp_path):
    (ours := tmp_path / "ours.py").write_text(OURS)
    uses = find_uses("library", [ours])

    def describe(name, modules):
        (tmp_path / name / "library").mkdir(parents=True)
        for module, text in modules.items():
            (tmp_path / name / "library" / f"{module}.py").write_text(dedent(text))

        def on_a_rank():
            probe.SETTINGS["library"] = lambda: import_module("library").SETTINGS
            return probe.describe("library", "library", uses, tmp_path / name)

        return on_ranks(on_a_rank)[0]

    return lambda old, new: what_moved(describe("old", old), describe("new", new), uses, find_members([ours]))


def test_each_kind_of_move_is_listed_with_its_place(compare):
    lacks, calls, members, parameters, code, dropped, added, defaults = compare(OLD, NEW)
    names = "Base.on_step", "broken.anything", "renamed", "tools.helper"
    assert list(lacks.entries) == [f"library.{name}" for name in names]
    assert lacks.entries["library.renamed"].endswith("ours.py:3")
    assert "a_new_dependency" in lacks.entries["library.broken.anything"]
    ((call, why),) = calls.entries.items()
    assert call.startswith("library.kept at") and call.endswith("ours.py:6") and "'scale'" in why
    assert list(members.entries) == ["batch_size"]
    assert parameters.entries["library.tools.build"].endswith("+device")
    assert list(code.entries) == ["library.Other.load"] and not code.needs_a_change
    assert (list(dropped.entries), list(added.entries)) == (["depth"], ["height"])
    assert defaults.entries == {"width": "1 -> 3"}


def test_the_same_release_has_no_moves(compare):
    assert compare(OLD, OLD) == []


def test_the_scan_finds_every_patch_of_megatron_that_a_launch_applies():
    def missed():
        from megatron_ext.compat import patching, prepare_megatron

        uses = find_uses("megatron", source_files())
        found = {probe._resolve(use.name.rpartition(".")[0]) for use in uses if use.replaced}
        names = {use.name.rpartition(".")[2] for use in uses if use.replaced}
        applied, original = [], patching._original
        patching._original = lambda target, name: applied.append((target, name)) or original(target, name)
        prepare_megatron()
        theirs = [
            (x, name) for x, name in applied if getattr(x, "__module__", x.__name__).startswith("megatron")
        ]
        assert len(theirs) > 15
        return [f"{x.__name__}.{name}" for x, name in theirs if x not in found or name not in names]

    assert on_ranks(missed) == [[]]


@pytest.mark.slow
def test_it_lists_what_an_older_megatron_lacks():
    command = [sys.executable, "-m", "scripts.check_upgrade", "megatron-core==0.20.1", "--json"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 1, run.stderr
    report = json.loads(run.stdout)
    assert report["checked"] == "0.20.1"
    lacks = report["moved"][0]["entries"]
    assert "megatron.training.losses.build_loss_func" in lacks  # imported
    assert "megatron.training.checkpointing.remap_sharded_state_dict_for_load" in lacks  # patched
    assert "megatron.training.pretrain" not in lacks
