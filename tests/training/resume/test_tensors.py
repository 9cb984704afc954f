"""A model that is not its checkpoint's is named before the load, and prediction layers can be added."""

from argparse import Namespace

import pytest

from tests.support.layouts import MODELS, PP, EngineTrainer, stored_tensors, zero
from tests.training.resume.corpus import remedy_in

slow = pytest.mark.slow
UNTIED = "untie_embeddings_and_output_weights"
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
def test_one_message_has_what_is_missing_or_of_another_shape(train, saved, layout, ranks):
    flags = "--add-qkv-bias --ffn-hidden-size 48 --dirgeo-change add-qkv-bias ffn-hidden-size --load", saved
    lines = train.refusal(*flags, layout, ranks=ranks).splitlines()
    assert len(lines) == 2
    assert "linear_qkv.bias is not in the checkpoint" in lines[0] and "2×96×32 here" in lines[0]
    assert "--ffn-hidden-size 48 in place of --ffn-hidden-size 64" in lines[1]


def test_a_tensor_that_no_flag_explains_is_dropped_only_if_that_is_declared(train, saved):
    def tied():
        from megatron_ext.training.resume import start

        read = start.arguments_in
        start.arguments_in = lambda state: Namespace(**vars(read(state)) | {UNTIED: False})

    message = train.refusal("--train-iters 1 --finetune --load", saved, before=tied)
    assert "output_layer.weight is in the checkpoint only.\nNo flag explains it" in message
    assert train("--train-iters 1 --finetune --load", saved, remedy_in(message), before=tied).losses


@slow
def test_the_torch_format_is_compared_too(train, tmp_path):
    load = MODELS["Llama"], TORCH, "--load", save(train, tmp_path, TORCH)
    reshaped = "--ffn-hidden-size 48 --dirgeo-change ffn-hidden-size --finetune"
    assert "of another shape" in train.refusal(*load, reshaped)
    assert "TP 1 × PP 1, but this run uses TP 1 × PP 2" in train.refusal(*load, PP, ranks=2)


@slow
def test_upcycling_is_refused_by_name(train, saved, tmp_path):
    load = MODELS["Llama"], "--finetune --load", saved
    upcycle = "--moe-use-upcycling --num-experts 2 --save-interval 1 --save", tmp_path
    assert "--moe-use-upcycling fails" in train.refusal(*load, *upcycle)


@pytest.mark.parametrize(
    ("layout", "ranks"), [("", 1), pytest.param(PP, 2, marks=slow), pytest.param(zero(3), 2, marks=slow)]
)
def test_prediction_layers_are_added_to_the_saved_weights(train, saved, tmp_path, layout, ranks):
    flags = MODELS["Llama"], layout, "--mtp-num-layers 1 --load", saved
    message = train.refusal(*flags, ranks=ranks)
    assert "this launch has --mtp-num-layers 1" in message and "--no-load-optim" in message
    step = "--finetune --lr 0 --train-iters 1 --no-save-optim --save-interval 1 --save", tmp_path
    assert "start from random weights" in train(*flags, *step, ranks=ranks).log
    before, after = (stored_tensors(folder / "iter_0000001") for folder in (saved, tmp_path))
    new = [key for key in after if key not in before]
    assert new and all(key.startswith("mtp.") and after[key].abs().sum() > 0 for key in new)
    assert all(after[key].equal(before[key]) for key in after if key in before)
    if ranks == 1:
        log = train(
            MODELS["Llama"], "--train-iters 1 --dirgeo-change mtp-num-layers --finetune --load", tmp_path
        ).log
        assert "in the checkpoint only" in log and "mtp_1 loss" not in log
