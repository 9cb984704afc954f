"""Take access tokens, keys and passwords out of what dirgeo stores or prints.

A secret is recognised by the name of its key, flag or variable, by its place in a URL, or by its form.
"""

import os
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

HIDDEN = "<hidden>"

_SECRET_NAME = re.compile(
    r"(.*_)?(token|secret|password|passwd|passphrase|credentials?|authorization|cookie|sig|signature"
    r"|connection_string|(api|access|secret|private|account|auth|wandb)_?key(_id)?)"
)
# A token of the vocabulary, or a count for each token.
_TEXT_TOKEN = re.compile(
    r"(.*_)?(bos|eos|eod|eot|pad|unk|sep|cls|mask|start|end|prefix|middle|suffix|image|per)_token"
)
_URL_USER = re.compile(r"(?<=://)[^/\s?#]+(?=@)")
_KNOWN_FORMS = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|wandb_v1_\w{30,}"
    r"|nvapi-[\w-]{30,}|(AKIA|ASIA)[A-Z0-9]{16})\b|(?<=\bBearer )[\w.~+/=-]+"
)
# The start of NAME=value, "name": "value" and --name value.
_NAMED = re.compile(r"""(?<![\w-])(?:(--[\w-]+)[ \t]+(?!--)|([\w-]+)(?:=|["']\s*:\s*(?=["'])))""")
_VALUE = re.compile(r"""(["'])(?:\\.|(?!\1).)*\1|[^\s&,;"']+""")
_SHORTEST_KNOWN = 8  # a shorter value, such as "1" or "none", also appears in harmless text


@lru_cache(4096)  # every call of `redacted` asks about the whole environment
def names_a_secret(name: object) -> bool:
    """Return whether a key, a flag or an environment variable of this name holds a secret."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", str(name)).lower()
    return bool(_SECRET_NAME.fullmatch(words)) and not _TEXT_TOKEN.fullmatch(words)


def redacted(value: Any, given: Any = None) -> Any:
    """Return a copy of `value` with `HIDDEN` in place of each secret.

    Args:
        value: a text, or mappings, lists and tuples of any depth. A list may be a command's words.
        given: settings that `value` may quote, as another library's error does. Their secrets are hidden
            wherever they appear, and so are the secrets in the environment.
    """
    known = {secret for secret in _secrets_in([dict(os.environ), given]) if len(secret) >= _SHORTEST_KNOWN}
    return _redacted(value, sorted(known, key=len, reverse=True))


def _redacted(value: Any, known: list[str], is_secret: bool = False) -> Any:
    if isinstance(value, str):
        return HIDDEN if is_secret and value else _redacted_text(value, known)
    if isinstance(value, Mapping):
        return {
            _redacted(key, known): _redacted(item, known, is_secret or names_a_secret(key))
            for key, item in value.items()
        }
    if type(value) in (list, tuple):
        return type(value)(
            _redacted(item, known, is_secret or _is_value_of_secret_flag(item, before))
            for before, item in zip((None, *value), value, strict=False)
        )
    return value


def _is_value_of_secret_flag(word: object, before: object) -> bool:
    is_flag = isinstance(before, str) and before.startswith("--") and "=" not in before
    return is_flag and names_a_secret(before) and not str(word).startswith("--")


def _redacted_text(text: str, known: list[str]) -> str:
    for secret in known:
        text = text.replace(secret, HIDDEN)
    text = _KNOWN_FORMS.sub(HIDDEN, _URL_USER.sub(HIDDEN, text))
    for named in reversed(list(_NAMED.finditer(text))):
        if names_a_secret(named[1] or named[2]) and (value := _VALUE.match(text, named.end())):
            quote = value[1] or ""
            text = f"{text[: value.start()]}{quote}{HIDDEN}{quote}{text[value.end() :]}"
    return text


def _secrets_in(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets_in(item, is_secret or names_a_secret(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets_in(item, is_secret)
    # Some variables, such as GOOGLE_APPLICATION_CREDENTIALS, hold a file's path.
    elif is_secret and isinstance(value, str) and not value.startswith("/"):
        yield value
