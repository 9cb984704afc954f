"""Flags from elsewhere are translated or refused together, and flags that do nothing are named."""

import shlex
import signal

import pytest

from tests.support.layouts import EngineTrainer, zero

EDIT = "--dirgeo-site value-full"


@pytest.fixture
def train(tokens, tmp_path):
    return EngineTrainer(tokens, tmp_path)


def test_a_translation_trains_what_the_modern_flags_do_and_says_so(train):
    old = "--normalization rmsnorm --num-key-value-heads=1 --rope-theta 50 --layernorm-epsilon 0.1"
    old += " --no-query-key-layer-scaling --checkpoint-num-layers 2 --checkpoint-activations --warmup 0.5"
    old += " --data-impl mmap"
    new = "--normalization RMSNorm --num-query-groups 1 --rotary-base 50 --norm-epsilon 0.1"
    new += " --lr-warmup-fraction 0.5"

    def recomputed(context):
        from megatron.training import get_args

        return get_args().recompute_granularity, get_args().recompute_num_layers

    run = train(EDIT, old, inspect=recomputed)
    assert run.losses == train(EDIT, new).losses and run.values == [("full", 2)]
    assert run.log.count("dirgeo: translated: ") == 7 and run.log.count(" has no effect: ") == 2


def test_one_message_has_every_flag_with_its_remedy(train):
    flags = "--train-tokens 5 --data-impl lazy --num-layer 2 --lr fast --lr-decay-style saw --exit-signal 99"
    lines = train.refusal(EDIT, flags, "--lazy-mpu-init --deepspeed").splitlines()
    assert len(lines) == 8
    remedies = (
        "--train-samples",
        "dirgeo preprocess",
        "--num-layers if",
        "--help",
        "cosine",
        "SIGTERM",
        "process groups",
    )
    for line, remedy in zip(lines, (*remedies, "--deepspeed_config"), strict=True):
        assert remedy in line


def test_a_wrong_number_of_values_joins_that_message(train):
    lines = train.refusal(EDIT, "--min-lr --swiglu maybe --seed 1 2").splitlines()
    assert [line.partition(". See")[0].rpartition(": ")[2] for line in lines] == [
        "expected one argument",
        "it takes no further value, such as maybe",
        "it takes no further value, such as 2",
    ]


def test_flags_that_do_nothing_are_named_and_the_others_are_not(train):
    idle = "--fp8-amax-history-len 5 --use-flash-attn --profile-step-start 2 --inference-max-requests 3"
    run, plain = train(EDIT, idle), train(EDIT, "--profile")
    named = [line for line in run.log.splitlines() if line.startswith("dirgeo: WARNING: ignored:")]
    flags = {word for line in named for word in line.partition("(")[0].split() if word.startswith("--")}
    assert flags == {word for word in idle.split() if word.startswith("--")}
    assert run.losses == plain.losses
    assert "ignored:" not in plain.log and "no --profile" in plain.log


def test_a_flag_that_asks_for_another_model_or_optimization_in_vain_is_refused(train):
    idle = "--rampup-batch-size 2 2 8 --openai-gelu --moe-aux-loss-coeff 1 --muon-momentum 0.5 --img-h 3"
    idle += " --apply-residual-connection-post-layernorm --reset-position-ids --mscale 2 --hysteresis 5"
    named = [line.split()[0] for line in train.refusal(EDIT, idle).removeprefix("dirgeo: ").splitlines()]
    assert named == [word for word in idle.split() if word.startswith("--")]


def test_such_a_flag_is_refused_at_its_default_value_too(train):
    idle = "--num-query-groups 1 --rotary-base 10000 --moe-router-topk 2"
    others = "--no-group-query-attention --position-embedding-type learned_absolute --moe-aux-loss-coeff 0"
    named = [x.split()[0] for x in train.refusal(EDIT, idle, others).removeprefix("dirgeo: ").splitlines()]
    assert sorted(named) == sorted(idle.split()[::2])


def test_ctrl_c_ends_a_launch_with_one_line(train):
    def interrupt_the_first_step():
        from megatron.training import training

        training.train_step = lambda *_, **__: signal.default_int_handler(signal.SIGINT, None)

    assert train.refusal(EDIT, before=interrupt_the_first_step).strip() == "dirgeo: interrupted"


def test_megatrons_own_objection_while_it_builds_the_model_is_one_line(train):
    assert "mtp_hsm=True requires" in train.refusal(EDIT, "--mtp-hsm --mtp-num-layers 1")


