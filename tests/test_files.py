import pytest

from megatron_ext import DirgeoError
from megatron_ext.files import staged


def write_folder(path, text, **options):
    with staged(path, **options) as draft:
        draft.mkdir()
        (draft / text).write_text(text)


def test_output_is_replaced_only_on_request(tmp_path):
    write_folder(tmp_path / "out", "old")
    with pytest.raises(DirgeoError, match="--overwrite"):
        write_folder(tmp_path / "out", "new")
    write_folder(tmp_path / "out", "new", overwrite=True)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["new", "out"]


def test_a_failure_leaves_the_old_output_and_nothing_else(tmp_path):
    (tmp_path / "out").write_text("old")
    with pytest.raises(KeyboardInterrupt), staged(tmp_path / "out", overwrite=True) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_the_current_folder_is_never_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DirgeoError, match="current folder"):
        write_folder(tmp_path, "new", overwrite=True)
