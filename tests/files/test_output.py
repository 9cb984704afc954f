import errno
import os
import re
import shutil
import time

import pytest

from megatron_ext import DirgeoError
from megatron_ext.files import (
    MODEL,
    amending,
    check_output_file,
    check_output_folder,
    ownership,
    sole_writer,
    staged,
    staged_file,
    staged_files,
    written_in_place,
)
from tests.support.snapshots import snapshot


def write_folder(path, text, **options):
    with staged(path, **options) as draft:
        draft.mkdir()
        (draft / text).write_text(text)


def test_output_is_replaced_only_on_request(tmp_path):
    write_folder(tmp_path / "out", "old")
    with pytest.raises(DirgeoError, match="--overwrite"):
        write_folder(tmp_path / "out", "new")
    write_folder(tmp_path / "out", "new", overwrite=True)
    assert sorted(path.name for path in tmp_path.rglob("*")) == [ownership.RECORD, "new", "out"]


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


def write_tree(path, overwrite=False, meanwhile=lambda: None, text="old"):
    with staged(path, overwrite) as draft:
        (draft / "inner").mkdir(parents=True)
        for name in ("config.json", "model.safetensors", "inner/part"):
            (draft / name).write_text(text)
        meanwhile()


def edit_in_place(path):
    """Neither its size nor its time gives it away."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(b"?")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def link_in_place_of(path, elsewhere):
    path.symlink_to(path.rename(elsewhere))


TOUCHES = {
    "LICENSE": lambda out: (out / "LICENSE").touch(),
    ".notes": lambda out: (out / ".notes").touch(),
    "model-00002.safetensors": lambda out: (out / "model-00002.safetensors").touch(),
    "inner/mine": lambda out: (out / "inner/mine").touch(),
    "__pycache__/mine.py": lambda out: (out / "__pycache__/mine.py").mkdir(parents=True),
    "empty": lambda out: (out / "empty").mkdir(),
    "pipe": lambda out: os.mkfifo(out / "pipe"),
    "dangling": lambda out: (out / "dangling").symlink_to("nowhere"),
    "up": lambda out: (out / "up").symlink_to(out.parent),
    "model.safetensors": lambda out: edit_in_place(out / "model.safetensors"),
    "inner/part": lambda out: link_in_place_of(out / "inner/part", out.with_name("part")),
    "inner": lambda out: link_in_place_of(out / "inner", out.with_name("inner")),
}


@pytest.mark.parametrize("name", TOUCHES)
@pytest.mark.parametrize("large", [1, 1 << 30], ids=["digests remembered", "digests forgotten"])
def test_what_the_user_added_or_changed_is_named_and_kept(tmp_path, name, large, monkeypatch):
    monkeypatch.setattr(ownership, "_LARGE_FILE", large)
    write_tree(out := tmp_path / "out")
    check_output_folder(out, True, MODEL)
    time.sleep(0.02)  # a file's times advance in ticks
    TOUCHES[name](out)
    before = snapshot(tmp_path)
    for overwrite in (False, True):
        with pytest.raises(DirgeoError, match=f"never deletes: {re.escape(name)} (was not|has changed)"):
            check_output_folder(out, overwrite, MODEL)
    assert snapshot(tmp_path) == before
    # The remedy.
    (out / name).rename(tmp_path / "moved")
    write_tree(out, overwrite=True, text="new")
    assert (out / "inner/part").read_text() == "new"


@pytest.mark.parametrize("name", TOUCHES)
def test_a_change_while_the_command_runs_loses_neither_it_nor_the_new_output(tmp_path, name):
    write_tree(out := tmp_path / "out")
    (tmp_path / "out.new-1").touch()
    seen = []
    with pytest.raises(DirgeoError, match=r"saved as .*/out\.new-2\."):
        write_tree(out, True, lambda: (TOUCHES[name](out), seen.append(snapshot(out))), text="new")
    assert [snapshot(out)] == seen
    assert (tmp_path / "out.new-2/config.json").read_text() == "new"


def test_a_file_that_appears_after_the_last_check_is_kept(tmp_path, monkeypatch):
    write_tree(out := tmp_path / "out")
    check = ownership.foreign_in
    monkeypatch.setattr(ownership, "foreign_in", lambda folder: (check(folder), (out / "late").touch())[0])
    with pytest.raises(DirgeoError, match="Another process"):
        write_tree(out, overwrite=True)
    assert (out / "late").exists()


def test_a_copy_a_link_deleted_files_and_caches_are_no_obstacle(tmp_path):
    write_tree(tmp_path / "first")
    shutil.copytree(tmp_path / "first", out := tmp_path / "copy", copy_function=shutil.copyfile)
    (out / "inner/part").unlink()
    for name in (".DS_Store", "__pycache__/edit.cpython-312.pyc", ".cache/huggingface/upload/x.metadata"):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).touch()
    (link := tmp_path / "link").symlink_to(out)
    check_output_folder(link, True, MODEL)
    write_tree(link, overwrite=True, text="new")
    assert link.is_symlink() and (out / "config.json").read_text() == "new"


@pytest.mark.parametrize("record", [None, "", "[]", '{"format": "dirgeo-written-files", "version": 99}'])
def test_nothing_is_deleted_without_a_sound_record(tmp_path, record):
    write_tree(out := tmp_path / "out")
    (out / ownership.RECORD).unlink() if record is None else (out / ownership.RECORD).write_text(record)
    with pytest.raises(DirgeoError, match=r"config\.json was not written by dirgeo"):
        check_output_folder(out, True, MODEL)


def test_amending_vouches_only_for_what_was_ours_or_is_new(tmp_path):
    write_tree(out := tmp_path / "out")
    (out / "config.json").write_text("the user's")
    (out / "mine.json").write_text("the user's")
    with amending(out, "*.json", "model.*"):
        for name in ("config.json", "model.safetensors", "new.json", "appeared.txt"):
            (out / name).write_text("amended")
    assert ownership.foreign_in(out).keys() == {"config.json", "mine.json", "appeared.txt"}
    with amending(tmp_path, "*.json"):
        (tmp_path / "new.json").touch()
    assert not (tmp_path / ownership.RECORD).exists()


def write_file(path, text, overwrite=True):
    with staged_file(path, overwrite) as draft:
        draft.write_text(text)


def test_a_single_file_is_replaced_only_if_it_is_ours_and_unchanged(tmp_path):
    write_file(path := tmp_path / "scores.json", "first")
    with pytest.raises(DirgeoError, match="pass --overwrite"):
        check_output_file(path, False)
    write_file(path, "second")
    edit_in_place(path)
    with pytest.raises(DirgeoError, match=r"(?s)has changed since.*scores\.new-1\.json"):
        write_file(path, "third")
    assert (path.read_text(), (tmp_path / "scores.new-1.json").read_text()) == ("sec?nd", "third")
    (mine := tmp_path / "tasks.jsonl").write_text("mine")
    (link := tmp_path / "link.json").symlink_to(mine)
    for theirs in (mine, link):
        with pytest.raises(DirgeoError, match="was not written by dirgeo"):
            check_output_file(theirs, True)


def test_of_several_files_only_the_changed_one_is_left(tmp_path):
    def write(text):
        with staged_files(tmp_path) as drafts:
            for name in ("a.html", "b.json"):
                (drafts / name).write_text(text)

    write("old")
    (tmp_path / "a.html").write_text("mine")
    with pytest.raises(DirgeoError, match=r"a\.html has changed"):
        write("new")
    shown = {path.name: path.read_text() for path in tmp_path.glob("[!.]*")}
    assert shown == {"a.html": "mine", "a.new-1.html": "new", "b.json": "new"}


def test_a_demo_records_its_own_files_even_if_it_fails(tmp_path):
    with pytest.raises(KeyboardInterrupt), written_in_place(out := tmp_path / "demo", ".dirgeo-demo"):
        for name in ("none/checkpoints/iter_0000002/.metadata", "none/train.log", "none/notes.md"):
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (out / name).write_text("written")
        assert ownership.foreign_in(out).keys() == {"none/notes.md"}  # as after SIGKILL
        raise KeyboardInterrupt
    (out / "none/checkpoints/mine").touch()
    edit_in_place(out / "none/train.log")
    assert ownership.foreign_in(out).keys() == {"none/notes.md", "none/checkpoints/mine", "none/train.log"}


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_can_be_written(tmp_path, monkeypatch, code):
    def flock(*arguments):
        raise OSError(code, "no locks")

    monkeypatch.setattr("fcntl.flock", flock)
    with sole_writer(tmp_path / "new/out"):
        (tmp_path / "new/out").touch()
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["out"]
