"""The start-up check's Transformer Engine branch, down to TE's real Python."""

import sys
import types

import pytest
import torch

from megatron_ext import Edit
from megatron_ext.mcore import selfcheck
from tests.support.te_wheel import VERSIONS, Parent, find, load, parent_class


def stand_in(version, backend):
    """Takes what TE's public class takes, by name, and resolves it as that class does."""

    def parameters(method):
        arguments = find(parent_class(version), method).args
        return {argument.arg for argument in arguments.args + arguments.kwonlyargs}

    class DotProductAttention(Parent):
        def __init__(self, num_attention_heads, kv_channels, **settings):
            assert settings.keys() <= parameters("__init__")
            super().__init__(version, backend, kv_channels**-0.5)
            self.settings = {name: settings[name] for name in ("attn_mask_type", "window_size")}

        def forward(self, query, key, value, **lengths):
            assert lengths.keys() <= parameters("forward")
            return super().forward(query, key, value, **self.settings, **lengths)

    return DotProductAttention


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(("packed", "window"), [(False, None), (True, None), (True, 16)])
def test_exclude_self_passes_and_a_lost_gradient_does_not(version, packed, window, monkeypatch):
    public = types.SimpleNamespace(DotProductAttention=stand_in(version, load(version, monkeypatch)[1]))
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch", public)
    cpu, edit = torch.device("cpu"), Edit("value-exclude-self")
    problem = selfcheck.Problem(selfcheck.TRANSFORMER_ENGINE, cpu, torch.bfloat16, 64, 2, window, packed)
    limit = selfcheck.TOLERANCE[torch.bfloat16]
    assert selfcheck.worst_error(problem, edit, edit.value_site) < limit / 2
    monkeypatch.setattr("megatron_ext.geometry.torch_passes._carry_lse_grad", lambda output, *_: output)
    assert selfcheck.worst_error(problem, edit, edit.value_site) > 3 * limit
