import pytest

from megatron_ext import DirgeoError
from megatron_ext.formats import Format


def test_an_old_file_passes_through_each_later_migration_in_order():
    kind = Format("x", (lambda old: {"b": old["a"] + 1}, lambda old: {"c": old["b"] * 10}))
    assert kind.upgrade({"format": "x", "version": 1, "a": 1}, "file") == {"c": 20}
    assert kind.upgrade({"format": "x", "version": 2, "b": 1}, "file") == {"c": 10}
    assert kind.upgrade(kind.stamp({"c": 7}), "file") == {"c": 7}
    for stored, remedy in (
        ({"version": 4}, "Upgrade dirgeo"),
        ({"version": "1"}, "Check that it is the right file"),
        ({"format": "y", "version": 1}, "Check that it is the right file"),
    ):
        with pytest.raises(DirgeoError, match=rf"file has the format .* {remedy}"):
            kind.upgrade(stored, "file")
