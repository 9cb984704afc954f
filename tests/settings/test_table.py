"""The table classes every setting of the pinned Megatron, and its readers follow it."""

import re
from argparse import Namespace
from collections import Counter
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path

import pytest

from megatron_ext.settings.table import EXECUTION, FUNCTION, ROWS, lookup
from megatron_ext.training.resume.model_changes import model_changes
from tests.support.ranks import on_ranks


@pytest.fixture(scope="module")
def megatrons_settings():
    def names():
        from argparse import ArgumentParser
        from dataclasses import fields

        from megatron.core.transformer import MLATransformerConfig
        from megatron.training.arguments import add_megatron_arguments
        from megatron.training.models.gpt import GPTModelConfig

        arguments = vars(add_megatron_arguments(ArgumentParser()).parse_args([]))
        configs = MLATransformerConfig, GPTModelConfig
        return {*arguments, *(field.name for config in configs for field in fields(config))}

    return on_ranks(names)[0]


def test_every_setting_of_the_installed_megatron_has_been_judged(megatrons_settings):
    assert {name for name in megatrons_settings if lookup(name) is None} == set()
    assert lookup("residual_gain") is None


def test_a_row_that_refuses_something_names_one_real_setting(megatrons_settings):
    refusing = {row.name for row in ROWS if row.conflicts or not row.exportable or len(row.zero_stages) < 3}
    assert refusing - megatrons_settings == {"_builder_"}  # which run_config.yaml adds
    assert {row.needs for row in ROWS} - megatrons_settings == {None}


def test_no_setting_has_two_rows_and_its_own_row_wins():
    assert Counter(row.name for row in ROWS).most_common(1)[0][1] == 1
    assert (lookup("log_max_attention_logit").effect, lookup("mup_width_mult").effect) == (
        EXECUTION,
        FUNCTION,
    )


def test_megatron_reads_no_setting_that_is_marked_as_ignored(megatrons_settings):
    (folder,) = find_spec("megatron").submodule_search_locations
    source = "\n".join(path.read_text() for path in Path(folder).rglob("*.py"))
    read = set(re.findall(r"""(?:\.|(?<!dest=)['"])(\w+)""", source))
    patterns = [row.name for row in ROWS if row.ignored]
    ignored = {name for name in megatrons_settings if any(fnmatchcase(name, p) for p in patterns)}
    assert "openai_gelu" in ignored and "rotary_base" in read
    assert ignored & read == set()


def test_a_resume_warns_of_whatever_changes_the_function_and_of_nothing_else():
    saved = {"glu_linear_offset": 0.0, "lr": 1.0, "bf16": True, "moe_router_topk": 2, "num_experts": None}
    now = {"glu_linear_offset": 1.0, "lr": 2.0, "bf16": False, "moe_router_topk": 1, "num_experts": None}
    (warning,) = model_changes(Namespace(**saved), Namespace(**now), 0)
    assert "checkpoint's glu_linear_offset from 0.0 to 1.0. " in warning
    (warning,) = model_changes(Namespace(**saved), Namespace(**now | {"num_experts": 4}), 0)
    assert "moe_router_topk from 2 to 1" in warning
