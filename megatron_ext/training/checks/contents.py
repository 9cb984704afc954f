"""Identify the launch's tokenizer and data by their content, and compare them with the saved ones."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron.training import get_args, get_run_config, get_tokenizer

from ...digests import sampled_digest
from ...errors import DirgeoError
from ...matching.tokenizer import ASSETS, NULL, find_tokenizer
from ...settings.definition import (
    DATA_PATHS,
    TOKENIZER,
    TRAINING_DATA,
    VALIDATION_DATA,
    Blend,
    Difference,
    Part,
    RunDefinition,
    part_of,
)
from ...tokenizer import TokenizerDigest, Vocabulary
from ..cluster.agreement import on_first_rank
from ..resume.changes import Changes
from ..resume.data_order import DataOrder, Shard
from ..resume.data_position import plan_order, planned_state
from ..resume.start import Start
from ..rules.declarations import Undeclared
from .shards import ReadShard, read_shards

_READS_THE_END = ("eod_mask_loss", "reset_position_ids", "reset_attention_mask", "fim_data")


@dataclass
class Contents:
    definition: RunDefinition
    """Without its settings."""
    shards: dict[str, Shard]
    order: DataOrder | None = None
    differences: list[Difference] = field(default_factory=list)
    undeclared: list[Undeclared] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def examine_contents(start: Start | None, changes: Changes, alone: bool = False) -> Contents:
    """Read the tokenizer and the shards. Every rank must call it, unless they are not connected (`alone`)."""
    vocabulary = _vocabulary_of(get_tokenizer(), get_args())
    shards = read_shards(get_run_config(), vocabulary, alone)

    def judged() -> Contents:
        return _judged(vocabulary, shards, start, changes)

    return judged() if alone else on_first_rank(judged)


def _judged(
    vocabulary: Vocabulary | None, read: list[ReadShard], start: Start | None, changes: Changes
) -> Contents:
    args, megatrons = get_args(), get_tokenizer()
    shards = {each.shard.path: each.shard for each in read}
    tokenizer = vocabulary.digest() if vocabulary else TokenizerDigest(megatrons.vocab_size, megatrons.eod)
    now = RunDefinition({}, tokenizer, _blend_of(0, shards), _blend_of(1, shards))
    contents, declared = Contents(now, shards), _with_synonyms(changes.flags.declared)
    saved = RunDefinition.of(vars(start.arguments or Namespace()) if start else {})
    old_order, contents.order, broken = plan_order(shards, start, planned_state(start, args))
    found = [*_foreign_ends(read, tokenizer, old_order, saved if start and not start.finetune else None)]
    if start and (old := saved.tokenizer or _tokenizer_in(start, saved.settings)):
        found += _other_tokenizer(start, old, tokenizer, contents)
    if start and not (start.finetune or args.skip_train):
        contents.differences += [x for x in saved.differences(now) if x.part is not Part.TOKENIZER]
        if broken:
            found.append(Undeclared(str(broken), [name for name in broken.causes if name not in declared]))
            contents.notes.append(f"as declared, the data does not continue where it stopped. {broken.cost}")
        elif contents.order is None and any(x.name == TRAINING_DATA for x in contents.differences):
            found.append(Undeclared(f"The training data is not the one of {start.folder}.", [TRAINING_DATA]))
        found += _leaks(old_order, contents.order, saved, shards)
    contents.undeclared = [each for each in found if not declared.issuperset(each.names)]
    return contents


def _with_synonyms(declared: frozenset[str]) -> set[str]:
    """Add the implied names: declaring any tokenizer flag or data flag declares a change of that content."""
    names = set(declared)
    if any(part_of(name) is Part.TOKENIZER for name in declared):
        names.add(TOKENIZER)
    if declared & {*DATA_PATHS, "mock_data"} - {VALIDATION_DATA, "test_data_path"}:
        names.add(TRAINING_DATA)
    if declared & {"micro_batch_size", "data_sharding", "train_iters", "train_samples"}:
        names.add("dataloader_type")
    return names


def _vocabulary_of(megatrons: Any, args: Namespace) -> Vocabulary | None:
    if args.tokenizer_type == NULL:
        return None
    inner = megatrons
    while inner is not None and not hasattr(inner, "get_vocab"):
        inner = (
            vars(inner).get("_tokenizer") or vars(inner).get("tokenizer")
            if hasattr(inner, "__dict__")
            else None
        )
    if inner is None:  # SentencePiece or tiktoken
        tokens = {number: str(token) for number, token in megatrons.inv_vocab.items()}
        return Vocabulary(tokens, megatrons.eod)
    return Vocabulary.of(inner, special_tokens=not args.tokenizer_hf_no_include_special_tokens)


def _tokenizer_in(start: Start, saved: Mapping[str, Any]) -> TokenizerDigest | None:
    """Describe the tokenizer of a checkpoint that has not recorded it, by the copy that it holds."""
    if (
        saved.get("tokenizer_type") == NULL
        and (size := saved.get("vocab_size"))
        and "null_tokenizer_eod_id" in saved
    ):
        end = saved["null_tokenizer_eod_id"]
        return TokenizerDigest(size, size - 1 if end is None else end)
    if (assets := start.folder / ASSETS).is_dir():
        with suppress(DirgeoError):
            special_tokens = not saved.get("tokenizer_hf_no_include_special_tokens")
            return Vocabulary.of(find_tokenizer(saved, assets), special_tokens).digest()
    return None


def _other_tokenizer(
    start: Start, old: TokenizerDigest, new: TokenizerDigest, contents: Contents
) -> Iterator[Undeclared]:
    if old.tokens is None and new.size <= old.size and (start.weights_only or old.end == new.end):
        return  # the old ids had no text, and each new id has a row in the embedding
    if start.weights_only and new.tokens == old.tokens and new.size == old.size:
        return  # a new run may end its documents in another way
    if difference := old.difference_to(new):
        contents.differences.append(Difference(TOKENIZER, Part.TOKENIZER, list(old), list(new)))
        copy = (
            f" The checkpoint has a copy of its tokenizer in {start.folder / ASSETS}." if old.tokens else ""
        )
        fault = f"This launch's tokenizer is not the one that {start.folder} was trained with: {difference}."
        yield Undeclared(fault + copy, [TOKENIZER])


def _foreign_ends(
    read: list[ReadShard], tokenizer: TokenizerDigest, order: DataOrder | None, saved: RunDefinition | None
) -> Iterator[Undeclared]:
    """Find a shard whose end token shows that another tokenizer made it. Other tools record no tokenizer."""
    args = get_args()
    if tokenizer.tokens is None and not any(getattr(args, name) for name in _READS_THE_END):
        return
    accepted = {shard.digest for shard in order.shards} if order else set()
    accepted |= {digest for _, digest in (saved and saved.validation_data) or ()}
    for shard, _, end in read:
        if end is not None and shard.digest not in accepted:
            remedy = (
                "Pass the tokenizer that made these shards"
                if tokenizer.tokens
                else f"Pass --null-tokenizer-eod-id {end}"
            )
            fault = f"The documents of {shard.path} end with id {end}, and the tokenizer's end token is"
            yield Undeclared(f"{fault} {tokenizer.end}. {remedy}.", [TOKENIZER])
            return


def _leaks(
    old: DataOrder | None, new: DataOrder | None, saved: RunDefinition, shards: Mapping[str, Shard]
) -> Iterator[Undeclared]:
    """Find a new overlap between the validation shards and the run's past or present training shards."""
    if not (old and new) or new.split:
        return
    before = {*old.read_before, *(shard.identity for shard in old.shards)}
    was_validated = {digest for _, digest in saved.validation_data or ()}
    was_validated |= {shards[x].digest for x in saved.settings.get("valid_data_path") or () if x in shards}
    accepted = set() if old.split else before & was_validated
    trained = before | {shard.identity for shard in new.shards}
    for path in _paths_of(1)[0]:
        if path in shards and shards[path].digest in trained - accepted:
            yield Undeclared(f"Validation would read {path}, which this run trains on.", [VALIDATION_DATA])
            return


def _paths_of(split: int) -> tuple[list[str], list[float] | None]:
    data = get_run_config().data.dataset
    blend = data.blend or (data.blend_per_split or [None] * 3)[split]
    return blend or ([], None)


def _blend_of(split: int, shards: Mapping[str, Shard]) -> Blend:
    """Describe a split's blend by each file's share and identity. In object storage, that is its name."""
    paths, weights = _paths_of(split)
    shares = (
        [round(x / sum(weights), 12) for x in weights] if weights and len(paths) > 1 else [None] * len(paths)
    )

    def identity(path: str) -> str:
        return sampled_digest(Path(path)) if Path(path).is_file() else shards.get(path, Shard(path)).identity

    return [[share, identity(path)] for share, path in zip(shares, paths, strict=True)]
