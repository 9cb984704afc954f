"""Time an exported model in transformers beside the stock model: a prompt, and decoding, eager and compiled.

The model is a Llama of the 1.4B shape with random weights. It is saved with its edit, and loaded as a user
would load it, so the code that is timed is the code that an export carries.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM, CompileConfig, LlamaConfig, PreTrainedModel, StaticCache

from megatron_ext import Edit
from megatron_ext.cli.shared import console
from megatron_ext.geometry.edit import NONE, TRAINING_SITES, VALUE_FULL
from megatron_ext.hf import save_edited
from megatron_ext.qualify.speed.timing import Call

from . import timing

GOAL = 1.03
"""For `value-full`, over the stock model: on a prompt, and in compiled decoding."""
STOCK = "stock"
SIZES = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size"
MODEL, SHRUNK_MODEL = (24, 2048, 5504, 16, 50304), (2, 64, 64, 4, 128)
TOKENS, SHRUNK_TOKENS = (2048, 64), (16, 4)
"""Those of the prompt, and those that are generated."""
CONTEXT = 8
"""The tokens before decoding. They are few, so that their pass is a small share of the time."""


def load_models(folder: Path, options: argparse.Namespace) -> dict[str, PreTrainedModel]:
    config = LlamaConfig(**dict(zip(SIZES, SHRUNK_MODEL if options.shrunk else MODEL, strict=True)))
    dtype = torch.bfloat16 if options.device == "cuda" else torch.float32
    with torch.device(options.device):
        AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder / STOCK)
    for site in options.sites:
        save_edited(folder / STOCK, folder / site, Edit(site))
    return {
        name: AutoModelForCausalLM.from_pretrained(folder / name, trust_remote_code=True).to(options.device)
        for name in (STOCK, *options.sites)
    }


def prompt(model: PreTrainedModel, ids: Tensor) -> Call:
    return partial(torch.no_grad()(model), ids, logits_to_keep=1)


def decoding(model: PreTrainedModel, ids: Tensor, tokens: int, compiled: bool) -> Call:
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    generate = partial(model.generate, ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **lengths)
    if not compiled:
        return generate
    # `generate` compiles for a static cache. It is kept between calls, or its CUDA graph would be made again.
    cache = StaticCache(config=model.config, max_cache_len=ids.size(1) + tokens)
    settings = CompileConfig() if ids.is_cuda else CompileConfig(backend="aot_eager", mode=None)
    settings._compile_all_devices = True

    def call() -> None:
        cache.reset()
        generate(past_key_values=cache, compile_config=settings)

    graphs = counters["stats"]["unique_graphs"]
    call()
    if counters["stats"]["unique_graphs"] == graphs:
        raise RuntimeError("`generate` compiled nothing, so this would time eager decoding.")
    return call


def main() -> None:
    parser = timing.argument_parser(__doc__, rounds=9)
    sites = [site for site in TRAINING_SITES if site != NONE]
    parser.add_argument("--sites", nargs="+", choices=sites, default=[VALUE_FULL], help="default: value-full")
    parser.add_argument("--shrunk", action="store_true", help="a tiny model, for a rehearsal")
    options = parser.parse_args()
    torch.manual_seed(0)
    length, tokens = SHRUNK_TOKENS if options.shrunk else TOKENS
    ids = torch.randint(3, 100, (1, length), device=options.device)
    decode = partial(decoding, ids=ids[:, :CONTEXT], tokens=tokens)
    cases = {
        f"a prompt of {length} tokens": (partial(prompt, ids=ids), GOAL),
        f"decoding {tokens} tokens, eager": (partial(decode, compiled=False), None),
        f"decoding {tokens} tokens, compiled": (partial(decode, compiled=True), GOAL),
    }
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        models = load_models(Path(folder), options)
        for case, (make_call, goal) in cases.items():
            calls = {name: make_call(model) for name, model in models.items()}
            results[case] = timing.compare(case, calls, options)
            # At once, because compiling comes last, takes minutes, and may be cut short.
            if edited := results[case].get(VALUE_FULL):
                verdict = ""
                if goal and options.device == "cuda" and not options.shrunk:
                    verdict = f"; goal {goal}: {'met' if edited.ratio.median <= goal else 'MISSED'}"
                console.note(
                    f"{case}: {VALUE_FULL} takes {edited.ratio:.3f} times the stock model's time{verdict}"
                )
    timing.report("hf_export", results, {"shrunk": options.shrunk}, options)


if __name__ == "__main__":
    main()
