"""Edits of a Hugging Face model on a real GPU."""

import pytest
import torch
from torch.testing import assert_close

from megatron_ext.hf import apply_edit
from tests.hf.test_apply_edit import EDITS, padded_batch
from tests.support.hf_models import densely_edited, tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize("edit", EDITS, ids=str)
def test_logits_match_the_dense_reference(edit):
    model, batch = tiny_model("gemma3_text"), padded_batch()
    expected, real = densely_edited(model, edit)(**batch).logits, batch["attention_mask"].bool()
    with apply_edit(model.cuda(), edit):
        logits = model(**{name: x.cuda() for name, x in batch.items()}).logits.cpu()
    assert_close(logits[real], expected[real], atol=1e-3, rtol=0)
