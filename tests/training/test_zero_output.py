"""The control whose attention output starts at zero."""

import pytest
import torch

from tests.support.layouts import MODELS
from tests.support.on_te.releases import CI_RELEASE

FLAG = "--dirgeo-zero-attention-output"
FROZEN = "--dirgeo-site none --train-iters 1 --lr 0"
LATENT = f"{MODELS['latent']} --num-layers 4"


def weights(context):
    return {name: weight.detach().float().tolist() for name, weight in context.model[0].named_parameters()}


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        pytest.param(
            "--use-cpu-initialization --tensor-model-parallel-size 2", {"ranks": 2}, marks=pytest.mark.slow
        ),
        pytest.param(LATENT, {}, marks=pytest.mark.slow),
        pytest.param("--bf16", {"te": CI_RELEASE}, marks=pytest.mark.slow),
    ],
    ids=["torch", "TP", "latent", "TE"],
)
def test_only_the_output_projections_differ_from_the_same_seeds_baseline(train, flags, options):
    baseline, control = (train(FROZEN, flags, x, inspect=weights, **options).values[-1] for x in ("", FLAG))
    changed = [name for name in baseline if baseline[name] != control[name]]
    assert all(name.endswith("self_attention.linear_proj.weight") for name in changed)
    assert len(changed) == 4 and not any(torch.tensor(control[name]).any() for name in changed)


def test_the_projections_train_and_a_resume_keeps_them(train, tmp_path):
    whole = train("--dirgeo-site none --train-iters 4", FLAG, inspect=weights)
    assert all(torch.tensor(x).any() for name, x in whole.values[0].items() if "linear_proj.weight" in name)
    saving = "--dirgeo-site none --train-iters 4 --save-interval 2 --save", tmp_path / "run"
    train(*saving, FLAG, "--exit-interval 2")
    assert train(*saving).losses == whole.losses[2:]
