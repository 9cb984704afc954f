"""Read the command line, also one that was written for Megatron-DeepSpeed or for an older Megatron."""

import difflib
import sys
from argparse import Action, ArgumentError, ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from megatron.training.arguments import parse_args

from ..errors import Refusal, summarize
from ..settings.foreign import NEEDLESS, REPLACED, TRANSLATED
from ..settings.unused import REFUSED, why_unused
from .flags import PREFIX, add_flags
from .resume.changes import CHANGE, EDIT, Flags, declared_settings


@dataclass
class CommandLine:
    args: Namespace = field(default_factory=Namespace)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    """Their flags are left out of `args`, so that the other checks can add to the same message."""
    changed: dict[str, str] = field(default_factory=dict)
    """Each argument that is not at its default -> the flag as it was typed."""
    flags: Flags = field(default_factory=Flags)

    def unused_flags(self) -> list[str]:
        """Name the flags that will do nothing. Call it once `args` is complete."""
        by_reason: dict[str, list[str]] = {}
        for name, flag in self.changed.items():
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
        # That flag's translation has a number of layers, which any other flag must override.
        given = sorted(_by_flag(typed[1:]), key=lambda words: words[0] != "--checkpoint-activations")
        kept = [each for words in given for each in _understood(words, parser, line)]
        used.update((words[0], known[words[0]]) for words in kept if words[0] in known)
        line.warnings += _repeated_edit_flags(kept)
        parser.exit_on_error = True
        sys.argv[1:] = [word for words in kept for word in _for_argparse(words)]
        return parser

    try:
        line.args = parse_args(prepare)
    finally:
        sys.argv[:] = typed
    for flag, action in used.items():
        if getattr(line.args, action.dest, action.default) != action.default:
            line.changed[action.dest] = flag
    if line.args.tokenizer_type is None and line.args.vocab_file and line.args.merge_file:
        line.args.tokenizer_type = "GPT2BPETokenizer"
        line.notes.append("picked: --tokenizer-type GPT2BPETokenizer, as Megatron's pretrain_gpt.py does")
    declared, unknown = declared_settings(line.args.dirgeo_change, known)
    line.refusals += unknown
    line.args.dirgeo_change_edit |= EDIT in declared
    actions = {action.dest: action for action in reversed(known.values())}
    line.flags = Flags(actions, frozenset(action.dest for action in used.values()), declared)
    return line


def _by_flag(words: Sequence[str]) -> list[list[str]]:
    """Split words into flags, each with its values.

    argparse stops at its first fault and knows nothing of another program's flags. Given one flag at a time,
    it lets one message name every fault.
    """
    groups: list[list[str]] = []
    for word in words:
        # As argparse does, take a word with a space in it for a value.
        if word.startswith("--") and " " not in word.partition("=")[0]:
            groups.append(word.split("=", 1))
        elif groups and word != "-h":
            groups[-1].append(word)
        else:
            groups.append([word])
    return groups


def _for_argparse(words: list[str]) -> list[str]:
    """A value that starts with a dash must stay joined to its flag."""
    return ["=".join(words)] if len(words) == 2 and words[1].startswith("-") else words


def _understood(words: list[str], parser: ArgumentParser, line: CommandLine) -> list[list[str]]:
    """Return what Megatron's parser should see in place of one flag and its values."""
    flag, *values = words
    text, known = " ".join(words), parser._option_string_actions
    key = next((key for key in (text, flag) if key in TRANSLATED | NEEDLESS | REPLACED), None)
    if key in TRANSLATED:
        replacement = [*TRANSLATED[key].split(), *(values if key == flag else [])]
        line.notes.append(f"translated: {text} as {' '.join(replacement)}")
        return _by_flag(replacement)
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
    """Give each choice the case in which Megatron has it."""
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
        fault = extra and f"{' '.join(extra)} is more than it takes"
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
    last.pop(CHANGE, None)  # its names add up
    for flag, holds in last.items():
        if lost := [" ".join(words[1:]) for words in groups if words[0] == flag and words != holds]:
            advice = f" To edit several sites, list them after one {flag}." if flag.endswith("site") else ""
            yield (
                f"{flag} is given more than once. The last holds: {' '.join(holds[1:])}, "
                f"and not {' or '.join(lost)}.{advice}"
            )
