"""Convert checkpoints to and from Hugging Face. Only verification imports Megatron, in another process."""

from .to_hf import export_checkpoint
from .to_megatron import import_model
from .verify.comparison import Verifier

__all__ = ["Verifier", "export_checkpoint", "import_model"]
