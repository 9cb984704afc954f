"""Add the edit to a recipe of Megatron-Bridge."""

from functools import cache, partial
from typing import Any

from ..checkpoints.guard import admit_edited_checkpoints
from ..compat import mend_token_ids
from ..errors import DirgeoError
from ..geometry.edit import Edit
from .record import notes_of, record_edit
from .spec import add_edit

_REQUEST = "dirgeo_request"
"""An attribute of the model's `TransformerConfig`, which follows it through Bridge's copies."""


def edit_recipe[Recipe](recipe: Recipe, edit: Edit, *, fused_qkv: bool = False) -> Recipe:
    """Make a recipe of Megatron-Bridge train with `edit`, and return that same recipe.

    The checkpoints hold the edit, so `dirgeo export` reads them. A program that would drop the edit stops
    with an error. That includes Bridge's own export, which would write a stock model.

    Args:
        recipe: Bridge's `ConfigContainer` or its `model`, for a GPT or a hybrid. Choose the model first.
        edit: what the layers apply.
        fused_qkv: as in `add_edit`.

    Raises:
        DirgeoError: if `recipe` is of another kind. It is also raised when the model is built, if that model
            cannot have the edit.
    """
    model = getattr(recipe, "model", recipe)
    check = partial(_check_model, recipe, edit)
    if hasattr(model, "register_pre_wrap_hook"):
        model.register_pre_wrap_hook(check)
    elif hasattr(model, "pre_wrap_hooks"):
        model.pre_wrap_hooks.append(check)
    else:
        raise DirgeoError(
            f"Cannot add an edit to a {type(model).__name__}. Pass a recipe of Megatron-Bridge."
        )
    setattr(getattr(model, "transformer", model), _REQUEST, (edit, fused_qkv))
    if not edit.is_none:
        admit_edited_checkpoints()  # Bridge may open the checkpoint before it builds the model
    mend_token_ids()
    _edit_specs_on_request()
    return recipe


@cache
def _edit_specs_on_request() -> None:
    from ..compat.fixes.bridge import change_each_decoder_spec

    def edited(spec: Any, config: Any) -> Any:
        edit, fused_qkv = getattr(config, _REQUEST, (None, False))
        return spec if edit is None else add_edit(spec, edit, fused_qkv=fused_qkv)

    change_each_decoder_spec(edited)


def _check_model(recipe: Any, edit: Edit, chunks: list[Any]) -> list[Any]:
    if getattr(getattr(recipe, "checkpoint", None), "also_save_hf_checkpoint", False) and not edit.is_none:
        raise DirgeoError(
            "checkpoint.also_save_hf_checkpoint would write the model without its edit. Set it to False, and "
            "run `dirgeo export` on the checkpoints."
        )
    if notes_of(chunks):
        return chunks
    if any(hasattr(module, "layer_number") for chunk in chunks for module in chunk.modules()):
        raise DirgeoError(
            f"This recipe's {type(chunks[0]).__name__} builds its own layers, so dirgeo cannot add {edit} "
            "to them. Choose a recipe for a GPT model or a hybrid model, or call `add_edit` in the model's "
            "own code."
        )
    record_edit(chunks[0], edit)  # the first stage's edit is saved, even if it has only the embedding
    return chunks
