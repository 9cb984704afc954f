"""Each patch is needed: without it, its upstream fault shows. A failure here means that a patch can go."""

import ast
import inspect
import json
import re
from functools import partial
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests.support.layouts import DISTRIBUTED, MODELS, SP, TP, EngineTrainer, zero
from tests.support.patches import FOLDER, documented_patches, leave_out
from tests.support.ranks import ROOT, on_ranks

EXPERTS = f"{MODELS['MoE']} --expert-model-parallel-size 2"
PARTITIONED = "the state dict of ZeRO-3"  # a patch of one object, in training/zero/model.py

# The patch -> the ranks and flags that need it, and what the failure says.
NEEDED = {
    "count_one_device": (1, ("",), "CUDA"),
    "report_an_architecture": (2, (TP,), "get_device_arch_version"),
    "keep_tensors_on_the_cpu": (1, ("",), "NVIDIA|CUDA"),
    "share_the_generator": (1, ("",), "rng_state"),
    "ignore_streams": (1, ("",), "[sS]tream"),
    "skip_compilation": (1, ("",), "fail_on_recompile"),
    "skip_rotary_cache": (1, ("",), "_get_cached_emb"),
    "convert_expert_splits": (2, (EXPERTS,), "all_to_all|split"),
    "skip_helper_build": (1, ("",), "make|Failed to compile"),
    "pickle_tensors_as_zip": (2, ("--fp16 --initial-loss-scale 1024",), "Unpickl"),
    "allow_token_prediction_without_te": (1, (MODELS["MTP"],), "isinstance"),
    "allow_latent_attention_without_te": (1, (MODELS["latent"],), "TypeError: isinstance"),
    "allow_delta_net_without_fla": (1, (MODELS["delta net"],), "FLA is not installed"),
    "extend_torch_norms": (2, (SP,), "sequence parallel"),
    "create_sgd_state": (1, ("--optimizer sgd",), "init_state_fn"),
    "create_adamw_state": (1, (DISTRIBUTED,), r"len\(steps\) == 1"),
    "skip_deepspeed_shared_memory": (2, (zero(1),), "compiling deepspeed_shm_comm"),
    "allow_deepspeed_fp16": (1, (zero(1), "--fp16"), "fp16 is not supported"),
    PARTITIONED: (1, (zero(3),), "shape|size|ZeroDivisionError"),
}
HERE = "compat/test_patches.py"
LATENT = "training/checks/test_backend_flags.py", "test_latent_attention_on_two_tensor_ranks_follows_one"
FSDP2 = "training/parallel/test_fsdp.py", "test_fsdp2_needs_its_patches"
BACKENDS = "training/resume/test_backends.py", "test_a_move_fails_without_its_patch"
# The patches whose fault is not a plain run that fails -> the file and the test that show it.
OTHER_TESTS = {
    **dict.fromkeys(
        ("around_loading", "around_saving", "around_writing_the_config", "before_saving", "watching_reads"),
        ("training/resume/test_start.py", "test_megatron_has_no_callback_for_a_load_or_before_a_save"),
    ),
    "end_the_last_phase": ("training/resume/test_data_order.py", "test_phases_need_their_patch"),
    "key_indexes_by_content": (
        "training/resume/test_data_order.py",
        "test_a_shard_that_was_written_again_is_not_read_by_its_old_indexes",
    ),
    "check_the_first_step": (
        "training/resume/test_saving.py",
        "test_a_nan_in_the_first_step_of_a_launch_is_not_saved",
    ),
    "keep_the_tracked_checkpoint": (
        "training/resume/test_saving.py",
        "test_megatron_deletes_the_only_whole_non_persistent_checkpoint",
    ),
    "regroup_optimizer_state": ("training/parallel/test_resume.py", "test_the_experts_move_needs_its_patch"),
    "unpickling_with": (
        "training/resume/test_guard.py",
        "test_a_planted_object_is_refused_in_one_line_and_does_not_run",
    ),
    **dict.fromkeys(
        ("change_each_decoder_spec", "hook_into_bridge_checkpoints"),
        ("bridge/test_bridge.py", "test_bridge_alone_loses_the_edit"),
    ),
    "divide_fsdp2_gradients_by_tokens": (
        "training/parallel/test_losses.py",
        "test_fsdp2_divides_by_the_tokens",
    ),
    "keep_global_balancing_strength": (
        "training/parallel/test_losses.py",
        "test_megatron_weakens_the_global_balancing_loss",
    ),
    "keep_stored_pad_tokens": (
        "training/step/test_token_ids.py",
        "test_megatron_reads_a_stored_pad_token_as_0",
    ),
    "apply_qk_l2_norm": (HERE, "test_the_local_spec_omits_the_l2_norm"),
    "average_query_norm_gradient": LATENT,
    "compare_steps_as_numbers": ("training/te/test_cuda_graphs.py", "test_a_save_fails_without_its_patch"),
    "count_sink_gradient_once": (
        "training/te/test_features.py",
        "test_learnt_sinks_get_the_same_gradient_on_two_context_ranks_as_on_one",
    ),
    "without_unused_modelopt": ("training/checks/test_image.py", "test_megatron_does_not_import_modelopt"),
    **dict.fromkeys(("match_fsdp2_parameters", "restore_fsdp2_steps"), FSDP2),
    "find_emerging_optimizers": (HERE, "test_megatron_imports_a_module_that_emerging_optimizers_lacks"),
    "hide_gpu_libraries": (
        "compat/test_prepare.py",
        "test_with_no_gpu_megatron_never_imports_the_gpu_libraries",
    ),
    "install_engine": (HERE, "test_megatrons_loop_takes_no_optimizer_from_its_caller"),
    "keep_the_norms_gradient": ("gpu/test_megatron_compiled.py", "test_the_delta_nets_norm_has_a_gradient"),
    "move_after_cpu_initialization": (HERE, "test_a_model_initialised_on_the_cpu_is_sent_to_the_device"),
    "name_divergence": ("training/test_record.py", "test_megatron_has_no_error_of_its_own_for_a_nan"),
    "on_each_resume": ("training/resume/test_own_script.py", "test_megatron_alone_notices_no_other_edit"),
    "on_each_batch": (HERE, "test_megatron_has_no_callback_for_a_batch"),
    "on_each_validation": ("training/test_record.py", "test_every_validation_set_is_recorded"),
    "replace_trackers_by_rename": (
        "training/resume/test_faults.py",
        "test_without_the_tracker_patch_a_full_disk_loses_the_checkpoint",
    ),
    "restore_jit_script": (HERE, "test_torch_has_dropped_jit_script"),
    "sum_shared_key_gradient": LATENT,
    "translate_adam_state": BACKENDS,
    "translate_backend_keys": BACKENDS,
    "unpinned_without_accelerator": (
        "analysis/test_compressors.py",
        "test_awq_needs_its_patch_without_an_accelerator",
    ),
    "unshare_adamw_steps": (HERE, "test_a_resume_is_silently_wrong_with_a_shared_step"),
    "use_vocabulary_files": (HERE, "test_megatron_takes_the_hubs_vocabulary_over_the_files"),
}


