import pytest

from megatron_ext.experiments import rehearsal
from tests.support.ranks import on_ranks


@pytest.fixture
def forked_rehearsal(monkeypatch):
    """Check the flags on a forked rank, which spares it Megatron's imports."""

    def rehearse(commands, ranks):
        return on_ranks(lambda: rehearsal.rehearse_here(commands, ranks))[0]

    monkeypatch.setattr(rehearsal, "rehearse", rehearse)
