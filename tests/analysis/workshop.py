"""What the tests of `sweep`, `profile` and `compression` share."""

import json
import random

import torch

from megatron_ext.analysis.passes import TextPasses
from megatron_ext.analysis.text import Corpus, Reader
from megatron_ext.cli.main import main
from tests.support.hf_models import byte_tokenizer, save_tiny_model

START, CONTEXT = 256, 16


def prose(length, seed=0):
    return "".join(random.Random(seed).choices("etaoin shrdlu", k=length - 1)) + "."


# Shorter than a window, exactly two, and one whose last window reaches back.
DOCUMENTS = [prose(length, seed) for seed, length in enumerate((9, 32, 41))]


def passes(model, batch_size=4):
    text = Reader(byte_tokenizer(), model.config, CONTEXT).text(Corpus("prose", DOCUMENTS), 1000)
    return TextPasses(text, batch_size)


def lone_windows(text):
    """Each window as a batch of one, with the positions at which its geometry counts."""
    return [
        (inputs[None], [t for t in range(1, len(inputs)) if targets[t] >= 0])
        for inputs, targets in text.windows
    ]


def lengths(update, reference):
    """Of the parallel and the perpendicular part, by the angle between the two."""
    update, reference = update.double(), reference.double()
    cosine = torch.cosine_similarity(update, reference, dim=-1)
    return update.norm(dim=-1) * cosine.abs(), update.norm(dim=-1) * (1 - cosine**2).sqrt()


class Workshop:
    """A saved tiny model and a text, in the current folder."""

    def __init__(self, folder, capsys):
        self.folder, self.capsys = folder, capsys
        self.model = save_tiny_model(folder / "model")
        (folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS))
        self.flags = ["--input", "text.jsonl", "--context", str(CONTEXT), "--output", "out"]

    def run(self, command, *more, status=0):
        self.capsys.readouterr()
        assert main([*command.split(), *self.flags, *more]) == status, self.capsys.readouterr().err
        return self.capsys.readouterr()

    def result(self, command, *more):
        return json.loads(self.run(command, *more, "--json").out)

    def refusal(self, command, *more):
        printed = self.run(command, *more, status=1)
        assert not printed.out
        return printed.err.splitlines()[-1]
