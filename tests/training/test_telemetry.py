MEASURES = ("value-parallel-ratio", "attn-parallel-ratio", "mlp-parallel-ratio", "self-attention-weight")
TAGS = {f"dirgeo/{measure}/layer-{layer:02d}" for measure in MEASURES for layer in range(4)}


def leftovers(context):
    return [name for name, module in context.model[0].named_modules() if module._forward_pre_hooks]


def test_geometry_reaches_both_logs_and_leaves_the_loss_alone(train, tmp_path):
    flags = "--dirgeo-site value-full residual-mlp --attention-dropout 0.1 --hidden-dropout 0.1"
    wandb = "--wandb-project tests --wandb-exp-name tiny --wandb-save-dir", tmp_path / "wandb"

    def summary(context):
        import wandb

        return leftovers(context), {
            key: value for key, value in dict(wandb.run.summary).items() if key in TAGS
        }

    plain = train(flags)
    measured = train(flags, "--dirgeo-log-interval 2 --train-iters 6", *wandb, inspect=summary)
    assert measured.losses == plain.losses
    assert not plain.geometry
    assert {tag: list(curve) for tag, curve in measured.geometry.items()} == {tag: [2, 4, 6] for tag in TAGS}
    hooks, in_wandb = measured.values[0]
    assert not hooks
    assert in_wandb.keys() == TAGS
    (offline_run,) = (tmp_path / "wandb").rglob("*.wandb")
    assert b"dirgeo_edit" in offline_run.read_bytes()


def test_none_is_measured_too_and_the_edit_does_not_hide_what_it_removes(train):
    none, edited = (
        train(f"--dirgeo-site {site} --dirgeo-log-interval 1 --train-iters 1").geometry
        for site in ("none", "value-full")
    )
    assert none.keys() == TAGS
    for measure in ("value-parallel-ratio", "self-attention-weight"):
        assert none[f"dirgeo/{measure}/layer-00"] == edited[f"dirgeo/{measure}/layer-00"]
        assert none[f"dirgeo/{measure}/layer-01"] != edited[f"dirgeo/{measure}/layer-01"]


def test_a_mask_too_large_to_build_leaves_the_residual_ratios(train):
    def lower_the_limit():
        from megatron_ext.mcore import meter

        meter.LONGEST_MASK = 31

    flags = "--dirgeo-site none --dirgeo-log-interval 1 --train-iters 1 --dataloader-inter-document-masking"
    result = train(flags, before=lower_the_limit)
    assert "self-attention weight are not logged" in result.log
    assert {tag.split("/")[1] for tag in result.geometry} == {"attn-parallel-ratio", "mlp-parallel-ratio"}
