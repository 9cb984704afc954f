"""A script that calls `add_edit` by itself, and stores nothing, still exports with its edit."""

from functools import partial

import pytest

from megatron_ext import DirgeoError, Edit
from tests.convert.conversions import distance, export, logits_in_training, save_checkpoint

EDIT = Edit("value-full", layers="1:")


def as_own_script(edits):
    """Leaves of the launch script only what Megatron's own has."""
    from megatron_ext.compat import prepare_megatron

    prepare_megatron()
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
    from megatron.training import get_args

    from megatron_ext.mcore import add_edit
    from megatron_ext.training import configure

    def set_spec(model, _):
        del get_args().dirgeo_edit
        layers = [add_edit(get_gpt_layer_local_spec(), edit) for edit in edits]
        model.transformer_layer_spec = TransformerBlockSubmodules(
            layers, layers[0].submodules.input_layernorm
        )

    configure.put_edit = set_spec


def test_the_checkpoint_has_the_edit(train, tmp_path):
    before = partial(as_own_script, [EDIT, EDIT])
    result = save_checkpoint(train, tmp_path / "run", before=before, inspect=logits_in_training)
    with pytest.raises(DirgeoError, match="--ignore-setting transformer_layer_spec"):
        export(tmp_path / "run", tmp_path / "out")
    assert export(tmp_path / "run", tmp_path / "out", ignore_settings=["transformer_layer_spec"]).edit == EDIT
    assert distance(tmp_path / "out", result.values[0]) < 1e-4


def test_layers_with_different_edits_are_not_exported_as_one_of_them(train, tmp_path):
    save_checkpoint(train, tmp_path / "run", before=partial(as_own_script, [Edit("residual-mlp"), EDIT]))
    with pytest.raises(DirgeoError, match="different edits"):
        export(tmp_path / "run", tmp_path / "out", ignore_settings=["transformer_layer_spec"])
