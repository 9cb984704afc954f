"""Checkpoints move between the backends. Local layers stand in for Transformer Engine's, under its keys."""

import re

import pytest

EXPERTS = """--dirgeo-site value-full --num-experts 2 --moe-router-topk 2 --disable-bias-linear --qk-layernorm
--moe-token-dispatcher-type allgather --train-iters 3 --save-interval 2"""


def as_transformer_engine():
    import torch

    from megatron_ext.compat import prepare_megatron

    prepare_megatron()
    from megatron_ext.training import configure, model

    torch.nn.LayerNorm.get_extra_state = lambda self: None
    torch.nn.LayerNorm.set_extra_state = lambda self, state: None
    default_layer_spec, pick_backend = model.default_layer_spec, configure.pick_backend

    def spec_with_its_keys(config, vp_stage):
        config.transformer.transformer_impl = "local"
        block = default_layer_spec(config, vp_stage)
        config.transformer.transformer_impl = "transformer_engine"
        for layer in block.layer_specs:
            layer.submodules.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)
        return block

    def pick_transformer_engine(args, edit):
        notes = pick_backend(args, edit)
        args.transformer_impl = "transformer_engine"
        return notes

    model.default_layer_spec, configure.pick_backend = spec_with_its_keys, pick_transformer_engine


def without_the_patch():
    from megatron_ext.compat import backend_keys

    backend_keys.install = lambda: None
    as_transformer_engine()


@pytest.mark.parametrize(
    ("saver", "loader"),
    [(None, as_transformer_engine), (as_transformer_engine, None)],
    ids=["to-te", "from-te"],
)
def test_weights_move_and_optimizer_state_is_refused(train, tmp_path, saver, loader):
    saved = train(EXPERTS, "--save", tmp_path / "saved", before=saver)
    resume = EXPERTS, "--ckpt-step 2 --load", tmp_path / "saved"
    assert "--no-load-optim" in train.refusal(*resume, before=loader)
    assert train(*resume, "--no-load-optim", before=loader).losses == saved.losses[2:]
    if loader:
        outcome = train.start(*resume, "--no-load-optim", before=without_the_patch)[0].wait()
        assert outcome.failed and re.search(
            r"(Error|Exception).*(_extra_state|pre_mlp_layernorm)", outcome.log
        )
