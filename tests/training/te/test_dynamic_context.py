"""Context parallelism whose size changes with each micro-batch, on the stand-in for Transformer Engine."""

import json
import random

import pytest

from tests.support.comparisons import EDITS, LIMITS, distance
from tests.support.on_te.releases import CI_RELEASE


def count_context_sizes():
    from megatron_ext.compat import prepare_megatron

    prepare_megatron()
    from megatron.core.extensions.transformer_engine import TEDotProductAttention

    forward, TEDotProductAttention.sizes = TEDotProductAttention.forward, set()

    def counting(module, *args, packed_seq_params, **kwargs):
        module.sizes.add(int(packed_seq_params.local_cp_size))
        return forward(module, *args, packed_seq_params=packed_seq_params, **kwargs)

    TEDotProductAttention.forward = counting


def context_sizes(context):
    from megatron.core.extensions.transformer_engine import TEDotProductAttention

    return TEDotProductAttention.sizes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "comm_type"), [("value-full", "p2p"), ("exclude-self", "p2p"), ("exclude-self, joint", "a2a")]
)
def test_it_follows_one_rank(ten_steps, tmp_path, edit, comm_type):
    generator, path = random.Random(0), tmp_path / "documents.jsonl"
    texts = (" ".join(map(str, generator.choices(range(90), k=generator.randint(3, 15)))) for _ in range(400))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    flags = (
        *("GPT", EDITS[edit], "--train-iters 4 --dirgeo-log-interval 0 --bf16"),
        "--micro-batch-size 1 --global-batch-size 32 --dataloader-type single",
        *("--use-varlen-dataset --calculate-per-token-loss --data-path", path),
    )
    reference = ten_steps(*flags, "--max-seqlen-per-dp-cp-rank 32", te=CI_RELEASE)
    dynamic = f"--dynamic-context-parallel --max-seqlen-per-dp-cp-rank 8 --cp-comm-type {comm_type}"
    result = ten_steps(
        *flags, dynamic, te=CI_RELEASE, ranks=2, before=count_context_sizes, inspect=context_sizes
    )
    assert result.values[0] == {1, 2}
    assert distance(result, reference).within(LIMITS["bf16"]), distance(result, reference)
