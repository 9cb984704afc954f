"""Memory and time of an export and of its import, for synthetic bfloat16 checkpoints of growing depth.

The dense model is Llama 3.2 1B at several depths, and is not verified. Its embedding is one large tensor, the
hardest case for streaming. The deepest needs 14 GB of scratch disk. With --experts the model is a Mixtral of
64 experts and 100 million parameters per layer, and is verified. This runs on Linux only.
"""

import argparse
import multiprocessing
import shutil
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import asdict, astuple, dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import psutil
import torch

from megatron_ext import Edit
from megatron_ext.checkpoints.record import ARGUMENT
from megatron_ext.cli.shared import console
from megatron_ext.convert import Verifier, export_checkpoint, import_model
from megatron_ext.convert.megatron.keys import place_to_write
from megatron_ext.convert.megatron.shard_writer import ShardWriter
from megatron_ext.families import llama, mixtral
from megatron_ext.families.common.architecture import Architecture
from megatron_ext.matching.megatron_flags.write import arguments_for

from .memory import peak_resident_mib, sampling_allocated_mib


@dataclass(frozen=True)
class Run:
    direction: str
    parameters: int
    model_mib: int
    idle_mib: int
    added_mib: int
    allocated_mib: int
    """What was added, less the pages of mapped files, which the kernel takes back when it needs them."""
    worker_mib: int
    """The peak of the process that runs Megatron, its imports included."""
    cpu_seconds: float
    seconds: float
    copy_seconds: float
    """Of a plain copy of the same folder."""


def write_checkpoint(folder: Path, layers: int, experts: bool) -> None:
    model = Architecture(
        num_layers=layers,
        hidden_size=2048,
        num_attention_heads=32,
        num_query_groups=8,
        kv_channels=64,
        ffn_hidden_size=8192,
        max_position_embeddings=8192,
        vocab_size=128256,
        layernorm_epsilon=1e-5,
        normalization="RMSNorm",
        position_embedding_type="rope",
        activation="silu",
        gated_linear_unit=True,
        tied_embeddings=True,
        rotary_base=500000,
    )
    if experts:
        sizes: dict[str, Any] = {
            "hidden_size": 1024,
            "num_attention_heads": 16,
            "vocab_size": 32000,
            "moe_ffn_hidden_size": 512,
        }
        model = replace(model, num_experts=64, moe_router_topk=8, moe_layers=tuple(range(layers)), **sizes)
    folder.mkdir()
    writer = ShardWriter(folder)
    noise = 0.02 * torch.randn(model.vocab_size * model.hidden_size + 2**20, dtype=torch.bfloat16)
    for weight in (mixtral if experts else llama).FAMILY.weights(model):
        start = int(torch.randint(2**20, ()))
        values = noise[start : start + prod(weight.shape)].view(weight.shape)
        writer.add_tensor(place_to_write(model, weight), values + 1 if weight.is_norm else values)
    record = {ARGUMENT: Edit("value-full").to_dict()}
    tokenizer = {"tokenizer_type": "NullTokenizer", "null_tokenizer_eod_id": 0}
    writer.finish({"args": Namespace(**arguments_for(model), **record, **tokenizer)})


def measure(direction: str, source: Path, out: Path, verify: bool) -> Run:
    """Measure in a new process, which is idle once it has done this module's imports."""
    process = psutil.Process()
    idle = process.memory_info().rss // 2**20
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    cpu, wall = time.process_time(), time.monotonic()
    with sampling_allocated_mib() as allocated, Verifier() if verify else nullcontext(False) as verifier:
        convert = export_checkpoint if direction == "export" else import_model
        parameters = convert(source, out, verify=verifier).parameters
        worker = sum(peak_resident_mib(child.pid) for child in process.children())
    cpu, wall = time.process_time() - cpu, time.monotonic() - wall
    added = peak_resident_mib(process.pid) - idle
    memory = 2 * parameters // 2**20, idle, added, max(allocated), worker
    return Run(direction, parameters, *memory, cpu, wall, seconds_to_copy(source))


def seconds_to_copy(folder: Path) -> float:
    with tempfile.TemporaryDirectory(dir=folder.parent) as copy:
        began = time.monotonic()
        shutil.copytree(folder, copy, dirs_exist_ok=True)
        return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", help="default: 4 16 32, or 2 4 16 with --experts")
    parser.add_argument("--experts", action="store_true", help="convert and verify a mixture of experts")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    args = parser.parse_args()
    runs = []
    for layers in args.layers or ([2, 4, 16] if args.experts else [4, 16, 32]):
        console.note(f"Writing, exporting and importing {layers} layers")
        with tempfile.TemporaryDirectory() as scratch:
            write_checkpoint(source := Path(scratch, "checkpoint"), layers, args.experts)
            for direction in "export", "import":
                out = Path(scratch, direction)
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                    runs.append(fresh.submit(measure, direction, source, out, args.experts).result())
                shutil.rmtree(source)
                source = out
    if args.json:
        console.print_json([asdict(run) for run in runs])
    else:
        columns = [
            "direction",
            "parameters",
            "model, MiB",
            "idle, MiB",
            "added, MiB",
            "allocated, MiB",
            "worker, MiB",
            "CPU seconds",
            "seconds",
            "a copy's seconds",
        ]
        rows = ([run.direction, *(f"{round(value, 1):,}" for value in astuple(run)[1:])] for run in runs)
        console.print_table(columns, rows)


if __name__ == "__main__":
    main()
