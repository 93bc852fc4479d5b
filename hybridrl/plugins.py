"""A user's functions and classes, named in a recipe as `file.py:name` or `module:name`."""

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


def resolve(name: str, key: str) -> Any:
    """Return the object that `name` refers to. `key` is the recipe key to blame."""
    where, colon, attribute = name.rpartition(":")
    if not (colon and where and attribute):
        raise InputError(f"{key}: write '{name}' as file.py:name or module:name.")
    if where.endswith(".py") and not Path(where).expanduser().is_file():
        raise InputError(f"{key}: the file {where} does not exist.")
    try:
        module = _load_file(where) if where.endswith(".py") else importlib.import_module(where)
    except Exception as error:
        raise InputError(f"{key}: loading {where} raised {error!r}.") from error
    if not hasattr(module, attribute):
        raise InputError(f"{key}: {where} defines no '{attribute}'.")
    return getattr(module, attribute)


def name_of(target: Any) -> str:
    """The name under which `resolve` finds a function or class again, if it lives in a file."""
    name = getattr(target, "__qualname__", type(target).__qualname__)
    module = inspect.getmodule(target)
    if module is None:
        return name
    path = getattr(module, "__file__", None)
    installed = path is None or "site-packages" in path or module.__package__
    return f"{module.__name__ if installed else path}:{name}"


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
