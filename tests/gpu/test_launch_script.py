"""The launch script in bf16, on whichever backends this machine has. Only the `gpu` cases use a GPU."""

import json
from importlib.util import find_spec

import pytest
import torch

from megatron_ext.geometry.edit import TRAINING_SITES, Edit
from tests.gpu.launches import python

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ON_GPU = [pytest.mark.gpu, NEEDS_GPU]
NEEDS_TE = pytest.mark.skipif(not find_spec("transformer_engine"), reason="needs Transformer Engine")
FLAGS = "--bf16 --dirgeo-log-interval 2 --transformer-impl"
CASES = [
    *(pytest.param("local", site, marks=ON_GPU) for site in TRAINING_SITES),
    *(pytest.param("transformer_engine", site, marks=[*ON_GPU, NEEDS_TE]) for site in TRAINING_SITES),
    pytest.param("local", "value-exclude-self", marks=pytest.mark.slow, id="anywhere"),
]


@pytest.mark.parametrize(("backend", "site"), CASES)
def test_trains_measures_and_resumes(launch, tmp_path, backend, site):
    saved = tmp_path / "saved"
    whole = launch(f"{FLAGS} {backend} --dirgeo-site {site} --save-interval 3 --save", saved)
    assert whole.losses[-1] < whole.losses[0]
    assert 0 < whole.curves["dirgeo/self-attention-weight/layer-01"][6] < 1
    assert "matches the dense reference" in whole.log
    # Fused backward kernels add in no fixed order.
    resumed = launch(f"{FLAGS} {backend} --ckpt-step 3 --load", saved)
    assert resumed.losses == pytest.approx(whole.losses[3:], abs=2e-2)
    assert f"edit: {Edit(site)}" in resumed.log
    if find_spec("transformer_engine") and torch.cuda.is_available():
        other = "local" if backend == "transformer_engine" else "transformer_engine"
        moved = launch(f"{FLAGS} {other} --no-load-optim --ckpt-step 3 --load", saved)
        assert moved.losses[0] == pytest.approx(whole.losses[3], abs=2e-2)
        assert f"edit: {Edit(site)}" in moved.log


@pytest.mark.gpu
@NEEDS_GPU
def test_doctor():
    report = json.loads(python("-m", "megatron_ext.cli", "doctor", "--json"))
    assert {(check["device"], check["problem"]) for check in report["checks"]} == {("cuda", None)}
