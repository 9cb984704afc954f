"""Each patch is needed: a run that trains with it fails, or goes wrong, without it."""

import importlib
import re
from functools import partial
from pathlib import Path

import pytest

from megatron_ext import compat
from tests.support.layouts import DISTRIBUTED, MODELS, SP, TP, EngineTrainer, zero
from tests.support.ranks import on_ranks

EXPERTS = f"{MODELS['MoE']} --expert-model-parallel-size 2"
PARTITIONED = "training.zero.model.patch"

# The patch -> the ranks and flags that need it, and what the failure says.
NEEDED = {
    "without_gpu.cuda_calls._one_device": (1, ("",), "CUDA"),
    "without_gpu.cuda_calls._no_architecture_rules": (2, (TP,), "get_device_arch_version"),
    "without_gpu.cuda_calls._tensors_stay_on_the_cpu": (1, ("",), "NVIDIA|CUDA"),
    "without_gpu.cuda_calls._one_generator": (1, ("",), "rng_state"),
    "without_gpu.cuda_calls._no_streams": (1, ("",), "[sS]tream"),
    "without_gpu.cuda_calls._no_compilation": (1, ("",), "fail_on_recompile"),
    "without_gpu.cuda_calls._uncached_rotary_embedding": (1, ("",), "_get_cached_emb"),
    "without_gpu.cuda_calls._expert_splits_as_numpy": (2, (EXPERTS,), "all_to_all|split"),
    "always.dataset_helpers.install": (1, ("",), "make|Failed to compile"),
    "always.tensor_pickles.install": (2, ("--fp16 --initial-loss-scale 1024",), "Unpickl"),
    "without_te.token_prediction.install": (1, (MODELS["MTP"],), "isinstance"),
    "always.torch_norm.install": (2, (SP,), "sequence parallel"),
    "without_te.torch_adamw._create_state_before_loading": (1, (DISTRIBUTED,), r"len\(steps\) == 1"),
    "under_zero._no_shared_memory_op": (2, (zero(1),), "compiling deepspeed_shm_comm"),
    "under_zero._fp16_on_any_cpu": (1, (zero(1), "--fp16"), "fp16 is not supported"),
    PARTITIONED: (1, (zero(3),), "shape|size|ZeroDivisionError"),
}
SILENT = "without_te.torch_adamw._unshare_loaded_step"
# Patches that a plain run does not need -> the file with their test.
ELSEWHERE = {
    "always.adam_steps": "training/resume/test_backends.py",
    "always.backend_keys": "training/resume/test_backends.py",
    "always.cpu_initialization": "compat/test_patches.py",
    "always.latent_gradients": "training/checks/test_backend_flags.py",
    "always.qk_l2_norm": "training/checks/test_backend_flags.py",
    "always.sgd_state": "training/resume/test_optimizers.py",
    "always.vocabulary_files": "training/checks/test_data.py",
    "muon": "training/resume/test_optimizers.py",
    "always.trackers": "training/resume/test_faults.py",
    "without_gpu.gpu_libraries": "compat/test_prepare.py",
    "without_gpu.pinned_memory": "analysis/test_compressors.py",
    "without_te.latent_attention": "training/test_pretrain.py",
}


@pytest.fixture
def train(tokens, tmp_path):
    return EngineTrainer(tokens, tmp_path)


def without(patch):
    """On a bare machine: with no compilers, so that what would cost minutes fails at once."""
    import deepspeed
    import torch
    from deepspeed.ops.op_builder.builder import OpBuilder

    def refuse(builder, *args, **kwargs):
        raise SystemExit(f"compiling {builder.name}")

    OpBuilder.jit_load = refuse
    deepspeed.get_accelerator().is_fp16_supported = lambda: False  # as on most CPUs
    torch.compiler.set_stance("fail_on_recompile")
    if patch == PARTITIONED:
        compat.prepare_megatron()
        importlib.import_module("megatron_ext.training.zero.model").patch = lambda *args, **kwargs: None
    elif patch:
        module_name, _, name = patch.rpartition(".")
        module = importlib.import_module(f"megatron_ext.compat.{module_name}")
        if hasattr(module, "PATCHES"):
            module.PATCHES.remove(getattr(module, name))
        elif name.startswith("_") and module_name.endswith("adamw"):
            setattr(module, name, lambda original, *args: original(*args))
        else:
            setattr(module, name, lambda *args: None)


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
    assert train(*resume, before=partial(without, SILENT)).losses != pytest.approx(whole, abs=1e-4)


def test_flags_that_pickle_tensors_save_and_resume(train, tmp_path):
    flags = "--dirgeo-site value-full --data-parallel-random-init --hidden-dropout 0.1 --train-iters 3"
    whole = train(flags, "--save-interval 2 --save", tmp_path / "saved", ranks=2)
    resumed = train(flags, "--ckpt-fully-parallel-load --ckpt-step 2 --load", tmp_path / "saved", ranks=2)
    assert resumed.losses == whole.losses[2:]


@pytest.mark.slow
def test_a_model_initialised_on_the_cpu_is_sent_to_the_device(train):
    def report_moves(patch):
        import torch

        without(patch)
        torch.nn.Module.cuda = lambda module, device: print(f"moved {type(module).__name__}") or module

    flags = "--dirgeo-site none --use-cpu-initialization --train-iters 1"
    assert "moved GPTModel" in train(flags, before=partial(report_moves, None)).log
    assert "moved" not in train(flags, before=partial(report_moves, "always.cpu_initialization.install")).log


def test_no_patch_lacks_a_case():
    def names():
        from megatron_ext.compat.without_gpu import cuda_calls

        return {f"without_gpu.cuda_calls.{patch.__name__}" for patch in cuda_calls.PATCHES}

    assert on_ranks(names)[0] <= NEEDED.keys()
    folder = Path(compat.__file__).parent
    modules = {".".join(path.relative_to(folder).with_suffix("").parts) for path in folder.rglob("[a-z]*.py")}
    cases = {*ELSEWHERE, *(patch.rpartition(".")[0] for patch in NEEDED if patch != PARTITIONED)}
    assert modules - {"patching", "private_names"} == cases
