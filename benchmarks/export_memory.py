"""Memory and time of an export without verification, for synthetic checkpoints of growing size.

The model is Llama 3.2 1B in bfloat16, with more layers for the larger sizes. Its embedding is a fifth of it,
the hardest case for streaming. The largest needs 17 GB of scratch disk. Linux only.
"""

import argparse
import multiprocessing
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil
import torch

from megatron_ext.cli.shared import console
from megatron_ext.convert import export_checkpoint
from megatron_ext.convert.megatron.flags import arguments_for
from megatron_ext.convert.megatron.keys import place_to_write
from megatron_ext.convert.megatron.shard_writer import ShardWriter
from megatron_ext.families import llama
from megatron_ext.families.common.architecture import Architecture

from .memory import peak_resident_mib


@dataclass(frozen=True)
class Run:
    parameters: int
    model_mib: int
    idle_mib: int
    added_mib: int
    cpu_seconds: float
    seconds: float


def write_checkpoint(folder: Path, layers: int) -> None:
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
    folder.mkdir()
    writer = ShardWriter(folder)
    for weight in llama.FAMILY.weights(model):
        row = torch.randn(weight.shape[-1], dtype=torch.bfloat16)
        writer.add_tensor(place_to_write(model, weight), row.expand(weight.shape))
    writer.finish({"args": Namespace(**arguments_for(model), tokenizer_type="NullTokenizer")})


def measure(checkpoint: Path, out: Path) -> Run:
    """Runs in a new process, which is idle once it has done this module's imports."""
    process = psutil.Process()
    idle = process.memory_info().rss // 2**20
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    cpu, wall = time.process_time(), time.monotonic()
    parameters = export_checkpoint(checkpoint, out, verify=False).parameters
    cpu, wall = time.process_time() - cpu, time.monotonic() - wall
    return Run(parameters, 2 * parameters // 2**20, idle, peak_resident_mib(process.pid) - idle, cpu, wall)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[16, 32, 64])
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    args = parser.parse_args()
    runs = []
    for layers in args.layers:
        console.note(f"Writing and exporting {layers} layers")
        with (
            tempfile.TemporaryDirectory() as scratch,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh,
        ):
            write_checkpoint(checkpoint := Path(scratch, "checkpoint"), layers)
            runs.append(fresh.submit(measure, checkpoint, Path(scratch, "export")).result())
    if args.json:
        console.print_json([asdict(run) for run in runs])
    else:
        columns = ["parameters", "model, MiB", "idle, MiB", "added, MiB", "CPU seconds", "seconds"]
        console.print_table(
            columns, ([f"{round(value, 1):,}" for value in asdict(run).values()] for run in runs)
        )


if __name__ == "__main__":
    main()
