"""The launch script's promises, on one rank."""

import pytest
import yaml

from megatron_ext import Edit

ALL_KINDS = "--dirgeo-site value-exclude-self residual-attn residual-mlp"
DROPOUT = "--attention-dropout 0.1 --hidden-dropout 0.1"


def stock_spec():
    from megatron_ext.compat import prepare_megatron

    prepare_megatron()
    from megatron_ext.training import configure

    configure.put_edit = lambda model, edit: None


def attention_classes(context):
    return {
        type(m).__name__ for name, m in context.model[0].named_modules() if name.endswith("core_attention")
    }


def test_scales_of_one_follow_the_stock_spec_and_removal_does_not(train):
    stock = train("--dirgeo-site none", before=stock_spec, inspect=attention_classes)
    assert stock.values == [{"DotProductAttention"}]
    assert stock.losses[-1] < stock.losses[0]
    none = train("--dirgeo-site none", inspect=attention_classes)
    assert none.values == [{"TorchAttention"}]
    none.assert_follows(stock)
    train(ALL_KINDS, "--dirgeo-parallel-scale 1").assert_follows(stock)
    assert abs(train("--dirgeo-site value-full").losses[0] - stock.losses[0]) > 1e-3


def test_megatrons_default_dropout_trains_as_in_the_stock_spec(train):
    stock = train("--dirgeo-site none", DROPOUT, before=stock_spec)
    train("--dirgeo-site value-full residual-attn --dirgeo-parallel-scale 1", DROPOUT).assert_follows(stock)


def test_a_resumed_run_has_its_edit_and_the_same_losses(train, tmp_path):
    flags = "--dirgeo-scope joint --dirgeo-layers -3: --dirgeo-parallel-scale -1e-1"
    saved = tmp_path / "a checkpoint"
    common = "--hidden-dropout 0.1 --save-interval 3 --load", saved, "--save", saved
    whole = train(ALL_KINDS, flags, "--hidden-dropout 0.1")
    first = train(ALL_KINDS, flags, *common, "--exit-interval 3")

    config = yaml.safe_load((saved / "iter_0000003" / "run_config.yaml").read_text())
    edit = Edit(["value-exclude-self", "residual-attn", "residual-mlp"], -0.1, 1, "joint", "-3:")
    assert Edit.from_dict(config["model"]["extra_checkpoint_metadata"]["dirgeo"]) == edit
    message = train.refusal("--dirgeo-site value-full", *common)
    assert all(text in message for text in (str(edit), "value-full (", "--finetune"))

    second = train(*common)
    assert first.losses + second.losses == whole.losses
    assert second.log.count(f"dirgeo: edit: {edit}") == 1

    (saved / "iter_0000006" / "run_config.yaml").unlink()
    assert str(edit) in train.refusal("--dirgeo-site none", *common)
    tuned = train("--dirgeo-site residual-mlp --finetune --train-iters 1 --load", saved)
    assert f"edit: {Edit('residual-mlp')}" in tuned.log
    assert tuned.losses[0] < whole.losses[0]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "must name its site"),
        ("--dirgeo-site value-exclude-self --attention-dropout 0.1", "--attention-dropout 0"),
        ("--dirgeo-site value-full value-exclude-self", "one value site at most"),
        ("--dirgeo-site value-full --dirgeo-layers 4", "from 0 to 3"),
        ("--dirgeo-site none --fp8-format hybrid", "needs Transformer Engine"),
        ("--dirgeo-site none --data-path missing", "missing.idx does not exist"),
        ("--dirgeo-site none --load missing", "holds no checkpoint"),
        ("--dirgeo-site none --tensor-model-parallel-size 3", "Megatron refuses these flags: world size"),
    ],
)
def test_mistakes_stop_the_run_before_it_starts(train, flags, expected):
    assert expected in train.refusal(flags)
