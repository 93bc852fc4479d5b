"""A user's code as a part of the run: hashes that tell when it has changed, and a copy of it."""

import ast
import contextlib
import enum
import functools
import hashlib
import inspect
import io
import itertools
import os
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from hybridrl.core import plugins, user_modules
from hybridrl.core.config import secrets
from hybridrl.core.config.recipe import Recipe
from hybridrl.core.import_graph import imported_by, is_the_users
from hybridrl.core.redaction import HIDDEN, redacted

_WITHOUT_FILE = "interactive.py"
_LENGTH = ("steps", "epochs", "train.steps", "train.epochs")
_DIFFER_AT_EVERY_START = {
    *("time", "monotonic", "perf_counter", "now", "today", "strftime"),
    *("uuid4", "getpid", "gethostname", "mkdtemp"),
}


def scoring_code(recipe: Recipe) -> list[Any]:
    """List the user's code that an evaluation needs too, as names or objects."""
    named = [part.name for part in recipe.reward]
    own = [source.reward for source in recipe.data.train or ()]
    played = recipe.environment.name, recipe.environment.agent, *recipe.environment.tools
    return [x for x in (*named, *own, *played, *_scripts_in(recipe.environment.command)) if x]


def _scripts_in(command: str | Sequence[str] | None) -> list[str]:
    """Name the Python files that a command's words name, so that an edit of one is noticed."""
    words = re.split(r"""[\s'";&|]+""", command) if isinstance(command, str) else command or ()
    return [f"{word}:__main__" for word in words if word.endswith(".py") and os.path.isfile(word)]


def training_code(recipe: Recipe) -> list[Any]:
    roles = [role.group or role.worker for role in recipe.roles.values()]
    named = recipe.algorithm.advantage, recipe.algorithm.loss, recipe.curriculum.hook
    return [x for x in (*named, *roles) if x]


def hash_of(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16]


