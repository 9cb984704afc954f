"""Edit Hugging Face models, either inside a `with` block or saved as a model that carries its edit."""

from .apply import apply_edit
from .folder import attach_edit, refresh_code, save_edited
from .loading import load_model, load_tokenizer, read_config

__all__ = [
    "apply_edit",
    "attach_edit",
    "load_model",
    "load_tokenizer",
    "read_config",
    "refresh_code",
    "save_edited",
]
