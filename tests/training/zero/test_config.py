"""The JSON files and flags that DeepSpeed's users bring."""

import copy
import json
import os
import shlex
import sys

import pytest

from tests.support.layouts import EVERYTHING
from tests.support.ranks import ROOT, on_ranks
from tests.support.training import TINY

EXAMPLES = sorted((ROOT / "examples" / "deepspeed").glob("*.json"))

# Every kind of key that the launch scripts of Megatron-DeepSpeed write, with the tiny model's values.
MEGATRON_DEEPSPEED = """{
  "train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "steps_per_print": 10,
  "zero_optimization": {"stage": 1, "elastic_checkpoint": true, "overlap_comm": true},
  "gradient_clipping": 0.5, "prescale_gradients": false,
  "fp16": {"enabled": true, "loss_scale": 0, "loss_scale_window": 500, "hysteresis": 2,
           "consecutive_hysteresis": false, "min_loss_scale": 1, "initial_scale_power": 11},
  "bf16": {"enabled": false},
  "activation_checkpointing": {"partition_activations": false, "contiguous_memory_optimization": false},
  "curriculum_learning": {"enabled": false, "curriculum_type": "seqlen", "schedule_config": {"step": 8}},
  "flops_profiler": {"enabled": false, "profile_step": 1, "output_file": null},
  "wall_clock_breakdown": false
}"""
ALL_AUTO = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "sub_group_size": 1e9},
    "gradient_accumulation_steps": "auto",
    "train_batch_size": "auto",
}
CLEAN = '{\n"zero_optimization": {"stage": 2, "overlap_comm": true},\n"train_batch_size": 8\n}\n'
AS_SAVED = {
    "with a byte order mark": CLEAN.encode("utf-8-sig"),
    "by PowerShell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "with comments": CLEAN.replace("8\n", "8, // à revoir\n/* old */\n").encode("cp1252"),
    "with a comment key": CLEAN.replace("{\n", '{"_comment": "mine",\n'),
    "by a shell template": CLEAN.replace("8", '"8"').replace("2", '"2"').replace("true", '"True"'),
}


def stage(number=2, **settings):
    return {"zero_optimization": {"stage": number} | settings}


# What the message must hold -> the file, and the arguments that differ from the tiny model's.
REFUSED = {
    '"train_batch_size" is 16, but --global-batch-size makes it 8': ({"train_batch_size": 16}, {}),
    '"train_micro_batch_size_per_gpu" is 1': ({"train_micro_batch_size_per_gpu": 1}, {}),
    '"gradient_accumulation_steps" is 1': ({"gradient_accumulation_steps": 1}, {}),
    '"gradient_clipping" is 1, but --clip-grad makes it 0.5': ({"gradient_clipping": 1}, {}),
    '"bf16.enabled" is true, but the lack of --bf16': ({"bf16": {"enabled": True}}, {}),
    '"fp16.enabled" is false, but --fp16': ({"fp16": {"enabled": False}}, {"fp16": True}),
    '"fp16.hysteresis" is 1, but --hysteresis': (
        {"fp16": {"hysteresis": 1}},
        {"fp16": True, "hysteresis": 4},
    ),
    '"data_types.grad_accum_dtype" is "bf16", but the lack of --grad-reduce-in-bf16': (
        {"data_types": {"grad_accum_dtype": "bf16"}},
        {"bf16": True, "accumulate_allreduce_grads_in_fp32": True},
    ),
    '"optimizer.params.lr" is 0.1, but --lr': ({"optimizer": {"params": {"lr": 0.1}}}, {}),
    '"optimizer.type" is "Lamb"': ({"optimizer": {"type": "Lamb"}}, {}),
    '"scheduler" is not supported. Remove it. Use --lr': ({"scheduler": {"type": "WarmupLR"}}, {}),
    '"curriculum_learning" is not supported': ({"curriculum_learning": {"enabled": True}}, {}),
    '"bf16.bf16_optimizer_states" is not supported': ({"bf16": {"bf16_optimizer_states": True}}, {}),
    'Write "zero_optimization"': ({"zero_optimisation": {"stage": 3}}, {}),
    '"zero_optimization.stage" is 2, but --zero-stage makes it 1': (stage(), {"zero_stage": 1}),
    '"zero_optimization.stage" is 4': (stage(4), {}),
    '"zero_optimization" must be an object': ({"zero_optimization": True}, {}),
    '"zero_optimization.overlap_com" is not supported. Write "overlap_comm"': (stage(overlap_com=True), {}),
    '"zero_optimization.reduce_bucket_size" is refused by DeepSpeed': (stage(reduce_bucket_size=0), {}),
    '"comet" is not supported': ({"comet": {"enabled": True}}, {}),
    '"zero_optimization.offload_param.device" is "nvme"': (stage(3, offload_param={"device": "nvme"}), {}),
    '"zero_optimization.zero_quantized_weights" is not': (stage(3, zero_quantized_weights=True), {}),
    '"stage" is there twice': ('{"zero_optimization": {"stage": 1, "stage": 2}}', {}),
    "is not valid JSON": ('{"zero_optimization": {"stage": 1', {}),
    "must hold an object": ("", {}),
    "No such file": (None, {}),
    "--pipeline-model-parallel-size 2. Drop --deepspeed and pass --use-distributed-optimizer": (
        stage(1),
        {"pipeline_model_parallel_size": 2},
    ),
    "--use-distributed-optimizer. Drop it": (stage(), {"use_distributed_optimizer": True}),
    "--log-params-norm at stage 3": (stage(3), {"log_params_norm": True}),
}
ACCEPTED = {
    "clean": (CLEAN, {}),
    "Megatron-DeepSpeed": (MEGATRON_DEEPSPEED, {"fp16": True}),
    "all auto": (ALL_AUTO, {"bf16": True, "accumulate_allreduce_grads_in_fp32": True}),
    "old offload key": (stage(cpu_offload=True), {}),
    "stage by flag": ({"zero_optimization": {"stage": "auto"}}, {"zero_stage": 3}),
    "stage 0 in a pipeline": (stage(0), {"pipeline_model_parallel_size": 2}),
    **{name: (content, {}) for name, content in AS_SAVED.items()},
    **{path.name: (path.read_bytes(), {}) for path in EXAMPLES},
}


