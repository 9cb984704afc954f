import pytest

from tests.parallel.runs import EngineTrainer, FromOneCheckpoint


@pytest.fixture
def train(tokens, tmp_path):
    return EngineTrainer(tokens, tmp_path)


@pytest.fixture(scope="session")
def ten_steps(tokens, tmp_path_factory):
    return FromOneCheckpoint(EngineTrainer(tokens, tmp_path_factory.mktemp("layouts")))
