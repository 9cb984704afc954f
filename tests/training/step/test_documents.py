"""Masked documents under context parallelism train as they do on one rank without Transformer Engine."""

from types import SimpleNamespace

import pytest

from tests.support.comparisons import EVERY_EXPERT, LIMITS, STEPS, distance
from tests.support.layouts import INTERLEAVED, PP, SP
from tests.support.on_te.releases import CI_RELEASE, OLDEST
from tests.support.ranks import on_ranks

RUN = (
    f"--dirgeo-site value-full --dataloader-inter-document-masking --calculate-per-token-loss --bf16 {STEPS} "
)
CP = "--context-parallel-size 2"
slow = pytest.mark.slow


def test_padding_follows_each_document_and_has_no_loss():
    def pad():
        import torch

        from megatron_ext.training.step.documents import PER_TOKEN, pad_documents

        batch = dict.fromkeys(PER_TOKEN, torch.arange(1, 9)[None]) | {"labels": None}
        batch["cu_seqlens"] = torch.tensor([[0, 1, 5, 8]], dtype=torch.int32)
        config = SimpleNamespace(
            context_parallel_size=2, tensor_model_parallel_size=2, sequence_parallel=True, fp8=None, fp4=None
        )
        return {key: x if x is None else x.tolist() for key, x in pad_documents(batch, config).items()}

    (batch,) = on_ranks(pad)
    tokens = [1, 0, 0, 0, 2, 3, 4, 5, 6, 7, 8, 0, 0, 0, 0, 0]
    assert batch["tokens"] == batch["loss_mask"] == [tokens] and batch["labels"] is None
    assert batch["padding_mask"] == [[token == 0 for token in tokens]]
    assert (batch["cu_seqlens_padded"], batch["max_seqlen"]) == ([[0, 4, 8, 16]], 8)


@pytest.mark.parametrize(
    ("model", "flags", "ranks", "te"),
    [
        ("GPT", "--cp-comm-type allgather", 2, CI_RELEASE),
        pytest.param("GPT-2", "--cp-comm-type p2p", 2, OLDEST, marks=slow),
        pytest.param("MTP", "--cp-comm-type a2a", 2, CI_RELEASE, marks=slow),
        pytest.param("Llama", SP, 4, CI_RELEASE, marks=slow),
        pytest.param("four layers", INTERLEAVED, 4, CI_RELEASE, marks=slow),
        pytest.param("MoE", "--expert-model-parallel-size 2", 2, CI_RELEASE, marks=slow),
        pytest.param("MoE", f"{SP} {PP} --expert-tensor-parallel-size 1", 8, CI_RELEASE, marks=slow),
    ],
    ids=["all-gather", "p2p", "a2a, MTP", "SP", "interleaved", "EP", "experts, SP x PP"],
)
def test_context_ranks_follow_one_rank(ten_steps, model, flags, ranks, te):
    run = f"{RUN} {EVERY_EXPERT}" if model == "MoE" else RUN
    reference = ten_steps.one_rank(model, run)
    result = ten_steps(model, run, CP, flags, ranks=ranks, te=te)
    found = distance(result, reference)
    assert found.within(LIMITS["bf16"]), found


@slow
def test_the_comparison_sees_a_cut_by_sequence(ten_steps):
    def as_megatron_cuts():
        from megatron_ext.compat import prepare_megatron

        prepare_megatron()
        from megatron_ext.training.step import batch

        cut = batch.get_batch_on_this_cp_rank
        batch.get_batch_on_this_cp_rank = lambda *a, **k: cut(*a, **k, use_per_sequence_balancing=True)

    result = ten_steps("GPT", RUN, CP, ranks=2, te=CI_RELEASE, before=as_megatron_cuts)
    assert not distance(result, ten_steps.one_rank("GPT", RUN)).within(LIMITS["bf16"])
