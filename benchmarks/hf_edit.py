"""What an edit costs a Hugging Face model: the time of a forward pass or of decoding, and its memory.

Run as `python -m benchmarks.hf_edit`.
"""

import argparse
import copy
from functools import partial

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from megatron_ext import Edit
from megatron_ext.cli.shared import console
from megatron_ext.cli.shared.progress import ProgressDisplay
from megatron_ext.geometry.edit import NONE, SITES, TRAINING_SITES, VALUE_EXCLUDE_SELF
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


def decode(model: PreTrainedModel, cache: DynamicCache, token: Tensor) -> None:
    with torch.no_grad():
        model(token, past_key_values=cache, use_cache=True)
    cache.crop(-1)


def report_decoding(model: PreTrainedModel, options: argparse.Namespace) -> None:
    """Time one step after a prompt. The variants are copies that share their weights, each edited once."""
    edits = {site: Edit(site) for site in TRAINING_SITES}
    edits[f"{VALUE_EXCLUDE_SELF}, joint"] = Edit(VALUE_EXCLUDE_SELF, scope="joint")
    variants = {name: copy.deepcopy(model, {id(x): x for x in model.parameters()}) for name in edits}
    for name, edit in edits.items():
        apply_edit(variants[name], edit)
    cases = {}
    for length in options.decode:
        ids = torch.randint(1000, (1, length + 1), device=options.device)
        with torch.no_grad():
            cache = model.base_model(ids[:, :-1], use_cache=True).past_key_values
        calls = {name: partial(decode, variant, cache, ids[:, -1:]) for name, variant in variants.items()}
        case = f"a step after {length} tokens"
        cases[case] = timing.compare(case, calls, options)
    timing.report("hf_decode", cases, {"model": options.model, "dtype": str(model.dtype)}, options)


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
    parser.add_argument(
        "--decode", type=int, nargs="+", metavar="TOKENS", help="time a step after such prompts"
    )
    options = parser.parse_args()
    torch.manual_seed(0)
    model = load_model(options.model, "float32" if options.device == "cpu" else None, options.device)
    report = report_memory if options.memory else report_decoding if options.decode else report_time
    report(model, options)


if __name__ == "__main__":
    main()
