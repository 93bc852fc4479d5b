"""Loading a user's code, named as `file.py:name` or `module:name`, and sending it elsewhere."""

import contextvars
import functools
import inspect
import io
import pickle
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle

from hybridrl.core import user_modules
from hybridrl.core.errors import InputError

_loading: contextvars.ContextVar[str | None] = contextvars.ContextVar("loading", default=None)


def resolve(name: str, key: str) -> Any:
    """Return the object that `name` refers to. `key` is the recipe key to blame."""
    where, colon, attribute = name.rpartition(":")
    if not (colon and where and attribute):
        raise InputError(f"{key}: write '{name}' as file.py:name or module:name.")
    if where.endswith(".py") and not Path(where).expanduser().is_file():
        raise InputError(f"{key}: the file {where} does not exist.")
    outer = _loading.set(where)
    try:
        module = user_modules.load(where)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    except (Exception, SystemExit) as error:  # A script's exit status must not become the run's.
        raise InputError(f"{key}: loading {where} raised {error!r}.") from error
    finally:
        _loading.reset(outer)
    if not hasattr(module, attribute):
        raise InputError(f"{key}: {where} defines no '{attribute}'.")
    return getattr(module, attribute)


def begin_command() -> None:
    """Take up edits to the user's files, and stop a script that is only being loaded again."""
    if where := _loading.get():
        raise InputError(
            f"{where} starts a training run when it is loaded. Put its call of hybridrl.train "
            'under `if __name__ == "__main__":`.'
        )
    user_modules.begin_command()


def name_of(target: Any) -> str:
    """Return the name under which `resolve` finds a function or class, if it `can_be_found`."""
    if isinstance(target, functools.partial):
        return f"{name_of(target.func)}.<partial>"
    name = getattr(target, "__qualname__", None) or f"{type(target).__qualname__}.<instance>"
    module = inspect.getmodule(target)
    if module is None:
        return name
    path = getattr(module, "__file__", None)
    installed = path is None or "site-packages" in path or module.__package__
    imported_as = module.__spec__.name if path and module.__spec__ else module.__name__
    return f"{imported_as if installed else path}:{name}"


def can_be_found(target: Any) -> bool:
    """Tell whether another process can load it by name, unlike a lambda or a notebook's code."""
    if isinstance(target, str):
        return True
    module, file = inspect.getmodule(target), file_of(target)
    if not (
        module and file and getattr(module, name_of(target).rpartition(":")[2], None) is target
    ):
        return False
    return module.__name__ != "__main__" or b"__main__" in file.read_bytes()


def file_of(target: Any) -> Path | None:
    """Return the file that defines an object, or a name that has been resolved."""
    where = (target if isinstance(target, str) else name_of(target)).rpartition(":")[0]
    path = where if where.endswith(".py") else getattr(sys.modules.get(where), "__file__", None)
    return Path(path).expanduser() if path and Path(path).expanduser().is_file() else None


def is_importable(kind: type) -> bool:
    """Tell whether plain pickle finds the class, as it does not in a script or a user's file."""
    return not kind.__module__.startswith((user_modules.FILE_MODULE_PREFIX, "__main__"))


@dataclass(frozen=True, slots=True, repr=False)
class SerializedCode:
    """A user's code on its way to another process, which gets it by value or loads it by name."""

    pickled: bytes | None
    finder: bytes | None
    """A pickled function that loads the code by its name."""
    file: tuple[Path, bytes] | None = None
    """The code's file and its text. Where the file is there unchanged, it is loaded instead."""

    @classmethod
    def of(cls, value: object, finder: Callable[[], Any] | None = None) -> "SerializedCode":
        """Pickle `value`. If it holds a lock or a client, only `finder` can bring it back."""
        try:
            pickled = dumps(value)
        except Exception:
            if not finder:
                raise
            pickled = None
        return cls(pickled, dumps(finder) if finder else None)

    def load(self) -> Any:
        file = self.file
        if self.pickled and not (file and file[0].is_file() and file[0].read_bytes() == file[1]):
            try:
                return pickle.loads(self.pickled)
            except (ImportError, AttributeError):
                # Some objects, such as cached functions, are only ever pickled by reference.
                if not self.finder:
                    raise
        assert self.finder
        return pickle.loads(self.finder)()


def dumps(value: object) -> bytes:
    """Pickle with cloudpickle, but so that the stacks of the user's code still name its files."""
    with io.BytesIO() as file:
        _ByValuePickler(file).dump(value)
        return file.getvalue()


class _ByValuePickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not CodeType:
            return super().reducer_override(value)
        # cloudpickle calls every file "<dynamic-code>".
        return _in_file, (value.co_filename, *self.dispatch_table[CodeType](value))


def _in_file(file: str, make: Any, arguments: tuple[Any, ...]) -> CodeType:
    return make(*arguments).replace(co_filename=file)


def choose(choice: Any, built_in: Mapping[str, Any], key: str) -> Any:
    """Return a function that is given as itself, by a built-in's name or as `file.py:function`."""
    if callable(choice):
        return choice
    if choice in built_in:
        return built_in[choice]
    if ":" not in choice:
        raise InputError(f"{key}: '{choice}' is not {', '.join(built_in)} or file.py:function.")
    return resolve(choice, key)
