"""The launch script in bf16, on whichever backends this machine has. Only the `gpu` cases use a GPU.

It uses none of the `train` fixture, whose imports the offline bundle does not hold.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from megatron_ext.analysis.curves import read_curves
from megatron_ext.geometry.edit import TRAINING_SITES, Edit
from megatron_ext.qualify.correctness.training import VOCABULARY, write_tokens
from megatron_ext.run_record import TRAINING_LOSS

SCRIPT = Path(__file__).parents[2] / "pretrain_gpt_dirgeo.py"
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ON_GPU = [pytest.mark.gpu, NEEDS_GPU]
NEEDS_TE = pytest.mark.skipif(not find_spec("transformer_engine"), reason="needs Transformer Engine")
# Head and sequence sizes that every fused kernel takes.
MODEL = f"""
--bf16 --num-layers 2 --hidden-size 256 --num-attention-heads 4 --group-query-attention --num-query-groups 2
--seq-length 64 --max-position-embeddings 64 --position-embedding-type rope --init-method-std 0.05
--micro-batch-size 2 --global-batch-size 8 --train-iters 6 --lr 1e-3 --lr-decay-style constant
--attention-dropout 0 --hidden-dropout 0 --eval-iters 0 --eval-interval 1000 --log-interval 1 --num-workers 0
--tokenizer-type NullTokenizer --vocab-size {VOCABULARY} --split 90,10,0 --dirgeo-log-interval 2
"""
CASES = [
    *(pytest.param("local", site, marks=ON_GPU) for site in TRAINING_SITES),
    *(pytest.param("transformer_engine", site, marks=[*ON_GPU, NEEDS_TE]) for site in TRAINING_SITES),
    pytest.param("local", "value-exclude-self", marks=pytest.mark.slow, id="anywhere"),
]


def python(*arguments):
    """What a successful run printed to standard output."""
    command, environment = [sys.executable, *arguments], os.environ | {"OMP_NUM_THREADS": "1"}
    run = subprocess.run(
        command, cwd=SCRIPT.parent, env=environment, capture_output=True, text=True, timeout=600
    )
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr[-4000:]
    return run.stdout


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("data") / "tokens"
    python("-c", f"from {write_tokens.__module__} import write_tokens; write_tokens({str(prefix)!r})")
    return prefix


@pytest.fixture
def launch(data, tmp_path_factory):
    def run(flags, folder):
        board = tmp_path_factory.mktemp("tensorboard")
        paths = "--data-path", data, "--data-cache-path", data.with_name("cache"), "--tensorboard-dir", board
        log = python(SCRIPT, *MODEL.split(), *paths, *flags.split(), folder)
        curves = read_curves(board)
        return SimpleNamespace(log=log, curves=curves, losses=list(curves[TRAINING_LOSS].values()))

    return run


@pytest.mark.parametrize(("backend", "site"), CASES)
def test_trains_measures_and_resumes(launch, tmp_path, backend, site):
    saved = tmp_path / "saved"
    whole = launch(f"--transformer-impl {backend} --dirgeo-site {site} --save-interval 3 --save", saved)
    assert whole.losses[-1] < whole.losses[0]
    assert 0 < whole.curves["dirgeo/self-attention-weight/layer-01"][6] < 1
    assert "matches the dense reference" in whole.log
    # Fused backward kernels add in no fixed order.
    resumed = launch(f"--transformer-impl {backend} --ckpt-step 3 --load", saved)
    assert resumed.losses == pytest.approx(whole.losses[3:], abs=2e-2)
    assert f"edit: {Edit(site)}" in resumed.log
    if find_spec("transformer_engine") and torch.cuda.is_available():
        other = "local" if backend == "transformer_engine" else "transformer_engine"
        moved = launch(f"--transformer-impl {other} --no-load-optim --ckpt-step 3 --load", saved)
        assert moved.losses[0] == pytest.approx(whole.losses[3], abs=2e-2)
        assert f"edit: {Edit(site)}" in moved.log


@pytest.mark.gpu
@NEEDS_GPU
def test_doctor():
    report = json.loads(python("-m", "megatron_ext.cli", "doctor", "--json"))
    assert {(check["device"], check["problem"]) for check in report["checks"]} == {("cuda", None)}
