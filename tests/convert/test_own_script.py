"""A script that calls `add_edit` by itself, and stores nothing, still exports with its edit."""

from argparse import Namespace
from functools import partial

import pytest

from megatron_ext import DirgeoError, Edit
from megatron_ext.analysis.curves import logged_launches
from megatron_ext.checkpoints.locate import tracked_folder
from megatron_ext.checkpoints.metadata import saved_arguments
from megatron_ext.checkpoints.record import recorded_edit
from tests.convert.conversions import distance, export, logits_in_training, save_checkpoint
from tests.support.training import log_arguments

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
        plain = get_gpt_layer_local_spec()
        layers = [add_edit(plain, edit) if edit else plain for edit in edits]
        model.transformer_layer_spec = TransformerBlockSubmodules(
            layers, layers[0].submodules.input_layernorm
        )

    configure.put_edit = set_spec
    log_arguments()


@pytest.mark.parametrize(
    "edits",
    [[EDIT, EDIT], [Edit("none"), Edit("value-full")], [None, Edit("value-full")]],
    ids=["one edit", "none in a layer", "a stock layer"],
)
def test_the_checkpoint_has_the_edit(train, tmp_path, edits):
    before = partial(as_own_script, edits)
    result = save_checkpoint(train, tmp_path / "run", before=before, inspect=logits_in_training)
    with pytest.raises(DirgeoError, match="--ignore-setting transformer_layer_spec"):
        export(tmp_path / "run", tmp_path / "out")
    exported = export(tmp_path / "run", tmp_path / "out", ignore_settings=["transformer_layer_spec"])
    assert exported.edit == (EDIT if edits[0] == EDIT else Edit("value-full", layers=1))
    assert distance(tmp_path / "out", result.values[0]) < 1e-4


def test_layers_with_different_edits_are_not_exported_as_one_of_them(train, tmp_path):
    save_checkpoint(train, tmp_path / "run", before=partial(as_own_script, [Edit("residual-mlp"), EDIT]))
    with pytest.raises(DirgeoError, match="different edits"):
        export(tmp_path / "run", tmp_path / "out", ignore_settings=["transformer_layer_spec"])
    with pytest.raises(DirgeoError, match="different edits"):
        logged_launches(train.folder / f"tensorboard-{train.launches}")
    stored = saved_arguments(tracked_folder(tmp_path / "run")).dirgeo_edit
    assert [(each["edit"]["sites"], each["layers"]) for each in stored["edits"]] == [
        (["residual-mlp"], [0]),
        (["value-full"], [1]),
    ]


def test_the_sentence_that_release_0_1_stored_is_refused_alike(tmp_path):
    saved = Namespace(dirgeo_edit="layers with different edits, which dirgeo cannot export or resume")
    with pytest.raises(DirgeoError, match="Its layers have different edits"):
        recorded_edit(tmp_path, None, lambda: saved)
