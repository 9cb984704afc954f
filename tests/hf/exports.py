"""Save tiny edited models, and load them as a user without dirgeo would."""

from transformers import AutoModelForCausalLM

from megatron_ext import Edit
from megatron_ext.hf import attach_edit
from tests.support.hf_models import densely_edited, save_tiny_model, tokens

EDIT = Edit(["value-exclude-self", "residual-mlp"], 0.25, 0.9, layers="1:")
CLOSE = {"atol": 1e-4, "rtol": 0}


def saved_with_reference(folder, family="llama", edit=EDIT, **changes):
    """Return the stock model and its densely edited copy."""
    model = save_tiny_model(folder, family, **changes)
    attach_edit(folder, edit)
    return model, densely_edited(model, edit)


def save_edited_model(folder, family="llama", edit=EDIT):
    """Return the logits that it should give."""
    return saved_with_reference(folder, family, edit)[1](tokens()).logits.detach()


def remote(folder, auto=AutoModelForCausalLM, **options):
    return auto.from_pretrained(folder, trust_remote_code=True, **options)