def plan_all(folder):
    from megatron_ext.compat import prepare_megatron

    prepare_megatron()
    from megatron.training.arguments import parse_args, validate_args

    from megatron_ext.errors import listed
    from megatron_ext.training.flags import add_flags
    from megatron_ext.training.rules.zero import zero_rules
    from megatron_ext.training.zero.config import plan_engine

    sys.argv = ["pretrain_gpt_dirgeo.py", *shlex.split(TINY), "--deepspeed"]
    validate_args(tiny := parse_args(add_flags))
    results = {}
    for index, (name, (content, changes)) in enumerate((ACCEPTED | REFUSED).items()):
        path, args = folder / f"{index}.json", copy.copy(tiny)
        if content is not None:
            content = json.dumps(content) if isinstance(content, dict) else content
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        vars(args).update(changes, deepspeed_config=str(path))
        refused = listed(zero_rules(args, run=object()))
        results[name] = refused or (plan_engine(args)[0], args.initial_loss_scale, args.loss_scale_window)
    return results


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    return on_ranks(lambda: plan_all(folder))[0]


@pytest.mark.parametrize("expected", REFUSED)
def test_a_refusal_names_the_key_or_flag_to_change(plans, expected):
    assert expected in plans[expected]


@pytest.mark.parametrize("name", AS_SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(plans, name):
    assert plans["clean"][0]["zero_optimization"] == {"stage": 2, "overlap_comm": True}
    assert plans[name] == plans["clean"]


def test_the_files_that_users_have_are_accepted(plans):
    assert len(EXAMPLES) >= 3
    assert [plans[name] for name in ACCEPTED if isinstance(plans[name], str)] == []
    assert plans["Megatron-DeepSpeed"][1:] == (2**11, 500)
    assert plans["all auto"][0]["bf16"] == {"enabled": True}
    assert plans["old offload key"][0]["zero_optimization"]["offload_optimizer"] == {"device": "cpu"}
    assert plans["stage by flag"][0]["zero_optimization"]["stage"] == 3
    assert plans["stage 0 in a pipeline"][0] is None


def without_a_launcher():
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]


def test_a_megatron_deepspeed_command_line_trains(train, tmp_path):
    (path := tmp_path / "ds config.json").write_text(MEGATRON_DEEPSPEED)
    flags = "--deepspeed --zero-stage=1 --no-pipeline-parallel --deepspeed-activation-checkpointing --fp16"
    flags += " --ds-sequence-parallel-size 1 --deepspeed_config"
    run = train(EVERYTHING, flags, path, before=without_a_launcher)
    assert "engine: DeepSpeed ZeRO-1" in run.log and "--no-pipeline-parallel has no effect" in run.log
    assert run.curves["loss-scale"][1] == 2**11 and run.losses[-1] < run.losses[0]


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_trains(train, example):
    run = train(EVERYTHING, "--bf16 --deepspeed --deepspeed_config", example)
    assert run.losses[-1] < run.losses[0]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--deepspeed", "needs --deepspeed_config"),
        ("--deepspeed_config zero.json", "does nothing without --deepspeed"),
        ("--checkpoint-activations --partition-activations", "Use --recompute-granularity full"),
    ],
)
def test_a_flag_that_would_be_ignored_is_refused(train, flags, expected):
    assert expected in train.refusal("--dirgeo-site none", flags)
