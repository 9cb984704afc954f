"""Name the classes and the modules of a transformers model at which an edit is applied."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Branch:
    """A sub-layer, as two modules of its layer: the stream enters `start`, and the update leaves `end`.

    Where `end` is a dropout, the update enters it. It is never a linear layer: adapters wrap those and
    quantizers replace them, and the edit would miss the adapter's part or be lost.
    """

    start: str
    end: str


@dataclass(frozen=True)
class EditPoints:
    """The defaults are Llama's."""

    prefix: str
    """How the names of the family's classes begin. The next three fields are how they end."""
    head: str = "ForCausalLM"
    base: str = "Model"
    config: str = "Config"
    layers: str = "layers"
    attention: str = "self_attn"
    attention_branch: Branch = Branch("input_layernorm", "self_attn")
    mlp_branch: Branch = Branch("post_attention_layernorm", "mlp")
