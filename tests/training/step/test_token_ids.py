"""The model reads the ids that were stored, whichever of them the tokenizer pads with."""

from functools import partial

import pytest

from tests.support.patches import leave_out
from tests.support.ranks import on_ranks

PAD, END, LENGTH = 5, 9, 8
DOCUMENTS = [[1, PAD, 2, 0, END], [PAD, PAD, 3, END], [4, PAD, 6, END]]


def samples(folder, before=lambda: None, **settings):
    """Validation data, whose last sample is short and so has real padding. The documents stay in order."""
    before()
    from megatron_ext.compat import prepare_megatron

    prepare_megatron()
    from types import SimpleNamespace

    import numpy
    import torch
    from megatron.core.datasets import gpt_dataset, indexed_dataset
    from megatron.core.datasets.utils import Split

    builder = indexed_dataset.IndexedDatasetBuilder(f"{folder}/d.bin", numpy.uint16)
    builder.add_document(torch.tensor([token for document in DOCUMENTS for token in document]), [13])
    builder.finalize(f"{folder}/d.idx")
    tokenizer = SimpleNamespace(pad=PAD, eod=END, eos=END, vocab_size=10, unique_identifiers="ours")
    off = dict.fromkeys(("reset_position_ids", "reset_attention_mask", "eod_mask_loss"), False)
    config = gpt_dataset.GPTDatasetConfig(
        random_seed=0,
        sequence_length=LENGTH,
        tokenizer=tokenizer,
        drop_last_partial_validation_sequence=False,
        **off | settings,
    )
    stored = indexed_dataset.IndexedDataset(f"{folder}/d")
    data = gpt_dataset.GPTDataset(stored, None, numpy.arange(1, dtype=numpy.int32), None, Split.valid, config)
    found = sorted((data[index] for index in range(len(data))), key=lambda sample: int(sample["tokens"][0]))
    return {
        key: torch.cat([each[key] for each in found]).tolist() for key in ("tokens", "labels", "loss_mask")
    }


STORED = [token for document in DOCUMENTS for token in document]


@pytest.mark.parametrize(
    "settings", [{}, {"inter_document_masking": True}, {"allow_ambiguous_pad_tokens": True}]
)
def test_a_stored_pad_token_is_read_and_only_real_padding_has_no_loss(tmp_path, settings):
    (found,) = on_ranks(lambda: samples(tmp_path, **settings))
    assert found["tokens"] == [*STORED, 0, 0, 0] and found["labels"] == [*STORED[1:], 0, 0, 0, 0]
    unasked = "allow_ambiguous_pad_tokens" not in settings
    assert found["loss_mask"] == [*(unasked or label != PAD for label in STORED[1:]), 0, 0, 0, 0]


def test_megatron_reads_a_stored_pad_token_as_0(tmp_path):
    (found,) = on_ranks(lambda: samples(tmp_path, partial(leave_out, "keep_stored_pad_tokens")))
    assert PAD not in found["tokens"]
