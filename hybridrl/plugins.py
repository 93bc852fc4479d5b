"""A user's functions and classes, named in a recipe as `file.py:name` or `module:name`."""

import contextvars
import functools
import hashlib
import importlib
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from hybridrl.errors import InputError

_FILE_MODULE_PREFIX = "hybridrl_user_"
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
        module = _load_file(where) if where.endswith(".py") else importlib.import_module(where)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    except Exception as error:
        raise InputError(f"{key}: loading {where} raised {error!r}.") from error
    finally:
        _loading.reset(outer)
    if not hasattr(module, attribute):
        raise InputError(f"{key}: {where} defines no '{attribute}'.")
    return getattr(module, attribute)


def refuse_while_loading() -> None:
    """For `train`: a script that names its own functions is loaded again to find them."""
    if where := _loading.get():
        raise InputError(
            f"{where} starts a training run when it is loaded. Put its call of hybridrl.train "
            'under `if __name__ == "__main__":`.'
        )


def name_of(target: Any) -> str:
    """The name under which `resolve` finds a function or class again, if `can_be_found`."""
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
    """By another process. Not so a lambda, an inner function, or what a notebook defines."""
    if isinstance(target, str):
        return True
    module, file = inspect.getmodule(target), file_of(target)
    if not (
        module and file and getattr(module, name_of(target).rpartition(":")[2], None) is target
    ):
        return False
    return module.__name__ != "__main__" or b"__main__" in file.read_bytes()


def file_of(target: Any) -> Path | None:
    """Of an object, or of a name that has been resolved."""
    where = (target if isinstance(target, str) else name_of(target)).rpartition(":")[0]
    path = where if where.endswith(".py") else getattr(sys.modules.get(where), "__file__", None)
    return Path(path).expanduser() if path and Path(path).expanduser().is_file() else None


def is_importable(kind: type) -> bool:
    """False for a class from a script or a `file.py:name`, which plain pickle cannot find again."""
    return not kind.__module__.startswith((_FILE_MODULE_PREFIX, "__main__"))


def _load_file(where: str) -> ModuleType:
    path = Path(where).expanduser().resolve()
    name = _FILE_MODULE_PREFIX + hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    # Its code then travels with each pickle, to processes and nodes that lack the file.
    cloudpickle.register_pickle_by_value(module)
    return module
