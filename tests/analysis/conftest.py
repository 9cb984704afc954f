import pytest


@pytest.fixture
def workshop(tmp_path, monkeypatch, capsys):
    from tests.analysis.workshop import Workshop

    monkeypatch.chdir(tmp_path)
    return Workshop(tmp_path, capsys)


@pytest.fixture
def undrawn(monkeypatch):
    """Drawing takes most of a command's time on a tiny model, so only one test of each command does it."""
    for module in "page", "findings":
        monkeypatch.setattr(f"megatron_ext.analysis.report.{module}.figure_bytes", lambda *args: b"")
