"""A file gives the flags that would be typed, however it was saved."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_ext import DirgeoError
from megatron_ext.cli.commands import ab
from megatron_ext.cli.main import build_parser
from megatron_ext.cli.shared.ab_config import expand_ab_command
from megatron_ext.config_file import Entry, config_text, read_config, with_configs, words_of

CLEAN = """\
# a run
lr: 1e-4
num_layers: 2
--swiglu: True
qk-layernorm: false
split: [90, 10, 0]
data-path:
  - [3, données]
  - [1, "my data"]
seed: 010
dirgeo-layers: "-3:"
wandb-exp-name: no
"""
WORDS = "--lr 1e-4 --num-layers 2 --swiglu --split 90,10,0 --data-path 3 données 1 'my data' --seed 010"
WORDS += " --dirgeo-layers=-3: --wandb-exp-name no"


def words(tmp_path, *files, typed=""):
    paths = [tmp_path / f"{number}.yaml" for number in range(len(files))]
    for path, content in zip(paths, files, strict=True):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return words_of(with_configs([*shlex.split(typed), *(f"--config={path}" for path in paths)]))


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n").rstrip(),
        CLEAN.replace(": ", ":\t"),
        f"---\n{CLEAN}...\n",
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
    ],
)
def test_files_as_people_save_them_read_alike(tmp_path, saved):
    assert words(tmp_path, saved) == shlex.split(WORDS)


def test_a_later_file_wins_and_a_typed_flag_wins_over_all(tmp_path):
    first, second = (
        "lr: 1\nswiglu: true\nseed: 1\nfp16: true\nbf16: no\n",
        "lr: 2\nswiglu: false\nseed: null\n",
    )
    assert words(tmp_path, first, second, typed="--fp16 false --bf16") == ["--lr", "2", "--bf16"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lr: 1\nseed: 2\nlr: 3\n", "line 3: lr is set in .*line 1 too"),
        ("num-layers: 1\nnum_layers: 3\n", "line 2: num_layers is set in"),
        ("--lr 1 --seed 2\n", "line 1: expected a YAML mapping of flags to values"),
        ("lr: 1\ndirgeo-layers: 1:\n", "(?s)line 2.*in quotes"),
        ("name: données\n".encode("cp1252"), "read as YAML in UTF-8"),
        ("", "holds no flags"),
        ("seed: 1\nlr:\n", "line 2: --lr has no value"),
        ("config: other.yaml\n", "cannot include another"),
        ("lr: 1\n---\nlr: 2\n", "single document"),
        ("lr: &a [*a]\n", "read as YAML"),
        ("# Written by dirgeo (format dirgeo-config, version 9).\nlr: 1\n", "Upgrade dirgeo"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, content, message):
    with pytest.raises(DirgeoError, match=message):
        words(tmp_path, content)


texts = st.text(st.characters(codec="utf-8"), max_size=6) | st.sampled_from(
    [
        "1e-4",
        "0.10",
        "007",
        "-1",
        "null",
        "true",
        "no",
        "~",
        "~/x",
        "1:",
        "1_0",
        "a: b",
        "[1]",
        "0.0000001",
        "",
    ]
)


@given(st.lists(texts.filter(lambda text: text != "false"), max_size=3))
def test_a_written_file_gives_back_every_value_as_it_was_typed(tmp_path_factory, values):
    path = tmp_path_factory.getbasetemp() / "written.yaml"
    path.write_text(config_text([Entry("--name", values)], ""), encoding="utf-8")
    assert [entry.values for entry in read_config(path)] == [values]


def test_a_secret_is_not_written():
    entries = [Entry("--data-path", ["s3://user:hunter22@bucket/x"]), Entry("--lr", ["0.1"])]
    assert config_text(entries, "").splitlines()[1:] == ["lr: 0.1"]


def test_an_abs_file_holds_its_options_its_arms_its_sizes_and_megatrons_flags(tmp_path):
    (path := tmp_path / "ab.yaml").write_text(
        "output: out\nseeds: 2\nlr: 1e-3\nswiglu: true\nnum_layers: 2\ndry-run: false\n"
        "arms:\n  base:\n  edited: {dirgeo-site: value-full, swiglu: false}\n"
        "sizes:\n  small: --hidden-size 32\n  large:\n    hidden_size: 64\n"
    )
    parser = build_parser()

    def parsed(line):
        expanded, _ = expand_ab_command(ab.add_arguments, shlex.split(line))
        return parser.parse_args(["ab", *expanded])

    args = parsed(f"--config {path}")
    assert (str(args.output), args.seeds, args.lr, args.dry_run) == ("out", 2, [], False)
    assert args.arm == ["base=", "edited=--dirgeo-site value-full --swiglu false"]
    assert args.size == ["small=--hidden-size 32", "large=--hidden-size 64"]
    assert args.flags == shlex.split("--lr 1e-3 --swiglu --num-layers 2")
    args = parsed(f"--seeds 5 --lr 1 2 --config {path} --size one=--seed\\ 1 -- --num-layers 4")
    assert (args.seeds, args.lr, args.size) == (5, [1, 2], ["one=--seed 1"])
    assert args.flags == shlex.split("--swiglu --num-layers 4")
    path.write_text("output: out\nlr: [1, 2]\n")
    args = parsed(f"--config {path} -- --lr 3")
    assert (args.lr, args.flags) == ([], ["--lr", "3"])
    assert parser.parse_known_args(["ab", "--output", "out", "--seed=7"])[1] == ["--seed=7"]


def test_an_arm_that_would_take_a_flag_back_is_refused(tmp_path):
    (path := tmp_path / "ab.yaml").write_text("window-size: [3, 0]\narms:\n  full: {window-size: null}\n")
    with pytest.raises(DirgeoError, match="line 3: full cannot unset --window-size"):
        expand_ab_command(ab.add_arguments, ["--config", str(path)])
