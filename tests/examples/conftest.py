import json
import shlex

import pytest

from tests.examples.scripts import AWKWARD
from tests.support.training import write_tokens


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    from tests.support.hf_models import byte_tokenizer

    folder = tmp_path_factory.mktemp("the tokenizer")
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def byte_tokens(tmp_path_factory):
    """Its documents end as those of `tokenizer` do."""
    return write_tokens(tmp_path_factory.mktemp("tokens") / "tiny", end=256)


@pytest.fixture
def output(tmp_path):
    return tmp_path / f"run {AWKWARD}"


@pytest.fixture
def questions(tmp_path):
    path = tmp_path / "some questions.jsonl"
    rows = [{"query": f"{n} + 1 =", "choices": [str(n + 1), "x"], "gold": 0} for n in range(4)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def real_run(tmp_path, byte_tokens, tokenizer, questions):
    """The variables for a real recipe, export and evaluation."""
    return {
        "DATA_PATH": byte_tokens,
        "OUTPUT_DIR": tmp_path / "the run",
        "TOKENIZER": tokenizer,
        "EVAL_FLAGS": shlex.join(["--tasks", str(questions)]),
    }
