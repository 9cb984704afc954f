"""Find the tokenizer that a run was trained with, in the form that training used, and count its tokens."""

import copy
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, GPT2Tokenizer, PreTrainedTokenizerFast

from ..errors import DirgeoError
from ..tokenizer import PROBE, read_tokenizer, resolve_tokenizer, vocabulary_size
from .obstacles import NotExportableError

ASSETS = "tokenizer"  # the folder in which Megatron keeps a copy, beside the shards
NO_TOKENIZER = "none"
NULL = "NullTokenizer"
HUGGING_FACE = "HuggingFaceTokenizer"
# Megatron's own tokenizers that put nothing around a text.
_WITHOUT_SPECIAL_TOKENS = ("SentencePieceTokenizer", "GPTSentencePieceTokenizer", "TikTokenizer")


def find_tokenizer(arguments: Mapping[str, Any], assets: Path | None, given: str | None = None) -> Any:
    """Load the run's tokenizer or the `given` one. A tokenizer's own code is never run.

    The result is None for a null tokenizer, or if `given` is "none".
    """
    if given is not None:
        return None if given == NO_TOKENIZER else _load(given)
    if (kind := arguments.get("tokenizer_type")) == NULL:
        return None
    cause = f"transformers has no exact equivalent of {kind}"
    try:
        if kind == "GPT2BPETokenizer":
            return _with_additions(_load_bpe(assets, arguments), arguments)
        if assets and (assets / "tokenizer_config.json").exists():
            return _with_additions(_load(str(assets)), arguments)
        if kind in (HUGGING_FACE, "SFTTokenizer") and not arguments.get("vocab_file"):
            return _with_additions(_load(str(arguments.get("tokenizer_model"))), arguments)
    except (DirgeoError, OSError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
    raise DirgeoError(
        f"The checkpoint's tokenizer cannot be exported: {cause}.\n"
        f"Pass --tokenizer NAME_OR_DIR, or pass --tokenizer {NO_TOKENIZER} to export no tokenizer."
    )


def as_trained(tokenizer: Any, arguments: Mapping[str, Any]) -> tuple[Any, list[str]]:
    """Stop the tokenizer from adding tokens, such as a BOS, that the run left out. Also return a note."""
    left_out = arguments.get("tokenizer_hf_no_include_special_tokens")
    if tokenizer is None or not (left_out or arguments.get("tokenizer_type") in _WITHOUT_SPECIAL_TOKENS):
        return tokenizer, []
    if not (added := tokenizer.convert_ids_to_tokens(tokenizer.encode(""))):
        return tokenizer, []
    fault = f"The run did not add {' '.join(added)} (a BOS or an EOS) to its texts"
    if not tokenizer.is_fast:
        return tokenizer, [f"{fault}, and this tokenizer does. Call it with add_special_tokens=False."]
    # In the plain class, because a family's own class would put its template back when it is loaded.
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    backend.post_processor = None
    roles = dict(tokenizer.special_tokens_map)
    plain = PreTrainedTokenizerFast(tokenizer_object=backend, **roles)
    for name in ("chat_template", "model_max_length", "padding_side", "clean_up_tokenization_spaces"):
        setattr(plain, name, getattr(tokenizer, name))
    return plain, [f"{fault}, so the export's tokenizer does not either."]


def _load(name: str) -> Any:
    return read_tokenizer(resolve_tokenizer(name))


def _load_bpe(assets: Path | None, arguments: Mapping[str, Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, argument in (("vocab.json", "vocab_file"), ("merges.txt", "merge_file")):
            source = assets / name if assets and (assets / name).exists() else str(arguments.get(argument))
            shutil.copyfile(source, Path(folder, name))
        return GPT2Tokenizer.from_pretrained(folder)


def _with_additions(tokenizer: Any, arguments: Mapping[str, Any]) -> Any:
    """Add the special tokens and the chat template that the run's flags added to its tokenizer."""
    if special := arguments.get("special_tokens"):
        tokenizer.add_tokens(list(special), special_tokens=True)
    if template := arguments.get("chat_template"):
        tokenizer.chat_template = template
    return tokenizer


def is_replaced(tokenizer: Any, model_type: str) -> bool:
    """Return whether AutoTokenizer would encode differently. For some families it ignores the saved class."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        loaded = read_tokenizer(folder, config=CONFIG_MAPPING[model_type]())
    return len(loaded) != len(tokenizer) or loaded.encode(PROBE) != tokenizer.encode(PROBE)


def tokens_without_rows(tokenizer: Any, rows: int, remedy: str = "") -> list[str]:
    """Return a note on added tokens that the embedding has no rows for. Refuse if ordinary tokens lack rows.

    Tokens are often added for a later stage, such as chat, and the model is complete without them.
    """
    beyond = sorted((number, token) for token, number in tokenizer.get_vocab().items() if number >= rows)
    if not beyond:
        return []
    fault = f"The tokenizer has ids up to {beyond[-1][0]:,}, and the embedding has {rows:,} rows"
    if not {token for _, token in beyond} <= tokenizer.get_added_vocab().keys():
        raise NotExportableError(
            f"{fault}. {remedy}", f"t{fault[1:]}, unless the export is given --tokenizer none"
        )
    return [
        f"{fault}. The model cannot read or write the added token {beyond[0][1]}, or any token after it. To "
        "train them, first call resize_token_embeddings on the Hugging Face model."
    ]


def real_vocabulary(arguments: Mapping[str, Any], tokenizer: Any, rows: int) -> tuple[int, list[str]]:
    """Count the embedding's rows that are tokens and not padding, with notes. A doubtful row is kept."""
    needed = 0 if tokenizer is None else vocabulary_size(tokenizer)
    if needed > rows:
        remedy = "Pass the --tokenizer that the data was made with, or --tokenizer none."
        return rows, tokens_without_rows(tokenizer, rows, remedy)
    stated = arguments.get("vocab_size") or 0
    if arguments.get("tokenizer_type") == NULL and stated:
        # Older releases, which have no flag for the end token, put it after the stated vocabulary.
        stated += "null_tokenizer_eod_id" not in arguments
        return min(rows, max(stated, needed)), []
    if tokenizer is None:
        return rows, []
    multiple = arguments.get("make_vocab_size_divisible_by", 128) * arguments.get(
        "tensor_model_parallel_size", 1
    )
    if stated >= needed or rows - needed < multiple:
        return min(rows, max(stated, needed)), []
    return rows, [
        f"The tokenizer has {needed:,} tokens, and the embedding has {rows:,} rows. The difference is more "
        "than padding would add. All rows are kept. Check that this is the tokenizer that the data was "
        "made with."
    ]
