"""Run commands in vLLM's environment: on a CPU, on loopback, over the stand-in, and with no dirgeo."""

import json
import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
BIN = ROOT / ".venv-vllm/bin"
# Prompts are longer than a step's 24 tokens, so they are filled in chunks that end inside the cache's blocks.
ENGINE = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 64,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 24,
    "block_size": 32,
    "kv_cache_memory_bytes": 2**24,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}


def as_flags(options):
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        yield from [flag] if value is True else [flag, value if isinstance(value, str) else json.dumps(value)]


def variables(scratch, *import_path):
    """vLLM finds a plugin by a distribution's entry point, so this makes one in `scratch`."""
    (info := scratch / "plugin/stand_in-0.dist-info").mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: stand-in\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[vllm.general_plugins]\nstand_in = vllm_cpu_kernels:install\n")
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(
            map(str, [info.parent, Path(__file__).with_name("stand_in"), *import_path])
        ),
        "HF_MODULES_CACHE": str(scratch / "modules"),
        "VLLM_CACHE_ROOT": str(ROOT / ".venv-vllm/cache"),  # which saves a second import of vLLM
        "VLLM_DISABLE_COMPILE_CACHE": "1",
        **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE", "OMP_NUM_THREADS"), "1"),
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_PLUGINS": "stand_in",
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        # With no device listed, vLLM keeps Triton, whose interpreter runs the model runner's kernels.
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",
    }
