"""Time each site's edit, forward and backward, beside a memory copy and the same edit in plain autograd."""

from typing import Any

import torch

from megatron_ext.geometry.dispatch import passes_for
from megatron_ext.qualify.speed.operation import GPU_TOKENS, SHAPES, TRAFFIC, bytes_per_token, variants

from .timing import argument_parser, compare, report


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--sites", nargs="+", choices=list(TRAFFIC), default=list(TRAFFIC))
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), help="default: small; GPU: 1.4B 2.7B")
    parser.add_argument("--tokens", type=int, help=f"default: 4096; GPU: {GPU_TOKENS}")
    options = parser.parse_args()
    if options.tokens is not None and options.tokens < 1:
        parser.error(f"--tokens must be positive, not {options.tokens}")
    on_gpu = options.device == "cuda"
    shapes = options.shapes or (["1.4B", "2.7B"] if on_gpu else ["small"])
    tokens = options.tokens or (GPU_TOKENS if on_gpu else 4096)
    dtype = torch.bfloat16 if on_gpu else torch.float32

    torch.manual_seed(0)
    results, traffic = {}, {}
    for shape in shapes:
        for site in options.sites:
            case = f"{site}, {shape}"
            results[case] = compare(case, variants(site, shape, tokens, dtype, options.device), options)
            traffic[case] = bytes_per_token(site, shape, dtype)
    passes: Any = passes_for(torch.empty(1, dtype=dtype, device=options.device))
    settings = {"tokens": tokens, "dtype": dtype, "passes": passes.__name__, "bytes_per_token": traffic}
    report("operation", results, settings, options)


if __name__ == "__main__":
    main()
