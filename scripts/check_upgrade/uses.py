"""Read from dirgeo's source what it imports, calls, patches and overrides in another library."""

import ast
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from megatron_ext.compat.private_names import PRIVATE_NAMES, PRIVATE_ON_OBJECTS

ROOT = Path(__file__).resolve().parents[2]


class Call(NamedTuple):
    positional: int
    keywords: tuple[str, ...]
    is_whole: bool
    """False if `*` or `**` passes more."""


class Use(NamedTuple):
    name: str
    """A dotted path."""
    place: str
    replaced: bool = False
    """Whether dirgeo patches or overrides it, and so depends on what its code does."""
    call: Call | None = None


def source_files() -> list[Path]:
    return sorted(path for folder in ("megatron_ext", "examples") for path in (ROOT / folder).rglob("*.py"))


def find_uses(library: str, files: Iterable[Path]) -> list[Use]:
    """Some of these may not exist in any release, such as a method that a subclass only adds."""
    uses = [use for path in files if library in path.read_text() for use in _Scan(path).uses()]
    for owner, names in PRIVATE_NAMES.items():
        place = "megatron_ext/compat/private_names.py"
        uses += [Use(f"{owner.replace(':', '.')}.{name}", place) for name in names.split()]
    # Megatron-Bridge shares the name `megatron`, but is another distribution, with tests of its own.
    own = (use for use in uses if not f"{use.name}.".startswith("megatron.bridge."))
    return [use for use in own if use.name.partition(".")[0] == library]


def find_members(files: Iterable[Path]) -> dict[str, str]:
    """Map each word that may name a member of a library's object to its first place in the source.

    The source does not say what an object is. So these are all its attributes, keywords and strings, but for
    those that dirgeo defines itself and does not take from `super()`.
    """
    members: dict[str, str] = {}
    own, inherited = set(), set(" ".join([*PRIVATE_NAMES.values(), *PRIVATE_ON_OBJECTS.values()]).split())
    for path in files:
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.FunctionDef(word) | ast.arg(word) | ast.Name(word, ast.Store()):
                    own.add(word)
                case ast.Attribute(ast.Call(ast.Name("super")), word) if not word.endswith("__"):
                    inherited.add(word)
                    members.setdefault(word, _place(path, node))
                case ast.Attribute(attr=word) | ast.keyword(str(word)) | ast.Constant(str(word)):
                    members.setdefault(word, _place(path, node))
    return {
        word: place
        for word, place in members.items()
        if word in inherited or (word.isidentifier() and word[0] != "_" and word not in own)
    }


def _place(path: Path, node: ast.AST) -> str:
    return f"{str(path).removeprefix(f'{ROOT}/')}:{getattr(node, 'lineno', 1)}"


def _methods(body: list[ast.stmt]) -> list[ast.FunctionDef]:
    return [node for node in body if isinstance(node, ast.FunctionDef)]


class _Scan:
    """One file. Its names are looked up without regard to scope, which is right for imports."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.nodes = list(ast.walk(ast.parse(path.read_bytes())))
        self.bound: dict[str, list[str]] = {}
        self.imports = list(self._read_imports())
        for node in self.nodes:
            match node:
                case ast.For(ast.Name(name), ast.Tuple(items)):  # several classes that get one patch
                    self.bound[name] = [path for item in items for path in self._paths(item)]

    def _read_imports(self) -> Iterator[Use]:
        for node in self.nodes:
            match node:
                case ast.Import(aliases):
                    for alias in aliases:
                        top = alias.name.partition(".")[0]
                        self.bound[alias.asname or top] = [alias.name if alias.asname else top]
                        yield Use(alias.name, _place(self.path, node))
                case ast.ImportFrom(str(module), aliases, 0):
                    for alias in aliases:
                        self.bound[alias.asname or alias.name] = [f"{module}.{alias.name}"]
                        yield Use(f"{module}.{alias.name}", _place(self.path, node))

    def _paths(self, node: ast.expr) -> list[str]:
        match node:
            case ast.Name(name):
                return self.bound.get(name, [])
            case ast.Attribute(owner, name):
                return [f"{path}.{name}" for path in self._paths(owner)]
        return []

    def uses(self) -> Iterator[Use]:
        yield from self.imports
        for node in self.nodes:
            if not isinstance(node, ast.Attribute | ast.Constant | ast.Call | ast.ClassDef):
                continue
            place = _place(self.path, node)
            for owner, name in self._replaced_by(node):
                yield from (Use(f"{path}.{name}", place, replaced=True) for path in self._paths(owner))
            match node:
                case ast.Attribute():
                    yield from (Use(path, place) for path in self._paths(node))
                case ast.Constant(str(text)) if re.fullmatch(r"\w+(\.\w+)+", text):
                    yield Use(text, place)
                case ast.Call(function, arguments, keywords):
                    plain = [each for each in arguments if not isinstance(each, ast.Starred)]
                    named = tuple(keyword.arg for keyword in keywords if keyword.arg)
                    call = Call(len(plain), named, len(plain) + len(named) == len(arguments) + len(keywords))
                    yield from (Use(path, place, call=call) for path in self._paths(function))

    @staticmethod
    def _replaced_by(node: ast.AST) -> list[tuple[ast.expr, str]]:
        match node:
            case ast.Call(ast.Name("patch" | "patched"), [owner], keywords):
                return [(owner, keyword.arg) for keyword in keywords if keyword.arg]
            case ast.Call(ast.Name("wrap"), [owner, ast.Constant(str(name))]):
                return [(owner, name)]
            case ast.ClassDef(bases=bases, body=body):
                return [(base, method.name) for base in bases for method in _methods(body)]
        return []
