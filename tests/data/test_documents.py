import gzip
import json
import subprocess
import sys
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from megatron_ext import DirgeoError
from megatron_ext.data.documents import Documents, HubDataset, ReadOptions

TEXTS = ["One café.", "  Two\nlines, 🙂 and a line separator: \u2028.", "三"]
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
PLAIN = "\n\n".join(TEXTS) + "\n"

SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank-lines": lambda text: ("\n \n" + text.replace(".\n\n", ".\n\t\n\n\n") + "\n\n").encode(),
    "no-last-newline": lambda text: text.rstrip("\n").encode(),
}


def in_two_frames(compress):
    return lambda data: compress(data[:15]) + compress(data[15:])


COMPRESSORS = {"": bytes, ".gz": in_two_frames(gzip.compress), ".zst": in_two_frames(zstandard.compress)}


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def read(sources, **options):
    return list(Documents(sources, ReadOptions(**options)))


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("variant", SAVED_AS)
def test_files_as_people_save_them_read_like_clean_ones(write, variant, compression):
    for name, content in [("a.jsonl", JSONL), ("a.TXT", PLAIN)]:
        assert read(write(name + compression, COMPRESSORS[compression](SAVED_AS[variant](content)))) == TEXTS


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
@pytest.mark.parametrize("compression", COMPRESSORS)
def test_the_content_decides_over_the_name(write, name, compression):
    """A browser may unpack a download and keep its name."""
    assert read(write(name, COMPRESSORS[compression](PLAIN.encode()))) == TEXTS


def test_only_the_marks_of_utf_8_16_and_32_count(write):
    documents = Documents(write("a.txt", "+/v8 is UTF-7's"), ReadOptions(text_unit="file"))
    assert [(text, documents.fraction_read) for text in documents] == [("+/v8 is UTF-7's", 1.0)]


def test_files_with_byte_order_marks_can_be_concatenated(write):
    assert read(write("a.jsonl", JSONL.encode("utf-8-sig") * 2)) == TEXTS * 2


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("paragraph", ["a\n b", "c"]), ("line", ["a", " b", "c"]), ("file", ["a\n b\n \nc"])],
)
def test_text_units(write, unit, expected):
    assert read(write("a.txt", "a\n b\n \nc\n"), text_unit=unit) == expected