# The flags of public launch scripts. Sizes and paths are left to the tiny model, and parallel sizes cut to 2.
SCHEDULE = "--lr-decay-style cosine --min-lr 1e-5 --weight-decay 0.1 --clip-grad 1.0 --split 900,50,50"
SCHEDULE += " --eval-iters 1 --eval-interval 3 --save-interval 3 --save {run} --load {run}"
ADAM = "--adam-beta1 0.9 --adam-beta2 0.95"
SCRIPTS = {
    "Megatron-DeepSpeed, examples_deepspeed/pretrain_llama2_distributed.sh": (
        f"""{SCHEDULE} {ADAM} --pipeline-model-parallel-size 2 --data-impl mmap --distributed-backend nccl
        --lr-warmup-iters 2 --optimizer adam --bf16 --no-query-key-layer-scaling
        --use-rotary-position-embeddings --untie-embeddings-and-output-weights --swiglu
        --normalization rmsnorm --disable-bias-linear --num-key-value-heads 2 --zero-stage=0""",
        zero(0),
        {},
    ),
    "Megatron-DeepSpeed as BigScience ran it, train/tr11-176B-ml/tr11-176B-ml.slurm": (
        f"""{SCHEDULE} {ADAM} --tensor-model-parallel-size 2
        --pp-partition-method 'type:transformer|embedding' --rampup-batch-size 4 2 16
        --init-method-std 0.0048 --embed-layernorm --bf16 --seed 42 --position-embedding-type alibi
        --checkpoint-activations --abort-on-unmet-fused-kernel-constraints --kill-switch-path stop
        --pad-vocab-size-to 128 --adam-eps 1e-8 --exit-duration-in-mins 5990 --tensorboard-queue-size 5
        --log-timers-to-tensorboard --log-batch-size-to-tensorboard --log-validation-ppl-to-tensorboard
        --train-weighted-split-paths-path a --valid-weighted-split-paths-path b --valid-num-workers 0
        --data-impl mmap --distributed-backend nccl --zero-stage 0 --deepspeed-activation-checkpointing""",
        zero(0),
        {
            "--embed-layernorm": "",
            "--rampup-batch-size 4 2 16": "",
            "--position-embedding-type alibi": "--position-embedding-type rope",
            "--kill-switch-path stop": "--exit-signal-handler",
            "--train-weighted-split-paths-path a": "",
            "--valid-weighted-split-paths-path b": "",
        },
    ),
    "Megatron-LM of 2021, examples/pretrain_gpt_distributed.sh": (
        f"""{SCHEDULE} --lr-decay-iters 4 --data-impl mmap --distributed-backend nccl
        --lr-warmup-fraction .01 --checkpoint-activations --fp16""",
        "",
        {},
    ),
    "Megatron-LM, examples/gpt3/train_gpt3_175b_distributed.sh": (
        f"""{SCHEDULE} {ADAM} --attention-backend auto --rampup-batch-size 4 2 16 --init-method-std 0.006
        --fp16 --lr-warmup-fraction .001 --lr-decay-iters 5 --tensor-model-parallel-size 2""",
        "",
        {"--rampup-batch-size 4 2 16": ""},
    ),
    "Megatron-LM, examples/mixtral/train_mixtral_8x7b_distributed.sh": (
        f"""{SCHEDULE} --use-mcore-models --disable-bias-linear --normalization RMSNorm --swiglu
        --untie-embeddings-and-output-weights --no-masked-softmax-fusion --no-position-embedding
        --rotary-base 1000000 --num-experts 2 --moe-router-topk 2
        --moe-router-load-balancing-type aux_loss --moe-aux-loss-coeff 1e-2
        --moe-token-dispatcher-type alltoall --overlap-param-gather --overlap-grad-reduce
        --expert-model-parallel-size 2 --use-distributed-optimizer --sequence-parallel --no-load-optim
        --no-load-rng""",
        "",
        {},
    ),
    "Megatron-LM, examples/llama/train_llama3_8b_h100_fp8.sh": (
        f"""{SCHEDULE} {ADAM} --use-mcore-models --kv-channels 16 --rotary-base 1000000
        --rotary-percent 1.0 --swiglu --normalization RMSNorm --attention-backend fused
        --apply-layernorm-1p --untie-embeddings-and-output-weights --disable-bias-linear
        --decoupled-lr 5.0e-4 --decoupled-min-lr 4.5e-5 --bf16 --grad-reduce-in-bf16
        --cross-entropy-loss-fusion --calculate-per-token-loss --manual-gc --empty-unused-memory-level 1
        --exit-duration-in-mins 235 --fp8-format hybrid --fp8-amax-history-len 1024
        --fp8-amax-compute-algo max --fp8-param-gather --context-parallel-size 1 --sequence-parallel
        --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather
        --no-create-attention-mask-in-dataloader --no-mmap-bin-files --log-throughput --profile
        --profile-step-start 4 --profile-step-end 6 --ckpt-format torch_dist""",
        "",
        {"--fp8-format hybrid": "", "--fp8-param-gather": ""},  # for Transformer Engine on a GPU
    ),
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_public_script_trains_at_once_or_after_one_message(train, tmp_path, script):
    flags, engine, changes = SCRIPTS[script]
    flags = flags.format(run=shlex.quote(str(tmp_path / "run")))
    if changes:
        message = train.refusal(EDIT, flags, engine, ranks=2)
        for old, new in changes.items():
            assert old.split()[0] in message
            flags = flags.replace(old, new)
    assert "iteration        6/" in train(EDIT, flags, engine, ranks=2).log
