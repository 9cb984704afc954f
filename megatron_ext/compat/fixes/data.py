"""Mend how Megatron prepares its tokenizer and its datasets."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from copy import copy
from pathlib import Path
from typing import Any

from megatron.core.datasets import utils
from megatron.core.tokenizers.text.libraries import huggingface_tokenizer, megatron_hf_tokenizer
from megatron.training import training
from torch.utils.data import DataLoader

from ...errors import explaining
from ..patching import patch, wrap


def skip_helper_build() -> None:
    """Skip Megatron's build of its dataset helper, which the wheel has built already.

    Upstream: Megatron runs `make` at every start and exits if that fails, but the wheel has no Makefile.
    """
    if not Path(utils.__file__).with_name("Makefile").exists():
        patch(utils, compile_helpers=lambda: None)


def use_vocabulary_files() -> None:
    """Make Megatron's classic tokenizers use --vocab-file and --merge-file.

    Upstream: Megatron passes the two files to `AutoTokenizer` beside the name of a model on the Hub.
    transformers 5 prefers that model's tokenizer.json, so the run would take GPT-2's or BERT's vocabulary
    without a word.
    """

    @wrap(megatron_hf_tokenizer.MegatronHFTokenizer, "__init__")
    def build(original: Any, self: Any, tokenizer_path: str, **options: Any) -> None:
        vocabulary, merges = options.get("vocab_file"), options.get("merges_file")
        if not vocabulary:
            return original(self, tokenizer_path, **options)
        from transformers import BertTokenizer, GPT2Tokenizer

        is_bpe = "GPT2" in tokenizer_path
        files = {"vocab.json": vocabulary, "merges.txt": merges} if is_bpe else {"vocab.txt": vocabulary}
        with tempfile.TemporaryDirectory() as folder:
            with explaining("Cannot make a tokenizer of --vocab-file and --merge-file"):
                for name, source in files.items():
                    shutil.copyfile(source, Path(folder, name))
                if is_bpe:
                    GPT2Tokenizer.from_pretrained(folder).save_pretrained(folder)
                else:
                    lowers = "Lower" in tokenizer_path
                    BertTokenizer.from_pretrained(folder, do_lower_case=lowers).save_pretrained(folder)
            huggingface_tokenizer.HuggingFaceTokenizer.__init__(self, folder, **options)
        return None


def end_the_last_phase() -> None:
    """Let --phase-transition-iterations work with --train-iters.

    Upstream: Megatron ends the last phase at --train-samples, and raises a TypeError where that is not given.
    It also finds no phase for a run that has finished.
    """

    @wrap(training, "calculate_train_valid_test_num_samples")
    def with_an_end(count: Any, train: Any, validation: Any, **options: Any) -> Any:
        if options["phase_transition_iterations"] and train.train_iters:
            train = copy(train)
            train.train_samples = train.train_samples or train.train_iters * train.global_batch_size
            options["iteration"] = min(options["iteration"], train.train_iters - 1)
        return count(train, validation, **options)


def on_each_batch(callback: Callable[[Any], None]) -> None:
    """Call `callback` with each batch as its loader yields it, while the batch is still on the host.

    Upstream: Megatron has no callback for a batch.
    """

    def seen(batch: Any) -> Any:
        callback(batch)
        return batch

    class WatchedLoader(DataLoader):
        def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
            return map(seen, super().__iter__())

    @wrap(training, "build_pretraining_data_loader")
    def build_watched(build: Any, *args: Any, **kwargs: Any) -> Any:
        if (loader := build(*args, **kwargs)) is not None:
            loader.__class__ = WatchedLoader
        return loader


PATCHES = [skip_helper_build, use_vocabulary_files, end_the_last_phase]
