"""What the replaced child assumes about Transformer Engine, checked against its source."""

import ast

import pytest

from megatron_ext.mcore import te_exclude_self
from tests.support import te_wheel

pytestmark = pytest.mark.parametrize("version", te_wheel.VERSIONS)


def test_every_keyword_that_reaches_the_child_is_known(version):
    *checkpointed, direct = te_wheel.calls_of_child(version)
    assert [ast.unparse(x) for x in direct.args] == ["query_layer", "key_layer", "value_layer"]
    assert len(checkpointed) == 1
    for call in (*checkpointed, direct):
        keywords = {keyword.arg for keyword in call.keywords}
        assert te_exclude_self._FOR_KERNEL <= keywords <= te_exclude_self._KNOWN


def test_the_known_keywords_are_the_childs_own(version):
    parameters = {arg.arg for arg in te_wheel.find(te_wheel.child_class(version), "forward").args.args[4:]}
    assert parameters <= te_exclude_self._KNOWN
    if version == te_wheel.VERSIONS[-1]:
        assert parameters == te_exclude_self._KNOWN


def test_every_setting_of_the_child_is_honoured_or_refused(version):
    constructor = te_wheel.find(te_wheel.child_class(version), "__init__")
    assert {arg.arg for arg in constructor.args.args[1:]} == {
        *("softmax_scale", "attention_dropout_ctx", "deterministic"),
        *("attention_dropout", "attention_type", "softmax_type", "return_max_logit"),
        "layer_number",  # for debugging output
    }


def test_the_parent_only_calls_the_child_or_sets_its_type(version):
    used = {
        node.attr
        for node in ast.walk(te_wheel.parent_class(version))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self.fused_attention"
    }
    assert used == {"attention_type"}


def test_graph_capture_is_asked_where_we_ask_it(version):
    assert te_wheel.find(te_wheel.parse(version, "pytorch/graph.py"), "is_graph_capturing")