def functions_in(path):
    return [node for node in ast.parse(path.read_bytes()).body if isinstance(node, ast.FunctionDef)]


def test_every_patch_gives_its_fault_and_has_a_test():
    public = {
        node.name for path in FOLDER.glob("*/*.py") for node in functions_in(path) if node.name[0] != "_"
    }
    assert public == documented_patches().keys(), 'a docstring lacks its paragraph "Upstream: ..."'
    assert public == {*NEEDED, *OTHER_TESTS} - {PARTITIONED}


@pytest.mark.parametrize("patch", OTHER_TESTS)
def test_the_test_that_is_named_for_a_patch_exists(patch):
    file, test = OTHER_TESTS[patch]
    assert test in [node.name for node in functions_in(ROOT / "tests" / file)]
    assert patch in (ROOT / "tests" / file).read_text()


@pytest.fixture
def train(tokens, tmp_path):
    return EngineTrainer(tokens, tmp_path)


def without(patch):
    """On a bare machine: with no compilers, so that what would cost minutes fails at once."""
    import deepspeed
    from deepspeed.ops.op_builder.builder import OpBuilder

    def refuse(builder, *args, **kwargs):
        raise SystemExit(f"compiling {builder.name}")

    OpBuilder.jit_load = refuse
    deepspeed.get_accelerator().is_fp16_supported = lambda: False  # as on most CPUs
    torch.compiler.set_stance("fail_on_recompile")
    if patch == PARTITIONED:
        import_module("megatron_ext.training.zero.model").patch = lambda *args, **kwargs: None
    elif patch:
        leave_out(patch)


def there_and_back(train, folder, ranks, flags, patch):
    """Two steps and a save, then two more from it. The outcome of the first launch to fail, or the last."""
    flags = "--dirgeo-site value-full --train-iters 4 --exit-interval 2 --save-interval 2", *flags
    for _ in range(2):
        job, _ = train.start(
            *flags, "--load", folder, "--save", folder, ranks=ranks, before=partial(without, patch)
        )
        if (outcome := job.wait()).failed:
            break
    return outcome


@pytest.fixture(scope="module")
def trained_with_all():
    return set()