class UserCode:
    """The functions and classes that a recipe names, once they have been loaded."""

    @classmethod
    def of(cls, recipe: Recipe, own_loop: Callable[..., None] | None = None) -> Self:
        code = cls([*scoring_code(recipe), *training_code(recipe), own_loop])
        user_modules.check_up_to_date(code._files)
        return code

    def __init__(self, targets: list[Any]) -> None:
        self.hashes: dict[str, str] = {}
        """For each, as `file.py:name`, a hash of its file's bytes."""
        self.definitions: dict[str, str] = {}
        """For each, the way in which it was hashed, and a hash of what it does."""
        self._files: dict[Path, None] = {}
        self._cells: dict[str, None] = {}
        self._used: set[str] = set()
        for target in targets:
            if target is not None and (callable(target) or ":" in target):
                self._add(target)

    def copies(self) -> dict[str, str]:
        """Return the text of each file, by a relative path, with its secrets taken out."""
        texts: dict[str, str] = {}
        for file in self._files:
            outside = next(x for x in file.parents if not (x / "__init__.py").exists())
            name = str(file.relative_to(outside))
            name = f"{file.parent.name}/{name}" if name in texts else name
            texts[name] = file.read_bytes().decode(errors="surrogateescape")
        if self._cells:
            texts[_WITHOUT_FILE] = "\n\n".join(self._cells)
        return {name: _without_secrets(text) for name, text in texts.items()}

    def _add(self, target: Any) -> None:
        name = (target if isinstance(target, str) else plugins.name_of(target)).rpartition(":")[2]
        if file := plugins.file_of(target):
            name = f"{file.name}:{name}"
            self.hashes[name] = hash_of(file)
            self._files[file.resolve()] = None
        in_script = getattr(target, "__module__", None) == "__main__"
        if file and plugins.can_be_found(target) and not in_script:
            way, parts = "source", list(self._source(file, {}))
        else:
            # A script also holds its recipe, whose edits must not count. A notebook has no file.
            way, parts = sys.implementation.cache_tag, self._describe_object(target)
        parts.append(self.definitions.get(name, ""))  # Two lambdas have one name.
        digest = hashlib.sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:16]
        self.definitions[name] = f"{way} {digest}"

    def _source(self, file: Path, seen: dict[Any, Any]) -> Iterator[str]:
        """Describe a file's statements, and those of the user's other files that it imports."""
        if (file := file.resolve()) in seen:
            return
        seen[file] = file
        self._files[file] = None
        try:
            tree = ast.parse(file.read_bytes())
        except (SyntaxError, ValueError):
            return
        for node in _secret_constants(tree):
            node.value = _without_keys("api_key", str(node.value))
        yield ast.unparse(tree)
        for other in imported_by(tree, file):
            yield from self._source(other, seen)

    def _describe_object(self, target: Any) -> list[str]:
        """Describe `target` until no new name turns up, since one function feeds another."""
        self._used = set()
        while True:
            count, parts = len(self._used), list(self._object(target, {}))
            if len(self._used) == count:
                return parts

    def _object(self, value: Any, seen: dict[Any, Any], name: str = "") -> Iterator[str]:
        """Describe a live object by its code and the values that this refers to.

        Of a library's object, such as a script's options, only what the code names counts.
        """
        yield name
        if isinstance(value, str):
            yield _without_keys(name, value)
        elif isinstance(value, int | float | complex | bytes | Path | None):
            yield repr(value)
        elif id(value) not in seen:
            seen[id(value)] = value  # Kept alive, so that no later object gets its id.
            if isinstance(value, types.FunctionType | type | types.ModuleType):
                yield from self._definition(value, seen)
            elif isinstance(value, set | frozenset):
                yield from sorted(" ".join(self._object(each, {})) for each in value)
            else:
                for key, each in self._contents(value).items():
                    yield from self._object(each, seen, str(key))

    def _contents(self, value: Any) -> Mapping[Any, Any]:
        if isinstance(value, types.CodeType):
            self._used |= {*value.co_names, *(x for x in value.co_consts if isinstance(x, str))}
            names = value.co_names, value.co_varnames
            return {"code": value.co_code, "names": str(names), **dict(enumerate(value.co_consts))}
        if isinstance(value, dict):  # A longer run is the same run.
            return {k: v for k, v in value.items() if k not in _LENGTH or k in self._used}
        if isinstance(value, list | tuple):
            return dict(enumerate(value))
        if isinstance(value, types.BuiltinFunctionType):
            return {"name": value.__qualname__, "of": value.__self__}
        held = {"type": type(value)} | {x: getattr(value, x, None) for x in _parts_of(value)}
        with contextlib.suppress(Exception):  # A lock or a connection has no value.
            if hasattr(type(value), "__array__"):
                table = hasattr(value, "to_csv")
                return {"values": value.to_csv() if table else repr(value.tolist())}
            if isinstance(value, enum.Enum) or not hasattr(value, "__dict__"):
                state = value.__reduce_ex__(4)[1:]
                return held | {"state": [list(x) if isinstance(x, Iterator) else x for x in state]}
        own = _file_of(type(value)) is not None or type(value).__module__ == "__main__"
        whole = own or "vars" in self._used or "getattr" in self._used
        attributes = getattr(value, "__dict__", {}).items()
        return held | {
            k: v for k, v in attributes if k in self._used or (whole and k not in _LENGTH)
        }

    def _definition(self, value: Any, seen: dict[Any, Any]) -> Iterator[str]:
        yield getattr(value, "__qualname__", value.__name__)
        function = isinstance(value, types.FunctionType)
        home = value.__globals__.get("__name__") if function else getattr(value, "__module__", None)
        file = _file_of(value)
        parts: list[Any] = []
        if function and (file or home == "__main__" or home not in sys.modules):
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            with contextlib.suppress(ValueError):  # A cell that is still empty.
                parts.append({name: cell.cell_contents for name, cell in cells})
            parts += [value.__code__, value.__defaults__, value.__kwdefaults__]
        parts.append(getattr(value, "__wrapped__", None) if function else None)
        if file:
            yield from self._source(file, seen)
        elif home == "__main__" or (function and home not in sys.modules):
            with contextlib.suppress(OSError, TypeError):
                if not plugins.file_of(value):
                    self._cells[inspect.getsource(value)] = None
            if function:
                parts.append(_globals_of(value))
            else:
                members = {k: v for k, v in vars(value).items() if _is_a_member(k, v)}
                parts += [value.__bases__, members]
        yield from self._object(parts, seen)


def _globals_of(function: types.FunctionType) -> dict[str, Any]:
    scope, passing = function.__globals__, _set_by_the_clock(plugins.file_of(function))
    passing = {x for x in passing if isinstance(scope.get(x), str | float | Path)}
    return {x: scope[x] for x in sorted(_names_in(function.__code__) & {*scope} - passing)}


