"""The table classes every setting of the pinned Megatron, and its readers follow it."""

import re
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

from megatron_ext.settings.definition import Part, RunDefinition
from megatron_ext.settings.table import ROWS, SETTINGS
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
    assert megatrons_settings - SETTINGS.keys() == set()
    assert not SETTINGS.keys() & {"logits_scaling", "disable_rope", "linear_scale"}  # a fork's


def test_a_row_that_refuses_something_names_one_real_setting(megatrons_settings):
    refusing = {row.name for row in ROWS if row.conflicts or not row.exportable or len(row.zero_stages) < 3}
    assert refusing - megatrons_settings == {"_builder_"}  # which run_config.yaml adds
    assert {row.needs for row in ROWS} - megatrons_settings == {None}


def test_no_setting_has_two_rows():
    assert Counter(row.name for row in ROWS).most_common(1)[0][1] == 1


def test_megatron_reads_no_setting_that_is_marked_as_ignored():
    (folder,) = find_spec("megatron").submodule_search_locations
    source = "\n".join(path.read_text() for path in Path(folder).rglob("*.py"))
    read = set(re.findall(r"""(?:\.|(?<!dest=)['"])(\w+)""", source))
    ignored = {row.name for row in ROWS if row.ignored}
    assert "openai_gelu" in ignored and "rotary_base" in read
    assert ignored & read == set()


@pytest.mark.parametrize(
    ("name", "old", "new", "model", "differs"),
    [
        ("glu_linear_offset", 0.0, 1.0, {"swiglu": True}, True),
        ("num_attention_heads", 4, 8, {}, True),
        ("lr", 1.0, 2.0, {}, False),
        ("bf16", True, False, {}, False),
        ("moe_router_topk", 2, 1, {"num_experts": 4}, True),
        ("moe_router_topk", 2, 1, {}, False),
        ("moe_router_load_balancing_type", "sinkhorn", "aux_loss", {"num_experts": 4}, True),
        ("use_te_activation_func", True, False, {}, True),
        ("bias_gelu_fusion", True, False, {"swiglu": True}, False),
    ],
)
def test_only_what_changes_the_function_makes_another_model(name, old, new, model, differs):
    found = RunDefinition({name: old, **model}).differences(RunDefinition({name: new, **model}))
    assert [x.name for x in found if x.part is Part.MODEL] == ([name] if differs else [])
