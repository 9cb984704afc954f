"""Packed sequences and context parallelism pass through the script."""

import json
import random

import pytest

from tests.support.layouts import EVERYTHING, PP, SP, differences, zero

PACKED = "--dataloader-inter-document-masking"
slow = pytest.mark.slow


def test_packed_documents_train_as_under_a_dense_document_mask(ten_steps):
    packed = ten_steps.one_rank("GPT", EVERYTHING, PACKED)
    packed.assert_follows(ten_steps("GPT", EVERYTHING, "--reset-attention-mask --reset-position-ids"))
    assert abs(packed.losses[0] - ten_steps.one_rank("GPT", EVERYTHING).losses[0]) > 1e-3


@pytest.mark.parametrize(
    ("model", "ranks", "layout"),
    [
        pytest.param("GPT", 2, (SP,), marks=slow),
        # The middle stages need the documents' bounds, and no tokens.
        pytest.param("four layers", 4, ("--pipeline-model-parallel-size 4",), marks=slow),
        pytest.param("untied MTP", 4, (SP, PP), marks=slow),
        pytest.param("GPT", 2, (zero(2),), marks=slow),
    ],
    ids=["TP 2 + SP", "PP 4", "MTP, TP 2 + SP x PP 2", "ZeRO-2"],
)
def test_packed_documents_follow_one_rank(ten_steps, model, ranks, layout):
    reference = ten_steps.one_rank(model, EVERYTHING, PACKED)
    result = ten_steps(model, EVERYTHING, PACKED, *layout, ranks=ranks)
    result.assert_follows(reference)
    assert differences(result, reference)[2] < 1e-4


@slow
def test_multi_token_prediction_adds_its_loss_to_the_gradient(ten_steps):
    trained = ten_steps.one_rank("MTP", EVERYTHING)
    ignored = ten_steps("MTP", EVERYTHING, "--mtp-loss-scaling-factor 0 --train-iters 1")
    assert len(trained.curves["mtp_1 loss"]) == 10
    assert ignored.losses[0] == trained.losses[0]
    assert ignored.grad_norms[0] != pytest.approx(trained.grad_norms[0], rel=1e-3)


def test_a_model_that_would_crash_at_its_first_save_is_refused(train, tmp_path):
    flags = "--dirgeo-site none --mtp-num-layers 1 --save-interval 1 --save", tmp_path / "saved"
    assert "--untie-embeddings-and-output-weights" in train.refusal(*flags, PP, ranks=2)


def without_the_transformer_engine_checks():
    """Both features are refused without it, although the cutting of batches does not use it."""
    from megatron_ext.compat import prepare_megatron

    prepare_megatron()
    from megatron.core.transformer import transformer_config

    from megatron_ext.training import rules

    rules.backend_rules = lambda args: ()
    version_check = transformer_config.is_te_min_version
    transformer_config.is_te_min_version = lambda v, *args: v == "2.9.0" or version_check(v, *args)


@slow
def test_the_packing_scheduler_follows_one_rank(ten_steps, tmp_path):
    generator, path = random.Random(0), tmp_path / "documents.jsonl"
    texts = (" ".join(map(str, generator.choices(range(90), k=generator.randint(3, 15)))) for _ in range(120))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    flags = (
        "GPT",
        EVERYTHING,
        "--use-varlen-dataset --calculate-per-token-loss --max-seqlen-per-dp-cp-rank 32 --micro-batch-size 1",
        "--data-path",
        path,
    )
    reference = ten_steps(*flags, before=without_the_transformer_engine_checks)
    for layout, ranks in (((SP, PP), 4), ((zero(2),), 2)):
        result = ten_steps(*flags, *layout, ranks=ranks, before=without_the_transformer_engine_checks)
        result.assert_follows(reference)


def first_batch_without_a_model():
    """Context-parallel attention is Transformer Engine's, so stop where the model would be built."""
    without_the_transformer_engine_checks()
    import sys

    import torch
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.training import training

    from megatron_ext.training.checks import preflight
    from megatron_ext.training.step.batch import next_batch

    def cut(*args, **kwargs):
        tokens = torch.arange(32).view(2, 16)
        sample = {
            "tokens": tokens,
            "labels": tokens + 1,
            "position_ids": tokens % 16,
            "loss_mask": tokens / 2,
        }
        batch = next_batch(iter([sample]), None, ProcessGroupCollection.use_mpu_process_groups())
        assert batch.labels.equal(batch.tokens + 1) and batch.loss_mask.equal(batch.tokens / 2)
        assert batch.position_ids.equal(batch.tokens % 16)
        print(f"rank {torch.distributed.get_rank()} has {batch.tokens[1].tolist()}")
        torch.distributed.barrier()
        sys.exit()

    training.setup_model_and_optimizer = cut
    preflight.compare_with_reference = lambda *args: None  # it would find that this attention is wrong


@slow
def test_context_ranks_get_an_early_and_a_late_quarter_of_each_sequence(train):
    flags = "--dirgeo-site value-full --context-parallel-size 2 --tensor-model-parallel-size 2"
    log = train(flags, ranks=4, before=first_batch_without_a_model).log
    outer, inner = [*range(16, 20), *range(28, 32)], [*range(20, 28)]
    for rank, tokens in enumerate([outer, outer, inner, inner]):
        assert f"rank {rank} has {tokens}" in log


@pytest.mark.parametrize("flags", ["--use-varlen-dataset", "--sequence-packing-scheduler dp_balanced"])
def test_the_packing_scheduler_is_refused_without_transformer_engine(train, flags):
    assert f"{flags.split()[0]} needs Transformer Engine" in train.refusal("--dirgeo-site none", flags)