def _set_by_the_clock(script: Path | None) -> set[str]:
    """Name a script's variables that differ at every start, such as a log's name with the date."""
    names: set[str] = set()
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        for node in ast.parse(script.read_bytes() if script else "").body:
            if isinstance(node, ast.Assign):
                calls = {_name_of(x.func) for x in ast.walk(node) if isinstance(x, ast.Call)}
                read = {x.id for x in ast.walk(node.value) if isinstance(x, ast.Name)}
                if calls & _DIFFER_AT_EVERY_START or read & names:
                    names.update(x.id for x in node.targets if isinstance(x, ast.Name))
    return names


def _is_a_member(name: str, value: Any) -> bool:
    """Leave out what Python and libraries attach to a class, which may differ by process."""
    return not name.startswith("__") or isinstance(value, types.FunctionType)


def _parts_of(value: Any) -> tuple[str, ...]:
    """Name the attributes that say what one of Python's own wrappers stands for."""
    if isinstance(value, functools.partial):
        return "func", "args", "keywords"
    if isinstance(value, types.MethodType):
        return "__func__", "__self__"
    if isinstance(value, property):
        return ("fget",)
    if type(value).__name__ == "Pattern":
        return "pattern", "flags"
    wraps = isinstance(value, staticmethod | classmethod) or "__wrapped__" in dir(value)
    return ("__wrapped__",) if wraps else ()


def _names_in(code: types.CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def _file_of(value: Any) -> Path | None:
    """Return the user's file that defines `value`, unless that is the script which is running."""
    if isinstance(value, types.FunctionType):
        module = value.__globals__
    else:
        module = getattr(inspect.getmodule(value), "__dict__", {})
    path = module.get("__file__") or ""
    return Path(path) if module.get("__name__") != "__main__" and is_the_users(path) else None


def _secret_constants(tree: ast.AST) -> Iterator[ast.Constant]:
    """Find the texts that are given to a secret's name, or that have a secret's form."""
    for node in ast.walk(tree):
        pairs: list[tuple[Any, Any]] = []
        if isinstance(node, ast.Assign):
            pairs = [(target, node.value) for target in node.targets]
        elif isinstance(node, ast.AnnAssign):
            pairs = [(node.target, node.value)]
        elif isinstance(node, ast.keyword):
            pairs = [(node, node.value)]
        elif isinstance(node, ast.Dict):
            pairs = list(zip(node.keys, node.values, strict=True))
        elif isinstance(node, ast.arguments):
            pairs = list(zip(reversed(node.args), reversed(node.defaults), strict=False))
            pairs += zip(node.kwonlyargs, node.kw_defaults, strict=True)
        elif isinstance(node, ast.Call) and _name_of(node.func) in ("get", "getenv", "setdefault"):
            pairs = [pair for pair in itertools.pairwise(node.args) if _is_text(pair[0])]
        elif isinstance(node, ast.Constant) and secrets.secrets_in(str(node.value)):
            yield node
        for name, value in pairs:
            if _is_text(value) and secrets.is_secret(_name_of(name), value.value):
                yield value


def _is_text(node: Any) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str) and len(node.value) > 5


def _name_of(node: Any) -> str:
    node = node.slice if isinstance(node, ast.Subscript) else node
    names = (getattr(node, field, None) for field in ("id", "attr", "arg", "value"))
    return next((name for name in names if isinstance(name, str)), "")


def _without_keys(name: str, text: str) -> str:
    """Blank what is surely a key, since a new key is no edit. A short word may be the task's."""
    keys = secrets.secrets_in(text)
    if not keys and re.fullmatch(r"(Bearer )?\S{12,}", text) and secrets.is_secret(name, text):
        return HIDDEN
    for key in keys:
        text = text.replace(key, HIDDEN)
    return text


def _without_secrets(text: str) -> str:
    with contextlib.suppress(SyntaxError, ValueError):
        lines = io.StringIO(text, newline="").readlines()
        for node in _secret_constants(ast.parse(text.removeprefix("\ufeff"))):
            for secret in secrets.secrets_in(str(node.value)) or [str(node.value)]:
                for at in range(node.lineno - 1, node.end_lineno or node.lineno):
                    lines[at] = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", HIDDEN, lines[at])
        text = "".join(lines)
    for secret in secrets.unmistakable_in(text):  # Also in comments.
        text = text.replace(secret, HIDDEN)
    return redacted(text)
