"""Find the settings in which a launch differs from its checkpoint, and the changes that the user declared."""

import difflib
import shlex
from argparse import Action, Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...checkpoints.metadata import is_placeholder
from ...errors import Refusal
from ...settings.definition import DATA_PATHS, Difference, Part, RunDefinition, part_of
from ...settings.setting import Effect, flag_of
from ...settings.table import SETTINGS
from .start import Start

CHANGE = "--dirgeo-change"
TENSORS, EDIT = "tensors", "edit"
"""Words that --dirgeo-change accepts in addition to the names of flags."""
TOKENIZER_FILES = {
    "tokenizer_model": "tokenizer.model",
    "vocab_file": "vocab.json",
    "merge_file": "merges.txt",
}
"""Each setting, and the name of Megatron's copy of that file in a checkpoint."""
SCHEDULE = frozenset(
    [
        "lr",
        "min_lr",
        "decoupled_lr",
        "decoupled_min_lr",
        "max_steps",
        "lr_decay_style",
        "lr_decay_iters",
        "lr_decay_samples",
        "lr_warmup_init",
        "lr_warmup_fraction",
        "lr_warmup_iters",
        "lr_warmup_samples",
        "lr_wsd_decay_style",
        "lr_wsd_decay_iters",
        "lr_wsd_decay_samples",
        "step_lr_rescale_schedule",
        "step_lr_rescale_warmup_samples",
        "weight_decay",
        "start_weight_decay",
        "end_weight_decay",
        "weight_decay_incr_style",
    ]
)
LENGTH = frozenset({"train_iters", "train_samples", "train_full_dataset"})
BATCH = frozenset({"global_batch_size", "step_batch_size_schedule"})
_OTHER_NAMES = {"tokenizer": "tokenizer_model", "data": "data_path", TENSORS: TENSORS, EDIT: EDIT}
_EDIT_FLAGS = ("site", "parallel_scale", "perp_scale", "scope", "layers")
_LONGEST_LIST = 6


@dataclass(frozen=True)
class GivenFlags:
    """Which settings the user has typed, and which the user has declared as changed."""

    actions: Mapping[str, Action] = field(default_factory=dict)
    typed: frozenset[str] = frozenset()
    declared: frozenset[str] = frozenset()
    """The settings that are listed in --dirgeo-change."""

    def name_of(self, setting: str) -> str:
        """Return the word that --dirgeo-change accepts for a setting."""
        return self._flag(setting).removeprefix("--")

    def shown(self, setting: str, value: Any) -> str:
        """Return the command-line words that set a setting to this value."""
        action, flag = self.actions.get(setting), self._flag(setting)
        if action and action.nargs == 0:
            return flag if bool(value) == bool(action.const or action.const is None) else f"no {flag}"
        if value is None or value == []:
            return f"no {flag}"
        if not isinstance(value, list | tuple):
            return f"{flag} {shlex.quote(str(value))}"
        words = [str(item) for item in value]
        if action and action.nargs is None:  # one word, which the flag's type splits
            return (
                f"{flag} {shlex.quote(','.join(words) if setting != 'moe_layer_freq' else str(list(value)))}"
            )
        return f"{flag} {shlex.join(words[:_LONGEST_LIST])}{' ...' if words[_LONGEST_LIST:] else ''}"

    def _flag(self, setting: str) -> str:
        spellings = self.actions[setting].option_strings if setting in self.actions else []
        return flag_of(setting) if flag_of(setting) in spellings or not spellings else spellings[0]


def declared_settings(
    words: Sequence[str], options: Mapping[str, Action]
) -> tuple[frozenset[str], list[Refusal]]:
    """Return the settings that are listed in --dirgeo-change. `options` has each flag's action."""
    known = {action.dest: action.dest for action in options.values()} | _OTHER_NAMES
    known |= {_key(flag): action.dest for flag, action in options.items()}
    known |= {name: EDIT for flag in _EDIT_FLAGS for name in (flag, f"dirgeo_{flag}")}
    names = [_key(name) for word in words for name in word.replace(",", " ").split()]
    return frozenset(known[name] for name in names if name in known), list(_unknown(names, known))


def _key(word: str) -> str:
    return word.strip("-.").replace("-", "_")


def _unknown(names: Sequence[str], known: Mapping[str, str]) -> Iterator[Refusal]:
    for name in names:
        if name not in known:
            similar = [x.replace("_", "-") for x in difflib.get_close_matches(name, known, n=1, cutoff=0.7)]
            remedy = (
                f"Use {similar[0]} if you meant that" if similar else "Use a flag's name, such as seq-length"
            )
            yield Refusal(True, f"{CHANGE} {name.replace('_', '-')} does not match any flag", remedy)


@dataclass(frozen=True)
class Changes:
    flags: GivenFlags = field(default_factory=GivenFlags)
    differences: Mapping[str, Difference] = field(default_factory=dict)
    """The settings whose values differ. The tokenizer and the token files are compared by content, later."""

    @classmethod
    def between(cls, start: Start | None, args: Namespace, flags: GivenFlags) -> "Changes":
        if start is None or start.arguments is None:
            return cls(flags)
        # An import saves only what its model needs, so the model's other settings were at their defaults.
        unsaved = {name: flags.actions[name].default for name in flags.typed if part_of(name) is Part.MODEL}
        saved = unsaved | dict(RunDefinition.of(vars(start.arguments)).settings)
        found = RunDefinition(saved).differences(RunDefinition(vars(args)))
        return cls(flags, {x.name: x for x in found if _counts(x, start, saved, vars(args))})

    def of_typed_flags(self) -> "Changes":
        """Keep only the typed flags' changes. If Megatron refused the flags, it derived no other settings."""
        return Changes(
            self.flags, {name: x for name, x in self.differences.items() if name in self.flags.typed}
        )

    def by_value(self) -> list[Difference]:
        """Return the differences, except for the flags that only locate the tokenizer and the data."""
        return [
            x for x in self.differences.values() if x.part is not Part.TOKENIZER and x.name not in DATA_PATHS
        ]

    def in_words(self, *parts: Part) -> str:
        """Describe the changes in `parts`. For `Part.EXECUTION`, list only the flags that the user typed."""
        typed = self.flags.typed
        changed = (
            x
            for x in self.by_value()
            if x.part in parts and (x.part is not Part.EXECUTION or x.name in typed)
        )
        shown = self.flags.shown
        return ", ".join(f"{shown(x.name, x.new)} in place of {shown(x.name, x.old)}" for x in changed)


def _counts(difference: Difference, start: Start, saved: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    name, part, old, new = difference
    if is_placeholder(old) or (name == "padded_vocab_size" and None in (old, new)):
        return False
    if not start.weights_only:
        return True
    row = SETTINGS[name]
    is_off = row.effect is Effect.FUNCTION and not (row.is_on(saved) or row.is_on(now))
    return part in (Part.MODEL, Part.TOKENIZER) and not is_off
