"""A user's own script cannot change its checkpoint's edit unnoticed."""

import os
import shlex
from argparse import Namespace
from functools import partial

import pytest

from megatron_ext import DirgeoError, Edit
from megatron_ext.checkpoints.edit_change import DECLARATION, refuse_changed_edit
from megatron_ext.checkpoints.metadata import saved_arguments
from megatron_ext.formats import LAYER_EDITS
from tests.support.patches import leave_out
from tests.training.parallel.test_fsdp import CI_RELEASE, MEGATRON, fsdp
from tests.training.resume.test_guard import STOPPED, in_stock, other_model, stock_script

FULL, MLP, NONE = Edit("value-full"), Edit("residual-mlp"), Edit("none")
SHORT = "--train-iters 2 --save-interval 1"


def own(train, edit, *flags, before=lambda: None, **variables):
    def script():
        os.environ.update(variables)
        before()
        stock_script(edit)

    return in_stock(train, SHORT, *flags, script=script)


def pasted(message):
    command, assignment = shlex.split(next(x for x in message.splitlines() if x.startswith("export ")))
    assert command == "export"
    return dict([assignment.split("=", 1)])


@pytest.mark.parametrize(("old", "checkpoint_format"), [(FULL, "torch_dist"), (None, "torch")], ids=str)
def test_a_change_is_refused_until_it_is_declared(train, tmp_path, old, checkpoint_format):
    flags = f"--ckpt-format {checkpoint_format} --save", tmp_path / "run", "--load", tmp_path / "run"
    own(train, old, *flags, "--exit-interval 1").checked()
    refused = own(train, MLP, *flags, **{DECLARATION: str(FULL)})
    assert refused.codes == [1] and "lm loss" not in refused.log
    assert f"trained with the edit {old or NONE}, and this script has {MLP}." in refused.log
    assert "iteration        2/" in own(train, MLP, *flags, **pasted(refused.log)).checked().log
    assert saved_arguments(tmp_path / "run/iter_0000002").dirgeo_edit == MLP.to_dict()


@pytest.fixture
def saved(train, tmp_path):
    own(train, FULL, "--ckpt-format torch --exit-interval 1 --save", tmp_path / "run").checked()
    return "--ckpt-format torch", tmp_path / "run"


def test_a_fine_tune_takes_any_edit_and_dropping_one_is_a_failure(train, saved):
    for flag in ("--finetune --load", "--pretrained-checkpoint"):
        assert "iteration        1/" in own(train, MLP, saved[0], flag, saved[1]).checked().log
    dropped = own(train, NONE, saved[0], "--load", saved[1])
    assert dropped.codes == [1] and STOPPED in dropped.log


def test_only_the_model_that_is_loaded_counts(train, saved):
    def with_a_teacher():
        from megatron_ext.compat import prepare_megatron
        from megatron_ext.compat.patching import wrap

        prepare_megatron()
        from megatron.training import training

        @wrap(training, "get_megatron_optimizer")
        def after_the_student(build, *args, **kwargs):
            other_model(MLP)
            return build(*args, **kwargs)

    resumed = own(train, FULL, saved[0], "--load", saved[1], before=with_a_teacher)
    assert "iteration        2/" in resumed.checked().log


@pytest.mark.slow
def test_megatron_alone_notices_no_other_edit(train, saved):
    own(train, MLP, saved[0], "--load", saved[1], before=partial(leave_out, "on_each_resume")).checked()


@pytest.mark.slow
def test_under_megatrons_fsdp(train, tmp_path):
    def launch(edit, *flags):
        def script():
            fsdp.install()
            stock_script(edit)

        flags = SHORT, MEGATRON, "--bf16 --untie-embeddings-and-output-weights", *flags, tmp_path / "run"
        return train.start(*flags, before=script, ranks=2, te=CI_RELEASE)[0].wait()

    launch(FULL, "--exit-interval 1 --save").checked()
    refused = launch(MLP, "--load")
    assert refused.failed and f"with the edit {FULL}, and this script has {MLP}" in refused.log
    assert "iteration        2/" in launch(FULL, "--load").checked().log


def by_layer(*edits):
    return LAYER_EDITS.stamp({"edits": [{"edit": x.to_dict(), "layers": at} for x, at in edits]})


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        (Edit("value-full", layers="1:").to_dict(), Edit("value-full", layers="-2:").to_dict(), True),
        (None, NONE.to_dict(), True),
        (MLP.to_dict(), Edit("residual-mlp", scope="joint").to_dict(), True),
        (by_layer((FULL, [0]), (MLP, [1, 2])), by_layer((MLP, [1, 2]), (FULL, [0])), True),
        (by_layer((FULL, [0]), (MLP, [1, 2])), by_layer((FULL, [0, 1]), (MLP, [2])), False),
        (FULL.to_dict(), Edit("value-full", layers="1:").to_dict(), False),
        (FULL.to_dict(), Edit("value-full", 1e-9).to_dict(), False),
        (FULL.to_dict(), Edit("value-full", scope="joint").to_dict(), False),
        (FULL.to_dict(), NONE.to_dict(), False),
    ],
)
def test_what_counts_as_a_change(old, new, is_same, monkeypatch):
    compare = partial(refuse_changed_edit, Namespace(**({"dirgeo_edit": old} if old else {})), None, new, 3)
    if not is_same:
        with pytest.raises(DirgeoError) as refusal:
            compare()
        monkeypatch.setenv(DECLARATION, pasted(str(refusal.value))[DECLARATION])
    compare()
