import pytest

from tests.support.layouts import EngineTrainer


@pytest.fixture
def train(tokens, tmp_path):
    return EngineTrainer(tokens, tmp_path)
