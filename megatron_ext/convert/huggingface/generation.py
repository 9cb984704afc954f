"""Decide an export's special tokens and generation settings, from its run and from any imported model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers

from ...checkpoints.origin import Origin
from ...hf.as_trained import trained_context
from ...hf.card import inherited_from
from ...hf.model_files import find_file, read_json
from ...matching.tokenizer import NULL, PROBE
from ...tokenizer import end_of_document_id

_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclass
class Generation:
    ids: dict[str, Any]
    """For config.json. Each is stated, even as None: a family's default is from another vocabulary."""
    settings: dict[str, Any]
    """For generation_config.json."""
    notes: list[str] = field(default_factory=list)

    def stop_at(self, token: int | None) -> None:
        stated = self.settings.get("eos_token_id")
        ends = stated if isinstance(stated, list) else [] if stated is None else [stated]
        if token is not None and token not in ends:
            self.settings["eos_token_id"] = [*ends, token] if ends else token


def origin_of(source: str | Path, model_type: str, config: Any, tokenizer: Any) -> Origin:
    """Collect what an import must keep of a model, apart from its weights and its tokenizer's files."""
    path = find_file(source, "generation_config.json")
    roles = {} if tokenizer is None else tokenizer.special_tokens_map
    return Origin(
        model_type=model_type,
        ids={name: getattr(config, name, None) for name in _IDS},
        generation=read_json(path) if path else None,
        special_tokens={
            role: [token, tokenizer.convert_tokens_to_ids(token)] for role, token in roles.items()
        },
        card=inherited_from(source),
        context=trained_context(config),
    )


def generation_for(
    arguments: Mapping[str, Any],
    tokenizer: Any,
    in_training: Any,
    origin: Origin | None,
    iteration: int | None,
) -> Generation:
    """Decide the settings, and restore the special tokens of `tokenizer`, which is the export's.

    `in_training` is the run's own tokenizer, if it can be read.
    """
    if origin and _has_same_tokens(origin, tokenizer):
        generation = _as_imported(origin, tokenizer)
    else:
        generation = _from_tokenizer(arguments, tokenizer)
        if origin:
            generation.notes.append(
                "The imported model had other special tokens, so its generation settings are left out."
            )
    if iteration or not origin:  # an import that was never trained comes back as it was
        generation.stop_at(_trained_end(arguments, tokenizer, in_training))
    if tokenizer is not None and tokenizer.encode(PROBE)[-1:] == [tokenizer.eos_token_id]:
        generation.notes.append(
            f"The tokenizer ends every text with {tokenizer.eos_token}, as in training. The model reads "
            "that token as the end of a document. So before you generate, remove the last id of the prompt."
        )
    return generation


def _has_same_tokens(origin: Origin, tokenizer: Any) -> bool:
    vocabulary = {} if tokenizer is None else tokenizer.get_vocab()
    return tokenizer is None or all(
        vocabulary.get(x) == number for x, number in origin.special_tokens.values()
    )


def _as_imported(origin: Origin, tokenizer: Any) -> Generation:
    if tokenizer is not None and origin.special_tokens:
        # Megatron's copy fills a missing role from its twin, such as the separator from the end token.
        for role, twin in (("sep_token", "eos_token"), ("cls_token", "bos_token")):
            for absent, present in ((role, twin), (twin, role)):
                if absent not in origin.special_tokens and getattr(tokenizer, absent) == getattr(
                    tokenizer, present
                ):
                    setattr(tokenizer, absent, None)
    stated = {name: value for name, value in origin.ids.items() if value is not None}
    return Generation(dict(origin.ids), dict(origin.generation or stated))


def _from_tokenizer(arguments: Mapping[str, Any], tokenizer: Any) -> Generation:
    bos, eos, pad = None, _null_end(arguments), None
    if tokenizer is not None:
        eos, pad = end_of_document_id(tokenizer), tokenizer.pad_token_id
        if arguments.get("tokenizer_hf_no_include_special_tokens") and _has_no_use_for_bos(tokenizer):
            tokenizer.bos_token = None  # so that scoring starts a text as training did, after an end token
        bos = tokenizer.bos_token_id
    # The config's padding token gets no gradient in fine-tuning, which must not happen to the end token.
    ids = dict(zip(_IDS, (bos, eos, None if pad == eos else pad), strict=True))
    settings = transformers.GenerationConfig(**{**ids, "pad_token_id": eos if pad is None else pad})
    return Generation(ids, settings.to_diff_dict())


def _has_no_use_for_bos(tokenizer: Any) -> bool:
    return tokenizer.bos_token != tokenizer.eos_token and "bos_token" not in str(tokenizer.chat_template)


def _trained_end(arguments: Mapping[str, Any], tokenizer: Any, in_training: Any) -> int | None:
    """Return the id that ended the run's documents."""
    if in_training is not None:
        return end_of_document_id(in_training)
    # With a null tokenizer, the last id is only a default. Another tokenizer's data has another end id.
    if tokenizer is None or arguments.get("null_tokenizer_eod_id") is not None:
        return _null_end(arguments)
    return None


def _null_end(arguments: Mapping[str, Any]) -> int | None:
    if arguments.get("tokenizer_type") != NULL:
        return None
    if "null_tokenizer_eod_id" not in arguments:  # older releases put it after the stated vocabulary
        return arguments.get("vocab_size")
    stated = arguments["null_tokenizer_eod_id"]
    return arguments["vocab_size"] - 1 if stated is None else stated
