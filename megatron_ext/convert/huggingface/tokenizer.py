"""Find the tokenizer that a checkpoint was trained with, its vocabulary size and its special ids."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, GPT2Tokenizer

from ...errors import DirgeoError
from ...tokenizer import end_of_document_id, read_tokenizer, resolve_tokenizer, vocabulary_size
from ..megatron.checkpoint import Checkpoint

ASSETS = "tokenizer"  # the folder in which Megatron keeps a copy, beside the shards
NO_TOKENIZER = "none"
NULL = "NullTokenizer"
HUGGING_FACE = "HuggingFaceTokenizer"
# Text on which tokenizers' rules for splitting and normalising differ.
_PROBE = "It's 2024, and THEY'LL pay $1000.50.\n\n    def f(x):\treturn x  # cafe\u0301 世界"


def find_tokenizer(checkpoint: Checkpoint, given: str | None) -> Any:
    """None for a null tokenizer, or if `given` is "none". A tokenizer's own code is never run."""
    if given is not None:
        return None if given == NO_TOKENIZER else _load(given)
    arguments, assets = checkpoint.arguments, checkpoint.folder / ASSETS
    if (kind := arguments.get("tokenizer_type")) == NULL:
        return None
    cause = f"transformers has no exact form of its {kind}"
    try:
        if kind == "GPT2BPETokenizer":
            return _with_additions(_load_bpe(assets, arguments), arguments)
        if (assets / "tokenizer_config.json").exists():
            return _with_additions(_load(str(assets)), arguments)
        if kind in (HUGGING_FACE, "SFTTokenizer") and not arguments.get("vocab_file"):
            return _with_additions(_load(str(arguments.get("tokenizer_model"))), arguments)
    except (DirgeoError, OSError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
    raise DirgeoError(
        f"The checkpoint's tokenizer cannot be exported: {cause}.\n"
        f"Name it with --tokenizer NAME_OR_DIR, or go without by --tokenizer {NO_TOKENIZER}."
    )


def _load(name: str) -> Any:
    return read_tokenizer(resolve_tokenizer(name))


def _load_bpe(assets: Path, arguments: Mapping[str, Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, argument in (("vocab.json", "vocab_file"), ("merges.txt", "merge_file")):
            source = assets / name if (assets / name).exists() else str(arguments.get(argument))
            shutil.copyfile(source, Path(folder, name))
        return GPT2Tokenizer.from_pretrained(folder)


def _with_additions(tokenizer: Any, arguments: Mapping[str, Any]) -> Any:
    """What Megatron's flags added to the tokenizer that they named."""
    if special := arguments.get("special_tokens"):
        tokenizer.add_tokens(list(special), special_tokens=True)
    if template := arguments.get("chat_template"):
        tokenizer.chat_template = template
    return tokenizer


def is_replaced(tokenizer: Any, model_type: str) -> bool:
    """Beside some configs AutoTokenizer builds the family's own class, whatever the tokenizer's files say."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        loaded = read_tokenizer(folder, config=CONFIG_MAPPING[model_type]())
    return len(loaded) != len(tokenizer) or loaded.encode(_PROBE) != tokenizer.encode(_PROBE)


def real_vocabulary(arguments: Mapping[str, Any], tokenizer: Any, rows: int) -> tuple[int, list[str]]:
    """How many of the embedding's rows are tokens, with notes. A row that might be one is kept."""
    needed = 0 if tokenizer is None else vocabulary_size(tokenizer)
    if needed > rows:
        raise DirgeoError(
            f"The tokenizer has ids up to {needed - 1:,}, and the checkpoint's embedding has {rows:,} rows. "
            "Pass the --tokenizer that the data was made with."
        )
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
        f"The tokenizer has {needed:,} tokens and the embedding {rows:,} rows, more than padding explains. "
        "All rows are kept. Check that this is the tokenizer that the data was made with."
    ]


def special_ids(arguments: Mapping[str, Any], tokenizer: Any) -> dict[str, int | None]:
    """Every id is stated, even as None: a family's default would be a token of another vocabulary."""
    bos = eos = pad = None
    if arguments.get("tokenizer_type") == NULL and tokenizer is None:
        if "null_tokenizer_eod_id" not in arguments:
            eos = arguments.get("vocab_size")
        elif (eos := arguments["null_tokenizer_eod_id"]) is None:
            eos = arguments["vocab_size"] - 1
    elif tokenizer is not None:
        bos, eos, pad = tokenizer.bos_token_id, end_of_document_id(tokenizer), tokenizer.pad_token_id
    return {"bos_token_id": bos, "eos_token_id": eos, "pad_token_id": pad}
