"""Record the edit of a user's own script in Megatron's arguments, which every checkpoint saves.

An edit changes no checkpoint key. Without this record, a checkpoint would be exported as a stock model, and
would pass verification. A script may build several models. The arguments describe the model that was built
last. During a save, they describe the model that is being saved.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from ..checkpoints.guard import guard_checkpoints, megatron_arguments
from ..checkpoints.record import ARGUMENT
from ..formats import LAYER_EDITS
from ..geometry.edit import NONE, Edit
from .resumes import check_each_resume


@dataclass(frozen=True)
class _Note:
    config: TransformerConfig
    edit: Edit
    layer: int | None


class _Record:
    def __init__(self) -> None:
        self.notes: dict[int | None, _Note] = {}
        self.written: dict[str, Any] | None = None

    def add(self, note: _Note) -> None:
        if note.layer is None or {note.layer, None} & self.notes.keys():
            self.notes.clear()  # another model is being built
        self.notes[note.layer] = note
        self.write(self.notes.values())

    def write(self, notes: Iterable[_Note]) -> None:
        args = megatron_arguments()
        # The launch script records the edit itself. On a ramp, it differs from the layers' initial edit.
        if args is not None and getattr(args, ARGUMENT, self.written) is self.written:
            edited = [note for note in notes if not note.edit.is_none]
            self.written = stored_form(edited)
            setattr(args, ARGUMENT, self.written)
            guard_checkpoints(args, edited[-1].edit if edited else None)
            _write_at_each_save()


_record = _Record()


def record_edit(module: Any, edit: Edit, layer: int | None = None) -> None:
    """Record that a layer has `edit`, or a whole stack if `layer` is None. Other layers count as unedited."""
    module.recorded_edit = _Note(module.config, edit, layer)
    _record.add(module.recorded_edit)


@cache
def _write_at_each_save() -> None:
    from ..compat.fixes.checkpoint_hooks import before_saving  # a script without arguments never imports it

    for install in (before_saving, check_each_resume):
        install(lambda chunks: _record.write(notes_of(chunks)))


def notes_of(chunks: list[Any]) -> list[_Note]:
    modules = (module for chunk in chunks for module in chunk.modules())
    return [vars(module)["recorded_edit"] for module in modules if "recorded_edit" in vars(module)]


def stored_form(notes: list[_Note]) -> dict[str, Any]:
    """Describe the layers by a single edit if possible, and otherwise list each edit with its layers."""
    if not notes or notes[0].layer is None:
        return (notes[0].edit if notes else Edit(NONE)).to_dict()
    config, layers_of = notes[0].config, defaultdict[Edit, set[int]](set)
    for note in notes:
        layers_of[note.edit] |= {x for x in note.edit.layer_indices(config.num_layers) if x == note.layer}
    first, *others = layers_of
    edited = sorted(set().union(*layers_of.values()))
    if not others and edited == sorted(_own_layers(config) & set(first.layer_indices(config.num_layers))):
        return first.to_dict()
    differ_only_in_layers = all(replace(edit, layers=first.layers) == first for edit in others)
    if differ_only_in_layers and config.pipeline_model_parallel_size == 1:  # other stages cannot be seen
        return (replace(first, layers=",".join(map(str, edited))) if edited else Edit(NONE)).to_dict()
    edits = [{"edit": edit.to_dict(), "layers": sorted(layers)} for edit, layers in layers_of.items()]
    return LAYER_EDITS.stamp({"edits": edits})


def _own_layers(config: TransformerConfig) -> set[int]:
    """Return the layers of this rank's pipeline stage."""
    chunks = config.virtual_pipeline_model_parallel_size
    return {
        get_transformer_layer_offset(config, chunk) + index
        for chunk in (range(chunks) if chunks else [None])
        for index in range(get_num_layers_to_build(config, chunk))
    }
