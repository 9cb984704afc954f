"""What `sweep`, `profile` and `compression` do before and after their own work. It imports torch."""

import argparse
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import PreTrainedModel
from transformers.utils import logging

from ..analysis.output import PAGE, REPORT, Findings, Setup, stored_form, write_report
from ..analysis.passes import Passes
from ..analysis.text import Corpus, Reader, wikitext
from ..data.documents import Documents
from ..files import check_output_folder
from ..geometry.errors import DirgeoError
from ..hf import load_model, load_tokenizer, read_config
from ..hf.families import family_of
from ..versions import version_of
from . import console
from .model_flags import device_and_dtype
from .text_flags import read_options, text_sources

_SECONDS_BETWEEN_LINES = 30


class Lab:
    """One run of a command. Making it checks the flags and reads the text, before any weights are loaded."""

    def __init__(self, args: argparse.Namespace, default_text: Corpus | None = None) -> None:
        self.args = args
        name = re.sub(r"[^\w.-]+", "-", Path(args.model).resolve().name)
        self.output: Path = args.output or Path(f"{args.command}-{name}")
        check_output_folder(self.output, args.overwrite, REPORT)
        self.device, self._dtype = device_and_dtype(args)
        self.config, self.edit = read_config(args.model)
        family_of(self.config)
        self.reader = Reader(load_tokenizer(args.model), self.config, args.context)
        self.corpus = self._named_corpus() if text_sources(args) else default_text or wikitext()
        self.text = self.reader.text(self.corpus, args.max_tokens)
        self.note_skipped(self.corpus)
        extent = "all" if self.text.whole else "--max-tokens keeps the first"
        console.note(f"{self.text.name}: {extent} {self.text.tokens:,} tokens.")
        self._last_line = time.monotonic()

    def load(self) -> PreTrainedModel:
        return load_model(self.args.model, self._dtype, self.device)

    @contextmanager
    def passes(self) -> Iterator[Passes]:
        """The block does the long work."""
        bars = logging.is_progress_bar_enabled()
        logging.disable_progress_bar()
        try:
            yield Passes(self.text, self.args.batch_size, self._show)
        except torch.OutOfMemoryError:
            raise DirgeoError(
                f"{self.device} ran out of memory. Lower --batch-size or --context, or use --dtype bfloat16."
            ) from None
        finally:
            if bars:
                logging.enable_progress_bar()

    def finish(self, model: PreTrainedModel, findings: Findings) -> None:
        args, text = self.args, self.text
        setup = Setup(
            model=args.model,
            edit=str(self.edit),
            device=self.device,
            dtype=str(model.dtype).removeprefix("torch."),
            text=text.name,
            tokens=text.tokens,
            words=text.words,
            whole_text=text.whole,
            context=text.context,
            versions={name: str(version_of(name)) for name in ("dirgeo", "torch", "transformers")},
            arguments={
                name: str(x) if isinstance(x, Path) else x for name, x in vars(args).items() if name != "run"
            },
        )
        # Printed first, so that a full disk does not cost the result.
        if args.json:
            console.print_json(stored_form(args.command, setup, findings))
        else:
            console.print_table(findings.summary.columns, findings.summary.rows)
            print(findings.summary.caption)
        write_report(self.output, args.overwrite, args.command, setup, findings)
        console.note(f"Wrote {self.output / PAGE}, with its JSON and its figures beside it.")

    @staticmethod
    def note_skipped(corpus: Corpus) -> None:
        if isinstance(documents := corpus.documents, Documents) and documents.bad:
            console.note(f"Skipped {documents.bad:,} bad records. The first: {documents.problems[0]}.")

    def _named_corpus(self) -> Corpus:
        options = read_options(self.args, self.args.json_keys, self.args.dataset_split)
        return Corpus.of(Documents(text_sources(self.args), options))

    def _show(self, stage: str, done: float) -> None:
        """A line a stage. A terminal rewrites it as the stage goes on; a log gets another now and then."""
        line, now = f"{stage}: {done:.0%}", time.monotonic()
        if sys.stderr.isatty():
            print(f"\r{line}", end="\n" if done == 1 else "", file=sys.stderr, flush=True)
        elif done == 1 or now - self._last_line >= _SECONDS_BETWEEN_LINES:
            console.note(line)
            self._last_line = now