@pytest.mark.slow
@pytest.mark.parametrize("patch", NEEDED)
def test_a_run_fails_without(train, tmp_path, trained_with_all, patch):
    ranks, flags, symptom = NEEDED[patch]
    if (run := f"{ranks} {flags}") not in trained_with_all:
        there_and_back(train, tmp_path / "with", ranks, flags, None).checked()
        trained_with_all.add(run)
    outcome = there_and_back(train, tmp_path / "without", ranks, flags, patch)
    assert outcome.failed
    assert re.search(symptom, outcome.log.rpartition("end of arguments")[2][-4000:]), outcome.log[-2000:]


@pytest.mark.slow
def test_a_resume_is_silently_wrong_with_a_shared_step(train, tmp_path):
    flags = "--dirgeo-site value-full", DISTRIBUTED
    whole = train(*flags, "--save-interval 3 --save", tmp_path / "saved").losses[3:]
    resume = *flags, "--ckpt-step 3 --load", tmp_path / "saved"
    assert train(*resume).losses == whole
    assert train(*resume, before=partial(without, "unshare_adamw_steps")).losses != pytest.approx(
        whole, abs=1e-4
    )


def test_flags_that_pickle_tensors_save_and_resume(train, tmp_path):
    flags = "--dirgeo-site value-full --data-parallel-random-init --hidden-dropout 0.1 --train-iters 3"
    whole = train(flags, "--save-interval 2 --save", tmp_path / "saved", ranks=2)
    resumed = train(flags, "--ckpt-fully-parallel-load --ckpt-step 2 --load", tmp_path / "saved", ranks=2)
    assert resumed.losses == whole.losses[2:]


@pytest.mark.slow
def test_a_model_initialised_on_the_cpu_is_sent_to_the_device(train):
    def report_moves(patch):
        without(patch)
        torch.nn.Module.cuda = lambda module, device: print(f"moved {type(module).__name__}") or module

    flags = "--dirgeo-site none --use-cpu-initialization --train-iters 1"
    assert "moved GPTModel" in train(flags, before=partial(report_moves, None)).log
    assert "moved" not in train(flags, before=partial(report_moves, "move_after_cpu_initialization")).log


@pytest.mark.slow
def test_the_local_spec_omits_the_l2_norm(train):
    def has_the_norm(context):
        return any(type(module).__name__ == "L2Norm" for module in context.model[0].modules())

    run = partial(train, "--dirgeo-site none --qk-l2-norm --train-iters 1", inspect=has_the_norm)
    assert run().values == [True]
    assert run(before=partial(leave_out, "apply_qk_l2_norm")).values == [False]


@pytest.mark.slow
def test_megatron_takes_the_hubs_vocabulary_over_the_files(tmp_path):
    (tmp_path / "v.json").write_text(json.dumps({"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}))
    (tmp_path / "m.txt").write_text("#version: 0.2\na b\n")

    def source_without_the_patch():
        from megatron.core.tokenizers.text.libraries import huggingface_tokenizer, megatron_hf_tokenizer

        asked = []
        huggingface_tokenizer.HuggingFaceTokenizer.__init__ = lambda _, name, *a, **k: asked.append(name)
        files = {"vocab_file": str(tmp_path / "v.json"), "merges_file": str(tmp_path / "m.txt")}
        megatron_hf_tokenizer.MegatronHFTokenizer("GPT2BPETokenizer", **files)
        return asked

    assert on_ranks(source_without_the_patch) == [["gpt2"]]

    from transformers import AutoTokenizer, GPT2Tokenizer

    GPT2Tokenizer({"x": 0, "<|endoftext|>": 1}, []).save_pretrained(tmp_path / "hub")
    files = {"vocab_file": str(tmp_path / "v.json"), "merges_file": str(tmp_path / "m.txt")}
    assert "ab" not in AutoTokenizer.from_pretrained(tmp_path / "hub", **files).get_vocab()


def test_megatron_imports_a_module_that_emerging_optimizers_lacks():
    (megatron,) = find_spec("megatron").submodule_search_locations
    assert (
        "emerging_optimizers.legacy_soap"
        in Path(megatron, "core/optimizer/emerging_optimizers.py").read_text()
    )
    folders = PathFinder.find_spec("emerging_optimizers").submodule_search_locations
    assert PathFinder.find_spec("soap", folders) and not PathFinder.find_spec("legacy_soap", folders)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="this torch is from before that")
def test_torch_has_dropped_jit_script():
    assert not hasattr(torch.jit, "script")


def test_megatrons_loop_takes_no_optimizer_from_its_caller():
    def parameters():
        from megatron.training import pretrain

        return list(inspect.signature(pretrain).parameters)

    (names,) = on_ranks(parameters)
    assert "callbacks" in names and not [name for name in names if re.search("optimizer|ddp", name)]


def test_megatron_has_no_callback_for_a_batch():
    def hooks():
        from megatron.training.callbacks import Callback

        return [name for name in vars(Callback) if name.startswith("on_")]

    (names,) = on_ranks(hooks)
    assert "on_train_step_end" in names and not [name for name in names if "batch" in name]
