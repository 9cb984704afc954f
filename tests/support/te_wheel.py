"""Transformer Engine's real Python, read from its wheel.

The wheel is never installed or put on the path: without its binaries it breaks `import megatron.core`.
"""

import ast
import contextlib
import os
import subprocess
import sys
import tempfile
import types
import typing
import warnings
import zipfile
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch

from megatron_ext.mcore.te_exclude_self import NEWEST_TE, OLDEST_TE
from tests.support.te_binary import Binary

VERSIONS = [f"{major}.{minor}.0" for major, minor in (OLDEST_TE, NEWEST_TE)]
ATTENTION = "pytorch/attention/dot_product_attention"


@cache
def wheel(version):
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dirgeo-tests")
    path = folder / f"transformer_engine-{version}-py3-none-any.whl"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary", ":all:"]
            run = subprocess.run(
                [*pip, "--dest", scratch, f"transformer-engine=={version}"], capture_output=True, text=True
            )
            if run.returncode:
                give_up = pytest.fail if os.environ.get("CI") else pytest.skip
                give_up(f"Cannot download {path.name} to {folder}: {run.stderr.strip()[-300:]}")
            Path(scratch, path.name).replace(path)
    return path


@cache
def parse(version, file):
    with zipfile.ZipFile(wheel(version)) as archive:
        return ast.parse(archive.read(f"transformer_engine/{file}"), file)


def find(tree, *names):
    """The class or function at a path of names."""
    for name in names:
        (tree,) = (node for node in tree.body if getattr(node, "name", None) == name)
    return tree


def parent_class(version):
    return find(parse(version, f"{ATTENTION}/dot_product_attention.py"), "DotProductAttention")


def child_class(version):
    return find(parse(version, f"{ATTENTION}/backends.py"), "FusedAttention")


def calls_of_child(version):
    """Each call that reaches `self.fused_attention`: the direct one last, after those that checkpoint it."""
    calls = [
        node
        for node in ast.walk(parent_class(version))
        if isinstance(node, ast.Call) and "self.fused_attention" in map(ast.unparse, [node.func, *node.args])
    ]
    return sorted(calls, key=lambda call: ast.unparse(call.func) == "self.fused_attention")


def load(version, monkeypatch):
    """Make TE's real `fused_attn.py` importable for one test, over a CPU stand-in for its binary."""
    binary, package = Binary(), "transformer_engine.pytorch"
    fused_attn = types.ModuleType(f"{package}.cpp_extensions.fused_attn")
    fused_attn.__package__ = f"{package}.cpp_extensions"
    modules = {
        "transformer_engine": types.SimpleNamespace(__version__=version),
        "transformer_engine_torch": binary,
        f"{package}.constants": mock.Mock(),
        f"{package}.quantized_tensor": types.SimpleNamespace(Quantizer=object),
        f"{package}.graph": types.SimpleNamespace(is_graph_capturing=lambda: False),
        fused_attn.__name__: fused_attn,
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    exec(
        compile(parse(version, "pytorch/cpp_extensions/fused_attn.py"), "fused_attn.py", "exec"),
        vars(fused_attn),
    )
    return binary, fused_attn.FusedAttnBackend["F16_arbitrary_seqlen"]


class Parent(torch.nn.Module):
    """The end of TE's `DotProductAttention.forward`: its real call, of a child from its real constructor."""

    def __init__(self, version, backend, scale, **child_settings):
        super().__init__()
        self.version, self.backend = version, backend
        names = {"os": os, "warnings": warnings, "torch": torch, "nullcontext": contextlib.nullcontext}
        names |= vars(typing)
        source = child_class(version)
        constructor_only = ast.ClassDef(source.name, source.bases, [], [find(source, "__init__")], [], [])
        exec(ast.unparse(constructor_only), names)
        self.fused_attention = names[source.name](scale, **child_settings)
        self.cp_group = self.cp_global_ranks = self.cp_stream = self.load_balancing_strategy = None
        self.fp8, self.fp8_meta, self.quantizers, self.cp_comm_type = False, {}, {}, "p2p"

    def forward(self, query, key, value, use_fused_attention=True, **resolved):
        """`resolved` overrides the local variables of TE's `forward`, which are None unless given here."""
        if not use_fused_attention:
            return query.flatten(-2)
        call = calls_of_child(self.version)[-1]
        local = {node.id: None for node in ast.walk(call) if isinstance(node, ast.Name)}
        assert resolved.keys() <= local.keys()
        local |= {"self": self, "query_layer": query, "key_layer": key, "value_layer": value}
        local |= {
            "qkv_layout": "sbhd_sbhd_sbhd" if query.dim() == 4 else "thd_thd_thd",
            "attn_mask_type": "causal",
            "window_size": (-1, 0),
            "bottom_right_diagonal": False,
            "fused_attention_backend": self.backend,
            "fu_core_attention_bias_type": "no_bias",
            "fast_zero_fill": True,
            "fp8_output": False,
        }
        for side, x in (("q", query), ("kv", key)):
            local[f"max_seqlen_{side}"] = x.size(0)
            local[f"cu_seqlens_{side}"] = x.size(0) * torch.arange(x.size(1) + 1, dtype=torch.int32)
        return eval(ast.unparse(call), local | resolved)
