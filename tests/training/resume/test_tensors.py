"""A model that is not its checkpoint's is named before the load, and prediction layers can be added."""

import pytest

from tests.support.layouts import MODELS, PP, EngineTrainer, stored_tensors, zero

slow = pytest.mark.slow
TORCH = "--ckpt-format torch"


@pytest.fixture(scope="module")
def train(tokens, tmp_path_factory):
    return EngineTrainer(tokens, tmp_path_factory.mktemp("tensors"))


def save(train, folder, *flags):
    train(
        MODELS["Llama"], "--dirgeo-site value-full --exit-interval 1 --save-interval 1 --save", folder, *flags
    )
    return folder


@pytest.fixture(scope="module")
def saved(train):
    return save(train, train.folder / "saved")


@pytest.mark.parametrize(("layout", "ranks"), [("", 1), pytest.param(PP, 2, marks=slow)])
def test_one_message_has_what_is_missing_extra_or_of_another_shape(train, saved, layout, ranks):
    flags = "--swiglu --normalization RMSNorm --disable-bias-linear --qk-layernorm --ffn-hidden-size 48"
    lines = train.refusal(flags, "--add-qkv-bias --load", saved, layout, ranks=ranks).splitlines()
    assert len(lines) == 2
    assert "linear_qkv.bias is not in the checkpoint" in lines[0] and "2×96×32 here" in lines[0]
    assert "output_layer.weight is in the checkpoint only" in lines[0]
    changed = "--add-qkv-bias added, --ffn-hidden-size from 64 to 48, --untie-embeddings-and-output-weights"
    assert f"{changed} dropped." in lines[1]


@slow
def test_the_torch_format_is_compared_too(train, tmp_path):
    load = MODELS["Llama"], TORCH, "--load", save(train, tmp_path, TORCH)
    assert "--add-qkv-bias added" in train.refusal(*load, "--add-qkv-bias")
    assert "--ffn-hidden-size from 64 to 48" in train.refusal(*load, "--ffn-hidden-size 48 --finetune")
    assert "TP 1 × PP 1, and this run is TP 1 × PP 2" in train.refusal(*load, PP, ranks=2)


@slow
def test_megatrons_own_leave_to_miss_tensors_holds_and_upcycling_is_refused_by_name(train, saved, tmp_path):
    load = MODELS["Llama"], "--finetune --load", saved
    assert "WARNING: the model is not" in train(*load, "--add-qkv-bias --dist-ckpt-strictness log_all").log
    upcycle = "--moe-use-upcycling --num-experts 2 --save-interval 1 --save", tmp_path
    assert "--moe-use-upcycling fails" in train.refusal(*load, *upcycle)


@pytest.mark.parametrize(
    ("layout", "ranks"), [("", 1), pytest.param(PP, 2, marks=slow), pytest.param(zero(3), 2, marks=slow)]
)
def test_prediction_layers_are_added_to_the_saved_weights(train, saved, tmp_path, layout, ranks):
    flags = MODELS["Llama"], layout, "--mtp-num-layers 1 --load", saved
    message = train.refusal(*flags, ranks=ranks)
    assert "--mtp-num-layers from unset to 1" in message and "--no-load-optim" in message
    step = "--finetune --lr 0 --train-iters 1 --no-save-optim --save-interval 1 --save", tmp_path
    assert "start from random weights" in train(*flags, *step, ranks=ranks).log
    before, after = (stored_tensors(folder / "iter_0000001") for folder in (saved, tmp_path))
    new = [key for key in after if key not in before]
    assert new and all(key.startswith("mtp.") and after[key].abs().sum() > 0 for key in new)
    assert all(after[key].equal(before[key]) for key in after if key in before)
    if ranks == 1:
        log = train(MODELS["Llama"], "--train-iters 1 --finetune --load", tmp_path).log
        assert "in the checkpoint only. Changed flags: --mtp-num-layers from 1 to unset" in log
