"""What exclude-self's wrapper assumes about Transformer Engine, checked against its source."""

import ast

import pytest

from megatron_ext.mcore.te import exclude_self
from tests.support.on_te.releases import CI_RELEASE, NEWEST, OLDEST, unpacked_or_skip

pytestmark = pytest.mark.parametrize("release", [OLDEST, CI_RELEASE, NEWEST])


def find(release, file, *names):
    """The class or function at a path of names."""
    folder = unpacked_or_skip(release) / "transformer_engine/pytorch/attention/dot_product_attention"
    tree = ast.parse((folder / file).read_text())
    for name in names:
        (tree,) = (node for node in tree.body if getattr(node, "name", None) == name)
    return tree


def parent_nodes(release):
    return ast.walk(find(release, "dot_product_attention.py", "DotProductAttention"))


def test_the_tested_releases_are_the_ends_of_the_accepted_range(release):
    accepted = {OLDEST: exclude_self.OLDEST_TE, NEWEST: exclude_self.NEWEST_TE}
    number = tuple(map(int, release.split(".")[:2]))
    assert exclude_self.OLDEST_TE <= number <= exclude_self.NEWEST_TE
    assert accepted.get(release, number) == number


def test_every_keyword_that_reaches_the_child_is_known(release):
    calls = [
        node
        for node in parent_nodes(release)
        if isinstance(node, ast.Call) and "self.fused_attention" in map(ast.unparse, [node.func, *node.args])
    ]
    assert len(calls) == 2, "one direct, and one under TE's own recomputation"
    for call in calls:
        assert [ast.unparse(x) for x in call.args[-3:]] == ["query_layer", "key_layer", "value_layer"]
        assert {keyword.arg for keyword in call.keywords} <= exclude_self._KNOWN


def test_the_known_keywords_are_the_childs_own(release):
    parameters = {arg.arg for arg in find(release, "backends.py", "FusedAttention", "forward").args.args[4:]}
    assert parameters <= exclude_self._KNOWN
    if release == NEWEST:
        assert parameters == exclude_self._KNOWN


def test_every_setting_of_the_child_is_honoured_or_refused(release):
    constructor = find(release, "backends.py", "FusedAttention", "__init__")
    assert {arg.arg for arg in constructor.args.args[1:]} == {
        *("softmax_scale", "attention_dropout_ctx", "deterministic"),
        *("attention_dropout", "attention_type", "softmax_type", "return_max_logit"),
        "layer_number",  # for debugging output
    }


def test_the_parent_only_calls_the_child_or_sets_its_type(release):
    used = {
        node.attr
        for node in parent_nodes(release)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self.fused_attention"
    }
    assert used == {"attention_type"}
