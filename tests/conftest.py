import atexit
import gc
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers fill the cores, and the tensors are tiny
os.environ["WANDB_MODE"] = "offline"
os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"

# A shell starts a background job with Ctrl-C ignored, and the scripts under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """The workers of xdist share their fork servers, since each server takes ten seconds to start."""
    from tests.support.ranks import shared_servers

    node.workerinput["fork_servers"] = shared_servers()


def pytest_configure(config):
    if addresses := getattr(config, "workerinput", {}).get("fork_servers"):
        from tests.support.ranks import use_shared_servers

        use_shared_servers(addresses)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from walking through the imported libraries, now and in every test."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton's bindings report what is frozen as leaked


@pytest.fixture(scope="module", autouse=True)
def _end_rare_servers():
    yield
    if ranks := sys.modules.get("tests.support.ranks"):
        ranks.end_rare_servers()


@pytest.fixture(scope="session")
def test_data():
    """The folder of real text and expected results, which is not part of the repository."""
    if not (folder := os.environ.get("DIRGEO_TEST_DATA")):
        pytest.skip("DIRGEO_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def tokens(tmp_path_factory):
    from tests.support.training import write_tokens

    return write_tokens(tmp_path_factory.mktemp("tokens") / "tiny")


@pytest.fixture
def train(tokens, tmp_path):
    """`train("--dirgeo-site none", ranks=2)`: see `Trainer`."""
    from tests.support.training import Trainer

    return Trainer(tokens, tmp_path)


@pytest.fixture(scope="session")
def ten_steps(tokens, tmp_path_factory):
    """`ten_steps("Llama", "--dirgeo-site none", ranks=2)`: see `FromOneCheckpoint`."""
    from tests.support.layouts import EngineTrainer, FromOneCheckpoint

    return FromOneCheckpoint(EngineTrainer(tokens, tmp_path_factory.mktemp("layouts")))


@pytest.fixture
def forked_rehearsal(monkeypatch):
    """`dirgeo ab` checks its flags on a forked rank."""
    from tests.support.forked_ab import fork_rehearsal

    fork_rehearsal(monkeypatch)


@pytest.fixture
def forked_runs(monkeypatch, forked_rehearsal):
    """`dirgeo ab` also trains on forked ranks. See `Forked`."""
    from tests.support.forked_ab import fork_runs

    return fork_runs(monkeypatch)


@pytest.fixture
def private_code_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


@pytest.fixture
def undrawn(monkeypatch):
    """Drawing takes most of a command's time on a tiny model, so only one test of each command does it."""
    for module in "page", "findings":
        monkeypatch.setattr(f"megatron_ext.analysis.report.{module}.figure_bytes", lambda *args: b"")
