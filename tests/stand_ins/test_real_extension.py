"""The stand-in has the functions, the arguments and the enumerations of TE's compiled extension.

It needs that extension, but no GPU. `make test-bundle` runs it, on the one that `--te` has built.
"""

import ast
import inspect
import re
from enum import IntEnum
from importlib import import_module
from importlib.util import find_spec

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not find_spec("transformer_engine"), reason="needs Transformer Engine: make test-bundle"
    ),
]
REQUIRED = "required"


@pytest.fixture(scope="module")
def pairs():
    """Each name that the stand-in supplies -> its object, and the extension's."""
    import_module("torch")  # first, since it loads the NCCL that TE links to
    import_module("transformer_engine.pytorch")
    real, stand_in = import_module("transformer_engine_torch"), import_module("tests.support.on_te.binary")
    assert real.__file__.endswith(".so")
    public = {name: x for name, x in vars(stand_in).items() if name[0] != "_" and not inspect.ismodule(x)}
    return {name: (x, getattr(real, name, None)) for name, x in public.items()}


def declared(function):
    """Each argument's name, whether only a keyword passes it, and its default, from pybind11's docstring.

    The name is None where the binding gives none, so that only its position counts.
    """
    arguments = ast.parse(f"def {function.__doc__.partition(' -> ')[0]}: ...").body[0].args
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    return [
        (
            None if re.fullmatch(r"arg\d+", argument.arg) else argument.arg,
            argument in arguments.kwonlyargs,
            REQUIRED if default is None else ast.literal_eval(default),
        )
        for argument, default in zip(
            arguments.args + arguments.kwonlyargs, defaults + arguments.kw_defaults, strict=True
        )
    ]


def supplied(function, is_named):
    parameters = inspect.signature(function).parameters.values()
    return [
        (
            x.name if is_named or x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) else None,
            x.kind == x.KEYWORD_ONLY,
            REQUIRED if x.default is x.empty else x.default,
        )
        for x in parameters
    ]


def test_every_name_is_the_extensions(pairs):
    assert {"fused_attn_fwd", "generic_gemm", "DType"} <= pairs.keys()
    assert [name for name, (_, real) in pairs.items() if real is None] == []


def test_every_function_takes_the_extensions_arguments(pairs):
    functions = {name: pair for name, pair in pairs.items() if inspect.isfunction(pair[0]) and pair[1]}
    expected = {name: declared(real) for name, (_, real) in functions.items()}
    found = {name: supplied(ours, any(x[0] for x in expected[name])) for name, (ours, _) in functions.items()}
    print(f"Compared {len(found)} functions.")
    assert found == expected


def test_every_enumeration_has_the_extensions_members(pairs):
    enumerations = {name: pair for name, pair in pairs.items() if inspect.isclass(pair[0]) and pair[1]}
    assert all(issubclass(ours, IntEnum) for ours, _ in enumerations.values())
    found, expected = (
        {
            name: {key: int(x) for key, x in pair[side].__members__.items()}
            for name, pair in enumerations.items()
        }
        for side in (0, 1)
    )
    assert found == expected
