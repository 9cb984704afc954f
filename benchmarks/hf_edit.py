"""What an edit costs a Hugging Face model: the time of a forward pass, and its memory as sequences grow.

Run as `python -m benchmarks.hf_edit`.
"""

import argparse
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from megatron_ext import Edit
from megatron_ext.cli.shared import console
from megatron_ext.cli.shared.progress import ProgressDisplay
from megatron_ext.geometry.edit import NONE, SITES, VALUE_EXCLUDE_SELF
from megatron_ext.hf import apply_edit, load_model
from megatron_ext.hf.layers import find_decoder

from . import timing
from .memory import peak_tensor_bytes

MEMORY_LAYERS = 4


def forward(model: PreTrainedModel, edit: Edit, ids: Tensor, mask: Tensor | None = None) -> None:
    with torch.inference_mode(), apply_edit(model, edit):
        model(ids, attention_mask=mask, use_cache=False)


def report_time(model: PreTrainedModel, options: argparse.Namespace) -> None:
    ids = torch.randint(1000, (1, options.tokens), device=options.device)
    edits = {site: Edit(site) for site in SITES}
    edits[f"{VALUE_EXCLUDE_SELF}, joint"] = Edit(VALUE_EXCLUDE_SELF, scope="joint")
    case = f"{options.tokens} tokens"
    timings = timing.compare(
        case, {name: partial(forward, model, e, ids) for name, e in edits.items()}, options
    )
    timing.report("hf_edit", {case: timings}, {"model": options.model, "dtype": str(model.dtype)}, options)


def report_memory(model: PreTrainedModel, options: argparse.Namespace) -> None:
    """Without the output layer, whose logits would hide everything else."""
    # With no cache and no gradients every layer reaches the same peak, and a long pass is slow on a CPU.
    decoder, family = find_decoder(model)
    del getattr(decoder, family.layers)[MEMORY_LAYERS:]
    rows = []
    with ProgressDisplay() as progress:
        for length in progress.track("Memory", options.memory):
            ids = torch.randint(1000, (1, length), device=options.device)
            padding = (torch.arange(length, device=options.device) >= 8)[None]
            row = {"tokens": length}
            for label, mask in ("", None), (", padded", padding):
                for site in NONE, VALUE_EXCLUDE_SELF:
                    call = partial(forward, decoder, Edit(site), ids, mask)
                    row[f"{site}{label} (MiB)"] = round(peak_tensor_bytes(call, options.device) / 2**20, 1)
            rows.append(row)
    if options.json:
        console.print_json(rows)
    else:
        console.print_table(list(rows[0]), [list(row.values()) for row in rows])


def main() -> None:
    parser = timing.argument_parser(__doc__, rounds=9)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=1024, help="the length that is timed")
    parser.add_argument("--memory", type=int, nargs="+", metavar="TOKENS", help="measure memory, not time")
    options = parser.parse_args()
    torch.manual_seed(0)
    model = load_model(options.model, "float32" if options.device == "cpu" else None, options.device)
    (report_memory if options.memory else report_time)(model, options)


if __name__ == "__main__":
    main()
