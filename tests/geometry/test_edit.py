import json
import pickle
from dataclasses import FrozenInstanceError, replace

import pytest

from megatron_ext import DirgeoError, Edit

VERSION_1 = {
    "version": 1,
    "sites": ["value-exclude-self", "residual-mlp"],
    "parallel_scale": 0.5,
    "perp_scale": 2.0,
    "scope": "joint",
    "layers": "1:",
    "heads": "all",
}


def test_defaults_are_parallel_removal_on_every_head_and_layer():
    assert Edit("value-full") == Edit(["value-full"], 0, 1, "head", ":", None)


def test_is_an_immutable_value():
    edit = Edit(["residual-mlp", "value-full"], layers=[0, 2])
    assert {edit, pickle.loads(pickle.dumps(edit))} == {Edit(("value-full", "residual-mlp"), layers="0, 2")}
    assert replace(edit, perp_scale=2).perp_scale == 2.0
    with pytest.raises(FrozenInstanceError):
        edit.scope = "joint"


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ("all", range(12)),
        ("1:", range(1, 12)),
        ("-4:", range(8, 12)),
        ("0,2,8:12", [0, 2, 8, 9, 10, 11]),
        ("::5,-1,-12", [0, 5, 10, 11]),
        (3, [3]),
        (range(2), [0, 1]),
    ],
)
def test_layer_selections(layers, expected):
    assert Edit("value-full", layers=layers).layer_indices(12) == tuple(expected)


@pytest.mark.parametrize("layers", ["12", "-13", "12:", "0,5:5"])
def test_a_part_that_selects_nothing_is_refused(layers):
    with pytest.raises(DirgeoError, match="from 0 to 11"):
        Edit("value-full", layers=layers).layer_indices(12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sites": "value"}, "Unknown site 'value'"),
        ({"sites": []}, "needs a site"),
        ({"sites": ["none", "value-full"]}, "cannot be combined"),
        ({"sites": ["value-full", "value-exclude-self"]}, "only one value site"),
        ({"scope": "heads"}, "Unknown scope"),
        ({"parallel_scale": float("nan")}, "finite"),
        ({"perp_scale": "1"}, "finite"),
        *(({"layers": text}, "cannot read") for text in ["", "1-3", "1,,2", "::0", "1:2:3:4", "1 2", 1.5]),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(DirgeoError, match=message):
        Edit(**{"sites": "value-full"} | arguments)


def test_format_version_1_reads_and_writes():
    edit = Edit(["value-exclude-self", "residual-mlp"], 0.5, 2, "joint", "1:")
    assert Edit.from_dict(VERSION_1) == edit
    assert json.loads(json.dumps(edit.to_dict())) == VERSION_1


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (VERSION_1 | {"version": 2}, "Upgrade dirgeo"),
        (VERSION_1 | {"gate": True}, "gate"),
        ({key: value for key, value in VERSION_1.items() if key != "scope"}, "scope"),
        ([], "damaged"),
    ],
)
def test_a_stored_edit_is_never_guessed_at(stored, message):
    with pytest.raises(DirgeoError, match=message):
        Edit.from_dict(stored)
