"""Name the tags under which training logs a layer's geometry, and `dirgeo compare` reads it."""

# Measure -> its title in a figure.
MEASURES = {
    "value-parallel-ratio": "Parallel ratio, value",
    "attn-parallel-ratio": "Parallel ratio, attention",
    "mlp-parallel-ratio": "Parallel ratio, MLP",
    "self-attention-weight": "Self-attention weight",
}


def tag_prefix(measure: str) -> str:
    """The layer's number follows it."""
    return f"dirgeo/{measure}/layer-"
