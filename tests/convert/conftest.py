import gc
import shutil

import pytest

from tests.convert.conversions import FAMILIES, save_checkpoint
from tests.support.training import Trainer


@pytest.fixture(autouse=True)
def quick_collections():
    """A verification collects garbage after each layer, which would walk all that earlier tests imported."""
    gc.freeze()


@pytest.fixture(scope="session")
def trained_once(tokens, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    flags = "--dirgeo-site value-full --dirgeo-layers 1: --train-iters 2"
    save_checkpoint(Trainer(tokens, folder), folder / "run", FAMILIES["llama"], flags)
    return folder / "run"


@pytest.fixture
def checkpoint(trained_once, tmp_path):
    """A Llama with an edit in its second layer, saved at iterations 1 and 2. A test may damage it."""
    return shutil.copytree(trained_once, tmp_path / "the [old] run")
