"""Read the command line and its files, also those written for Megatron-DeepSpeed or an older Megatron."""

import difflib
import sys
from argparse import Action, ArgumentError, ArgumentParser, Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from megatron.training.arguments import parse_args

from ..config_file import OFF, Entry, dashed, split_flags, with_configs
from ..errors import Refusal, summarize
from ..settings.foreign import NEEDLESS, REPLACED, TRANSLATED
from ..settings.unused import REFUSED, why_unused
from .flags import PREFIX, add_flags
from .resume.changes import CHANGE, EDIT, GivenFlags, declared_settings

_SWITCHED: dict[str, list[str]] = {"true": [], "yes": [], "on": [], "false": [OFF], "no": [OFF], "off": [OFF]}


@dataclass
class CommandLine:
    args: Namespace = field(default_factory=Namespace)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    """Refused flags are left out of `args`, so that the other checks can run and add to the same message."""
    asked: dict[str, str] = field(default_factory=dict)
    """Each argument that the user asked something of -> the flag as it was typed."""
    flags: GivenFlags = field(default_factory=GivenFlags)
    entries: list[Entry] = field(default_factory=list)
    """The flags as the files and the command line give them."""

    def unused_flags(self) -> list[str]:
        """Return warnings about the flags that have no effect. Call it once `args` is complete."""
        by_reason: dict[str, list[str]] = {}
        for name, flag in self.asked.items():
            if reason := why_unused(name, vars(self.args)):
                by_reason.setdefault(reason, []).append(flag)
        return [f"ignored: {' '.join(flags)} ({reason})" for reason, flags in by_reason.items()]


def read_command_line() -> CommandLine:
    line, typed = CommandLine(), list(sys.argv)
    used: dict[str, Action] = {}
    known: dict[str, Action] = {}

    def prepare(parser: ArgumentParser) -> ArgumentParser:
        known.update(add_flags(parser)._option_string_actions)
        parser.exit_on_error = False
        line.entries = _in_parsers_terms(with_configs(typed[1:]), known, line)
        # --checkpoint-activations goes first: its translation sets a layer count that other flags override.
        given = sorted(_switched_on(line.entries, known), key=lambda x: x[0] != "--checkpoint-activations")
        # argparse stops at its first error. Parse one flag at a time, so that one message lists all errors.
        kept = [each for words in given for each in _understood(words, parser, line)]
        off = [[entry.flag] for entry in line.entries if entry.values == [OFF]]
        used.update((words[0], known[words[0]]) for words in kept + off if words[0] in known)
        line.warnings += _repeated_edit_flags(kept)
        parser.exit_on_error = True
        sys.argv[1:] = [word for words in kept for word in _for_argparse(words)]
        return parser

    try:
        line.args = parse_args(prepare)
    finally:
        sys.argv[:] = typed
    for flag, action in used.items():
        value = getattr(line.args, action.dest, action.default)
        # A value asks for something even if it is the default, as --num-query-groups 1 does. Zero does not.
        if value != action.default or (value and action.nargs != 0):
            line.asked[action.dest] = flag
    if line.args.tokenizer_type is None and line.args.vocab_file and line.args.merge_file:
        line.args.tokenizer_type = "GPT2BPETokenizer"
        line.notes.append("picked: --tokenizer-type GPT2BPETokenizer, as Megatron's pretrain_gpt.py does")
    declared, unknown = declared_settings(line.args.dirgeo_change, known)
    line.refusals += unknown
    line.args.dirgeo_change_edit |= EDIT in declared
    actions = {action.dest: action for action in reversed(known.values())}
    line.flags = GivenFlags(actions, frozenset(action.dest for action in used.values()), declared)
    return line


def _in_parsers_terms(
    entries: Sequence[Entry], known: Mapping[str, Action], line: CommandLine
) -> list[Entry]:
    """Spell each flag as the parser does. A switch gets no value if it is on, and `OFF` if it is off."""
    spellings = {dashed(flag): flag for flag in known}
    spelled = []
    for entry in entries:
        flag = entry.flag if entry.flag in known else spellings.get(dashed(entry.flag), entry.flag)
        values, positive = entry.values, flag.replace("--no-", "--", 1)
        if entry.sections is not None:
            line.refusals.append(Refusal(True, f"{flag} has nested keys", "Write each flag at the top level"))
            continue
        if flag not in known and positive in known and known[positive].nargs == 0 and not values:
            flag, values = positive, [OFF]
        elif flag in known and values and len(values) == 1:
            values = _one_value(values[0], known[flag])
        if values is not None or flag not in known:
            spelled.append(Entry(flag, values or [], entry.place))
    return spelled


