import json
import random

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

WORDS = ["a", "1", "the", "cat", "sat", "café", "三"]


@pytest.fixture(scope="session")
def make_tokenizer(tmp_path_factory):
    """Save a word-level tokenizer in which <s> is 0, </s> is 1 and `size` counts the ids before `added`."""
    from transformers import PreTrainedTokenizerFast

    def make(template="$A", size=0, added=(), unknown="<unk>", **settings):
        tokens = ["<s>", "</s>", "<unk>", *WORDS]
        tokens += [f"w{index}" for index in range(len(tokens), size)]
        backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unknown))
        backend.normalizer = normalizers.Replace("\u200b", "")
        backend.pre_tokenizer = pre_tokenizers.Whitespace()
        backend.post_processor = processors.TemplateProcessing(
            single=template, special_tokens=[("<s>", 0), ("</s>", 1)]
        )
        # As in some published files. Neither may reach the data.
        backend.enable_truncation(4)
        backend.enable_padding(length=64, pad_id=2, pad_token="<unk>")
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **{"eos_token": "</s>", **settings})
        tokenizer.add_tokens(list(added))
        folder = tmp_path_factory.mktemp("tokenizer")
        tokenizer.save_pretrained(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def tokenizer(make_tokenizer):
    return make_tokenizer()


@pytest.fixture(scope="session")
def texts():
    """Enough for several batches, and for more than one chunk of the index."""
    generator = random.Random(0)
    return [" ".join(generator.choices(WORDS, k=generator.randint(1, 6))) for _ in range(70_000)]


@pytest.fixture
def jsonl(tmp_path):
    def write(texts):
        path = tmp_path / "input.jsonl"
        path.write_text("".join(json.dumps({"text": text, "title": "cat"}) + "\n" for text in texts))
        return path

    return write


@pytest.fixture
def out(tmp_path):
    """An empty folder for output."""
    (tmp_path / "out").mkdir()
    return tmp_path / "out"
