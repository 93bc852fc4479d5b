"""Loading a user's code, named as `file.py:name` or `module:name`, and sending it elsewhere."""

import contextlib
import contextvars
import functools
import hashlib
import importlib
import importlib.util
import inspect
import io
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from hybridrl.core.errors import InputError

_FILE_MODULE_PREFIX = "hybridrl_user_"
_loading: contextvars.ContextVar[str | None] = contextvars.ContextVar("loading", default=None)
_folders: list[str] = []
"""The user's folders that have been added to `sys.path`, the latest first."""
_beside: dict[str, Path] = {}
"""The modules that were imported from one of those."""


def resolve(name: str, key: str) -> Any:
    """Return the object that `name` refers to. `key` is the recipe key to blame."""
    where, colon, attribute = name.rpartition(":")
    if not (colon and where and attribute):
        raise InputError(f"{key}: write '{name}' as file.py:name or module:name.")
    if where.endswith(".py") and not Path(where).expanduser().is_file():
        raise InputError(f"{key}: the file {where} does not exist.")
    outer = _loading.set(where)
    try:
        is_file = where.endswith(".py")
        with _importing_from(Path(where).expanduser().resolve().parent if is_file else Path.cwd()):
            module = _load_file(where) if is_file else importlib.import_module(where)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    except (Exception, SystemExit) as error:  # A script's exit status must not become the run's.
        raise InputError(f"{key}: loading {where} raised {error!r}.") from error
    finally:
        _loading.reset(outer)
    if not hasattr(module, attribute):
        raise InputError(f"{key}: {where} defines no '{attribute}'.")
    return getattr(module, attribute)


def refuse_while_loading() -> None:
    """Stop `train` in a script that is only being loaded again, to find its functions."""
    if where := _loading.get():
        raise InputError(
            f"{where} starts a training run when it is loaded. Put its call of hybridrl.train "
            'under `if __name__ == "__main__":`.'
        )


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
    return not kind.__module__.startswith((_FILE_MODULE_PREFIX, "__main__"))


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Let a user's code import the modules in `folder`, also later and on other nodes.

    They come after the installed ones, so that a user's `tokenize.py` breaks no library. They come
    before those of the user's other folders, which may have a `helper.py` too.
    """
    for name, home in list(_beside.items()):
        top = name.partition(".")[0]
        if home != folder and any(
            (folder / x).exists() for x in (f"{top}.py", f"{top}/__init__.py")
        ):
            del _beside[name]
            sys.modules.pop(name, None)
    if str(folder) in _folders or str(folder) not in sys.path:
        _folders[:] = [str(folder), *(each for each in _folders if each != str(folder))]
        sys.path[:] = [*(each for each in sys.path if each not in _folders), *_folders]
    importlib.invalidate_caches()
    before = set(sys.modules)
    yield
    for name in sys.modules.keys() - before if str(folder) in _folders else ():
        file = Path(getattr(sys.modules[name], "__file__", None) or "")
        root = folder / name.partition(".")[0]
        if file.suffix == ".py" and (file.is_relative_to(root) or file == root.with_suffix(".py")):
            _beside[name] = folder
            cloudpickle.register_pickle_by_value(sys.modules[name])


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
