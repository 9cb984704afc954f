"""A pattern's symbols become a GPT's layers, and the edit stays in the same places."""

import pytest

from megatron_ext import Edit
from megatron_ext.matching.obstacles import NotExportableError
from megatron_ext.matching.patterns import as_gpt, edit_of_gpt

RUN = {"hybrid_layer_pattern": "G-*E|G-*-/*-"}


@pytest.mark.parametrize(
    ("sites", "layers", "expected"),
    [
        ("value-full", "all", "all"),
        ("value-full", "3:", "3"),
        ("residual-attn", "all", "1,3"),  # in a GPT it would also act on the delta nets
        ("residual-mlp", "1,2,3,4", "0,1"),
        ("value-full residual-mlp", "2:", "1,2,3"),
        ("residual-attn residual-mlp", "2,3", "1"),
        ("residual-attn residual-mlp", "all", None),
        ("value-full residual-mlp", "3:", None),
    ],
)
def test_the_edits_layers(sites, layers, expected):
    edit = Edit(sites.split(), 0.5, layers=layers)
    if expected:
        assert edit_of_gpt(edit, RUN) == Edit(sites.split(), 0.5, layers=expected)
    else:
        with pytest.raises(NotExportableError, match="Drop residual-mlp"):
            edit_of_gpt(edit, RUN)


@pytest.mark.parametrize("pattern", ["M-*-", "GG*-", "-*-*", "*-*", "+-"])
def test_a_pattern_that_is_no_gpt_is_refused(pattern):
    with pytest.raises(NotExportableError, match="must alternate between a mixer"):
        as_gpt({"hybrid_layer_pattern": pattern})
