"""Fix how Megatron prepares its tokenizer and its datasets."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from pathlib import Path
from typing import Any

import numpy
from megatron.core.datasets import utils
from megatron.core.datasets.megatron_dataset import MegatronDataset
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
            with explaining("Cannot make a tokenizer from --vocab-file and --merge-file"):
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


def key_indexes_by_content(digests: Mapping[str, str | None]) -> None:
    """Make a shard's digest part of the name of its cached indexes. `digests` may be filled in later.

    Indexes cached under Megatron's own name are still used if they fit the shard. Megatron's tool for large
    runs writes such indexes.

    Upstream: Megatron finds the indexes by the shard's path. After the shard is written again, it cuts the
    new documents at the places of the old ones, and never reads those that were added.
    """

    @wrap(MegatronDataset, "__init__")
    def name(initialize: Any, dataset: Any, *arguments: Any, **options: Any) -> None:
        initialize(dataset, *arguments, **options)
        if (digest := digests.get(dataset.dataset_path)) and not _has_fitting_indexes(dataset):
            dataset.unique_identifiers["content"] = digest
            text = json.dumps(dataset.unique_identifiers, indent=4, default=lambda x: x.unique_identifiers)
            dataset.unique_description = text
            dataset.unique_description_hash = hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()


def _has_fitting_indexes(dataset: Any) -> bool:
    """Tell whether indexes exist under the dataset's name, and cut its documents into full samples."""
    kind, length = type(dataset).__name__, dataset.config.sequence_length
    folder = Path(dataset.config.path_to_cache or Path(dataset.dataset_path, "cache", f"{kind}_indices"))
    start = f"{dataset.unique_description_hash}-{kind}-{dataset.index_split.name}"
    try:
        documents, samples = (
            numpy.load(folder / f"{start}-{x}_index.npy", "r") for x in ("document", "sample")
        )
    except (OSError, ValueError, EOFError):
        return False
    index = dataset.dataset.index
    lengths, pointers = index.sequence_lengths, index.sequence_pointers
    if dataset.indices is not None:
        first, last = dataset.indices[0], dataset.indices[-1]
        epochs, rest = divmod(len(documents), len(dataset.indices))
        tokens = epochs * (
            (int(pointers[last]) - int(pointers[first])) // index.dtype_size + int(lengths[last])
        )
        if rest or abs(tokens - (len(samples) - 1) * length) > length + 1:
            return False
    # The last sample of a validation set may be a short one.
    for place in {int(x) for x in numpy.linspace(0, len(samples) - 3, 16) if x >= 0 and len(samples) > 2}:
        (begin, skipped), (end, taken) = samples[place : place + 2].tolist()
        read = documents[begin : end + 1]
        if read.max() >= len(lengths) or taken > lengths[read[-1]]:
            return False
        if lengths[read[:-1]].sum() - skipped + taken != length:
            return False
    return True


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
