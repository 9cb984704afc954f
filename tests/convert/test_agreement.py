"""What verification reports for a mixture of experts, where one sequence may meet a near tie."""

import pytest
import torch

from megatron_ext import DirgeoError
from megatron_ext.convert.verify import comparison
from tests.convert.conversions import FAMILIES, export, save_checkpoint


def test_the_reported_difference_is_the_largest_one(train, tmp_path, monkeypatch):
    outputs = comparison._hugging_face_outputs

    def shift(*by_sequence):
        def shifted(source, tokens):
            streams, logits = outputs(source, tokens)
            return streams, logits + torch.tensor(by_sequence)[:, None, None]

        monkeypatch.setattr(comparison, "_hugging_face_outputs", shifted)

    save_checkpoint(train, tmp_path / "run", FAMILIES["qwen3_moe"], "--dirgeo-site value-full")
    shift(0, 0.5, 0)
    exported = export(tmp_path / "run", tmp_path / "out")
    assert exported.agreement.difference == pytest.approx(0.5, abs=1e-3)
    assert "One of 3 sequences differs by 5.0e-01" in (tmp_path / "out/README.md").read_text()
    shift(0.25, 0.5, 0)
    with pytest.raises(DirgeoError, match=r"differ by 5\.0e-01"):
        export(tmp_path / "run", tmp_path / "again")