def _one_value(value: str, action: Action) -> list[str]:
    if action.nargs == 0:
        return _SWITCHED.get(value.lower(), [value])
    is_path = action.dest.endswith("data_path") and not Path(f"{value}.idx").exists()
    takes_words = is_path or action.choices or action.type not in (None, str)
    return value.split() if action.nargs not in (None, "?") and takes_words else [value]


def _switched_on(entries: Sequence[Entry], known: Mapping[str, Action]) -> list[list[str]]:
    """Return each flag with its values, without the switches that are turned off."""
    groups: list[list[str]] = []
    for flag, values, *_ in entries:
        if values == [OFF] and (flag not in known or known[flag].nargs == 0):
            groups = [
                words
                for words in groups
                if words[0] != flag and known.get(words[0], 0) is not known.get(flag)
            ]
            if flag in known or any(flag in table for table in (TRANSLATED, NEEDLESS, REPLACED)):
                continue
        groups.append([flag, *(values or ())])
    return groups


def _for_argparse(words: list[str]) -> list[str]:
    return Entry(words[0], words[1:]).words


def _understood(words: list[str], parser: ArgumentParser, line: CommandLine) -> list[list[str]]:
    """Return what Megatron's parser should see in place of one flag and its values."""
    flag, *values = words
    text, known = " ".join(words), parser._option_string_actions
    key = next((key for key in (text, flag) if key in TRANSLATED | NEEDLESS | REPLACED), None)
    if key in TRANSLATED:
        replacement = [*TRANSLATED[key].split(), *(values if key == flag else [])]
        line.notes.append(f"translated: {text} as {' '.join(replacement)}")
        return [[flag, *(values or ())] for flag, values, *_ in split_flags(replacement)]
    if key in NEEDLESS:
        line.notes.append(f"{key} has no effect: {NEEDLESS[key]}")
    elif key in REPLACED:
        line.refusals.append(Refusal(True, f"{key} is not supported", REPLACED[key]))
    elif flag not in known:
        similar = difflib.get_close_matches(flag, known, n=1, cutoff=0.8)
        remedy = f"Use {similar[0]} if you meant that, or drop it" if similar else "Drop it, or see --help"
        line.refusals.append(Refusal(True, f"{flag} is not a flag of Megatron or of dirgeo", remedy))
    elif remedy := REFUSED.get(known[flag].dest, ""):
        line.refusals.append(Refusal(True, f"{flag} is not supported", remedy))
    else:
        return _accepted(_respelled(words, known[flag], line), parser, line)
    return []


def _respelled(words: list[str], action: Action, line: CommandLine) -> list[str]:
    """Convert each choice to the upper or lower case that Megatron uses."""
    flag, *values = words
    spellings = {choice.lower(): choice for choice in action.choices or () if isinstance(choice, str)}
    spelled = [
        value if value in spellings.values() else spellings.get(value.lower(), value) for value in values
    ]
    if spelled != values:
        line.notes.append(f"translated: {' '.join(words)} as {flag} {' '.join(spelled)}")
    return [flag, *spelled]


def _accepted(words: list[str], parser: ArgumentParser, line: CommandLine) -> list[list[str]]:
    """Return the flag if argparse takes it, and otherwise note why not."""
    choices = parser._option_string_actions[words[0]].choices
    try:
        _, extra = parser.parse_known_args(_for_argparse(words))
        fault = extra and f"it takes no further value, such as {extra[0]}"
    except ArgumentError as error:
        fault = error.message.partition(" (choose from")[0]
    except Exception as error:  # Megatron's converters also raise KeyError, AssertionError and SyntaxError
        fault = "invalid choice" if choices else summarize(error)
    if not fault:
        return [words]
    named = ", ".join(str(getattr(choice, "name", choice)) for choice in choices or ())
    remedy = f"Choose from {named}" if named else "See --help"
    line.refusals.append(Refusal(True, f"{' '.join(words)}: {fault}", remedy))
    return []


def _repeated_edit_flags(groups: list[list[str]]) -> Iterator[str]:
    last = {words[0]: words for words in groups if words[0].startswith(f"--{PREFIX}")}
    last.pop(CHANGE, None)  # repeating this flag adds to its list
    for flag, holds in last.items():
        if lost := [" ".join(words[1:]) for words in groups if words[0] == flag and words != holds]:
            advice = f" To edit several sites, list them after one {flag}." if flag.endswith("site") else ""
            yield (
                f"{flag} is given more than once. The last value is used: {' '.join(holds[1:])}, "
                f"and not {' or '.join(lost)}.{advice}"
            )