@pytest.mark.parametrize(("encoding", "hint"), [("cp1252", "not utf-8"), ("utf-16-le", "NUL")])
def test_an_unmarked_encoding_must_be_named(write, encoding, hint):
    path = write("a.txt", "tea\ncafé".encode(encoding))
    with pytest.raises(DirgeoError, match=f"{hint}.*--encoding"):
        read(path)
    assert read(path, encoding=encoding) == ["tea\ncafé"]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"body": "x"}', "no key 'text' .found 'body'"),
        (b'{"text": null}', "'text' is null"),
        (b'{"text": ["x"]}', "of type list"),
        (b'[{"text": "x"}]', "not a JSON object"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        (b'{"text": "\xff"}', "not utf-8"),
        (b'{"text": "' + b"x" * 11 + b'"}', "over 10 characters"),
        (b'{"text": "' + b"x" * 3_000_000 + b'"}', "over 10 characters"),
        (b"[" * 200_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_or_skipped_and_counted(write, line, reason):
    path = write("a.jsonl", b'{"text": "a"}\n\n' + line + b'\n{"text": " "}\n{"text": "0123456789"}\n')
    with pytest.raises(DirgeoError, match=f"a.jsonl, line 3: .*{reason}"):
        read(path, max_document_chars=10)
    documents = Documents(path, ReadOptions(max_document_chars=10, skip_bad=True))
    assert list(documents) == ["a", "0123456789"]
    assert (documents.bad, documents.empty) == (1, 1)
    assert "line 3" in documents.problems[0]


def test_a_bad_paragraph_is_skipped_whole(write):
    path = write("a.txt", b"12\n45\n\n12\n456\n7\n\na\n\xff\nb\n\nlast\n")
    documents = Documents(path, ReadOptions(max_document_chars=5, skip_bad=True))
    assert list(documents) == ["12\n45", "last"]
    assert [problem.split(", ")[1][:7] for problem in documents.problems] == ["line 4:", "line 9:"]


@pytest.mark.parametrize("piece", [b"x", b"x" * 99 + b"\n"], ids=["one line", "one paragraph"])
def test_an_endless_document_is_never_held(write, piece):
    path = write("a.txt", piece * (20_000_000 // len(piece)))
    tracemalloc.start()
    try:
        with pytest.raises(DirgeoError, match="line 1: the document is over 1,000"):
            read(path, max_document_chars=1000)
        assert tracemalloc.get_traced_memory()[1] < 8_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("suffix", "compress"), [(".gz", gzip.compress), (".zst", zstandard.compress)])
def test_an_archive_cut_anywhere_is_refused_even_when_skipping(write, suffix, compress):
    whole = compress(JSONL.encode())
    for length in range(len(whole)):
        with pytest.raises(DirgeoError, match="cut short or damaged"):
            read(write("a.jsonl" + suffix, whole[:length]), skip_bad=True)


def test_parquet(tmp_path):
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"id": range(5), "body": [*TEXTS, "", None]}), path, 2)
    assert read(path, key="body", skip_bad=True) == TEXTS
    with pytest.raises(DirgeoError, match=r"a\.parquet, row 5: 'body' is null"):
        read(path, key="body")
    with pytest.raises(DirgeoError, match=r"no key 'text' \(found 'id', 'body'"):
        read(path, skip_bad=True)
    with pytest.raises(DirgeoError, match="does not apply to plain files"):
        read(path, split="test")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DirgeoError, match="complete Parquet file"):
        read(path)


def test_datasets_saved_and_streamed(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    train, test = (datasets.Dataset.from_dict({"text": texts}) for texts in (TEXTS, ["held out"]))
    train.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "both")
    train.to_parquet(tmp_path / "repo/train.parquet")
    test.to_parquet(tmp_path / "repo/test.parquet")

    assert read(tmp_path / "one") == TEXTS
    with pytest.raises(DirgeoError, match="without splits"):
        read(tmp_path / "one", split="test")
    for source in (tmp_path / "both", HubDataset(str(tmp_path / "repo")), HubDataset(str(tmp_path / "both"))):
        assert read(source) == TEXTS
        assert read(source, split="test") == ["held out"]
        with pytest.raises(DirgeoError, match="one of: train, test"):
            read(source, split="dev")
        with pytest.raises(DirgeoError, match="no key 'body'"):
            read(source, key="body")
    with pytest.raises(DirgeoError, match=r"Cannot read .*repo \(absent\)"):
        read(HubDataset(str(tmp_path / "repo"), "absent"))


def test_patterns_expand_in_sorted_order_and_literal_names_win(write, tmp_path):
    for name in ("b", "a", "[c]"):
        write(f"{name}.txt", name)
    documents = Documents([tmp_path / "?.txt", tmp_path / "[c].txt"])
    assert documents.fraction_read == 0
    assert list(documents) == ["a", "b", "[c]"]
    assert documents.fraction_read == 1


@pytest.mark.parametrize(("name", "message"), [("b.txt", "not exist"), ("a.csv", "--format"), ("", "folder")])
def test_every_path_is_checked_before_any_is_read(write, tmp_path, name, message):
    write("a.csv", "x,y")
    with pytest.raises(DirgeoError, match=message):
        Documents([write("a.txt", "a"), tmp_path / name])


def test_reading_and_encoding_import_nothing_heavy():
    code = (
        "import sys, megatron_ext.data.documents, megatron_ext.data.preprocess, megatron_ext.data.workers;"
        "print(*{'torch', 'megatron', 'transformers', 'datasets'} & set(sys.modules), end='')"
    )
    assert subprocess.check_output([sys.executable, "-c", code]) == b""
