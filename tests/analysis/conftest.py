import pytest


@pytest.fixture
def workshop(tmp_path, monkeypatch, capsys):
    from tests.analysis.workshop import Workshop

    monkeypatch.chdir(tmp_path)
    return Workshop(tmp_path, capsys)
