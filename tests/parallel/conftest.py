import pytest

from tests.parallel.runs import EngineTrainer


@pytest.fixture
def train(tokens, tmp_path):
    return EngineTrainer(tokens, tmp_path)
