"""Load the model and the text, and write the report, for the analysis commands."""

import argparse
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import PreTrainedModel
from transformers.utils import logging

from ...analysis.passes import TextPasses
from ...analysis.report.findings import PAGE, REPORT, Findings, Setup
from ...analysis.text import Corpus, Reader, Text, wikitext
from ...data.documents import Documents
from ...errors import DirgeoError
from ...files import check_output_folder
from ...hf import load_model, load_tokenizer, read_config
from ...hf.carried.layers import check_decoder
from ...redaction import redacted
from ...versions import version_of
from . import console
from .model_flags import device_and_dtype
from .progress import ProgressDisplay
from .text_flags import read_options, text_sources


class AnalysisRun:
    """One run of a command. The constructor checks the flags and reads the text, and loads no weights."""

    def __init__(self, args: argparse.Namespace, default_text: Corpus | None = None) -> None:
        self.args = args
        name = re.sub(r"[^\w.-]+", "-", Path(args.model).resolve().name)
        self.output: Path = args.output or Path(f"{args.command}-{name}")
        check_output_folder(self.output, args.overwrite, REPORT)
        self.device, self._dtype = device_and_dtype(args)
        self.config, self.edit = read_config(args.model)
        check_decoder(self.config)
        self.reader = Reader(load_tokenizer(args.model), self.config, args.context)
        self.corpus = self._named_corpus() if text_sources(args) else default_text or wikitext()
        self.text = self._read(self.corpus)
        extent = "all" if self.text.whole else "--max-tokens keeps the first"
        console.note(f"{self.text.name}: {extent} {self.text.tokens:,} tokens.")

    def other_text(self, files: list[str]) -> Text:
        """Read more files with the same options and the same limit as the command's text."""
        return self._read(Corpus.of(Documents(files, read_options(self.args, self.args.json_keys, None))))

    def _read(self, corpus: Corpus) -> Text:
        text = self.reader.text(corpus, self.args.max_tokens)
        self.note_skipped(corpus)
        return text

    def load(self) -> PreTrainedModel:
        return load_model(self.args.model, self._dtype, self.device)

    @contextmanager
    def passes(self) -> Iterator[TextPasses]:
        """Yield the passes over the text. Show their progress, and explain an out-of-memory error."""
        bars = logging.is_progress_bar_enabled()
        logging.disable_progress_bar()
        try:
            with ProgressDisplay() as progress:
                yield TextPasses(self.text, self.args.batch_size, progress.stage)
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
            model=redacted(args.model),
            edit=str(self.edit),
            device=self.device,
            dtype=str(model.dtype).removeprefix("torch."),
            text=text.name,
            tokens=text.tokens,
            words=text.words,
            whole_text=text.whole,
            context=text.context,
            versions={name: str(version_of(name)) for name in ("dirgeo", "torch", "transformers")},
            arguments=redacted(
                {
                    name: str(x) if isinstance(x, Path) else x
                    for name, x in vars(args).items()
                    if name != "run"
                }
            ),
        )
        findings = findings.measured_with(setup)
        console.print_findings(findings, args.json)  # first, so that the result survives a full disk
        findings.save(self.output, args.overwrite, REPORT)
        console.note(f"Wrote {self.output / PAGE}, with its JSON and its figures beside it.")

    @staticmethod
    def note_skipped(corpus: Corpus) -> None:
        if isinstance(documents := corpus.documents, Documents) and documents.bad:
            console.note(f"Bad records skipped: {documents.bad:,}. The first: {documents.problems[0]}.")

    def _named_corpus(self) -> Corpus:
        options = read_options(self.args, self.args.json_keys, self.args.dataset_split)
        return Corpus.of(Documents(text_sources(self.args), options))
