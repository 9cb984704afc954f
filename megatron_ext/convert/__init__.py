"""Checkpoints to and from Hugging Face. Megatron is imported only to verify, and in another process."""

from .to_hf import export_checkpoint
from .to_megatron import import_model
from .verify import Verifier

__all__ = ["Verifier", "export_checkpoint", "import_model"]
