"""Importing a user's files and the modules beside them, as they are when a command begins.

A run records the hash of these files, so it must never execute another version of one.
"""

import contextlib
import hashlib
import importlib.util
import os
import pkgutil
import struct
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib import machinery
from pathlib import Path
from types import CodeType, ModuleType

import cloudpickle

from hybridrl.core.errors import InputError
from hybridrl.core.import_graph import is_the_users, sources_by_file

FILE_MODULE_PREFIX = "hybridrl_user_"
_folders: list[str] = []
"""The user's folders that have been added to `sys.path`, the latest first."""
_beside: dict[str, Path] = {}
"""The modules that were imported from one of those."""
_sources: dict[Path, dict[Path, bytes]] = {}
"""For each file that a command has used, its text and those of its imports at that time."""
_of_the_command: dict[Path | str, ModuleType] | None = None
"""What the command under way has loaded. It is None in workers, which begin no command."""


class _SourceLoader(machinery.SourceFileLoader):
    """Ignores cached bytecode, which outlives an edit that keeps the file's size and second."""

    digest: bytes | None = None
    """Of the text that it compiled."""

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        self.digest = hashlib.sha256(source).digest()
        return self.source_to_code(source, self.path)


class _SourceFinder(machinery.FileFinder):
    """Gives `_SourceLoader` to the modules in a folder, and to those in its packages."""

    def __init__(self, folder: str) -> None:
        super().__init__(
            folder,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (_SourceLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )

    def find_spec(
        self, fullname: str, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        spec = super().find_spec(fullname, target)
        for folder in (spec and spec.submodule_search_locations) or ():
            sys.path_importer_cache[folder] = _SourceFinder(folder)
        return spec


class _OwnFirst:
    """Finds some names in one folder, before Python searches `sys.path`."""

    def __init__(self, folder: Path, names: set[str]) -> None:
        self._finder, self._names = _SourceFinder(str(folder)), names

    def find_spec(
        self, fullname: str, path: object = None, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        return self._finder.find_spec(fullname, target) if fullname in self._names else None


def begin_command() -> None:
    """Have the next loads take up any edit, and later ones keep to the code that those found."""
    global _of_the_command
    _of_the_command = {}


def load(where: str) -> ModuleType:
    """Import a file, if `where` ends in `.py`, or else a module."""
    file = Path(where).expanduser().resolve() if where.endswith(".py") else None
    if module := (_of_the_command or {}).get(file or where):
        return module
    folder = file.parent if file else Path.cwd()
    shadows = _hiding_other_folders(folder) if file else contextlib.nullcontext()
    with shadows, _importing_from(folder):
        if _of_the_command is not None and (source := file or _file_of_module(where)):
            _reload_edited(source)
        module = _load_file(file) if file else importlib.import_module(where)
    if _of_the_command is not None:
        _of_the_command[file or where] = module
    return module


def _file_of_module(name: str) -> Path | None:
    is_imported = name in sys.modules
    spec = (
        getattr(sys.modules[name], "__spec__", None)
        if is_imported
        else importlib.util.find_spec(name)
    )
    return Path(spec.origin) if spec and spec.origin and is_the_users(spec.origin) else None


def _reload_edited(file: Path) -> None:
    """Reload each module that `file` uses, if it or one that it imports has been edited.

    A notebook may hold these modules too, so they stay the same objects.
    """
    now, imported = sources_by_file(file), _imported_modules()
    stale = {each for each, sources in now.items() if _sources.setdefault(each, sources) != sources}
    edited = {each for each in now if any(map(_predates_an_edit, imported[each]))}
    stale |= {each for each, sources in now.items() if edited & sources.keys()}
    # A file has more sources than those that it imports, and so comes after them.
    for each in sorted(stale, key=lambda each: len(now[each])):
        for module in imported[each]:
            if module.__name__.startswith(FILE_MODULE_PREFIX):
                del sys.modules[module.__name__]
            else:
                importlib.reload(module)
    _sources.update(now)


def check_up_to_date(files: Iterable[Path]) -> None:
    """Refuse code from a module that the user has imported, and has edited since."""
    if "IPython.extensions.autoreload" in sys.modules:  # It patches modules without a new import.
        return
    imported = _imported_modules()
    for file in files:
        for module in filter(_predates_an_edit, imported[file]):
            raise InputError(
                f"{file} has been edited since this process imported it. Call "
                f"importlib.reload({module.__name__}) and pass its code again, or restart Python."
            )


def _predates_an_edit(module: ModuleType) -> bool:
    """Go by what our loader compiled, or else by the bytecode that Python's wrote on import."""
    spec = module.__spec__
    assert spec and spec.origin
    if spec.name.startswith(FILE_MODULE_PREFIX):  # An edit gives the file another module.
        return False
    file = Path(spec.origin)
    if isinstance(spec.loader, _SourceLoader):
        return spec.loader.digest != hashlib.sha256(file.read_bytes()).digest()
    cached, found = Path(spec.cached or ""), file.stat()
    writes = type(spec.loader) is machinery.SourceFileLoader and not sys.dont_write_bytecode
    if not (writes and cached.is_file() and os.access(cached.parent, os.W_OK)):
        return False
    _, by_hash, *stamp = struct.unpack_from("<4I", cached.read_bytes())  # PEP 552
    return not by_hash and stamp != [int(found.st_mtime) % 2**32, found.st_size % 2**32]


def _imported_modules() -> dict[Path, list[ModuleType]]:
    """List this process's modules by their file, without the running script."""
    imported = defaultdict(list)
    for name, module in list(sys.modules.items()):
        spec = getattr(module, "__dict__", {}).get("__spec__")
        origin = spec.origin if spec and spec.name == name else None
        if origin and (name.startswith(FILE_MODULE_PREFIX) or is_the_users(origin)):
            imported[Path(origin).resolve()].append(module)
    return imported


@contextlib.contextmanager
def _hiding_other_folders(folder: Path) -> Iterator[None]:
    """Put a folder's modules before the user's others of the same names.

    The copy of `helper.py` in a run's folder would otherwise lose to the working directory's.
    """
    names = set()
    for _, name, _ in pkgutil.iter_modules([str(folder)]):
        other = _file_of_module(name) if name.isidentifier() and name != "__main__" else None
        if other and other.resolve() not in (folder / f"{name}.py", folder / name / "__init__.py"):
            names.add(name)

    def taken_out() -> dict[str, ModuleType]:
        found = [name for name in sys.modules if name.partition(".")[0] in names]
        return {name: sys.modules.pop(name) for name in found}

    hidden, finder = taken_out(), _OwnFirst(folder, names)
    sys.meta_path[:0] = [finder] if names else []
    try:
        yield
    finally:
        if names and _of_the_command is not None:  # This is the user's process, and goes on.
            sys.meta_path.remove(finder)
            taken_out()
            sys.modules.update(hidden)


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
            if Path(getattr(sys.modules.get(name), "__file__", "")).is_relative_to(home):
                del sys.modules[name]
    if str(folder) in _folders or str(folder) not in sys.path:
        _folders[:] = [str(folder), *(each for each in _folders if each != str(folder))]
        sys.path[:] = [*(each for each in sys.path if each not in _folders), *_folders]
    importlib.invalidate_caches()
    sys.path_importer_cache[str(folder)] = _SourceFinder(str(folder))
    before = set(sys.modules)
    yield
    for name in sys.modules.keys() - before if str(folder) in _folders else ():
        file = Path(getattr(sys.modules[name], "__file__", None) or "")
        root = folder / name.partition(".")[0]
        if file.suffix == ".py" and (file.is_relative_to(root) or file == root.with_suffix(".py")):
            _beside[name] = folder
            cloudpickle.register_pickle_by_value(sys.modules[name])


def _load_file(path: Path) -> ModuleType:
    """Import a file under a name that is made from its place and its contents."""
    name = FILE_MODULE_PREFIX + hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]
    if name in sys.modules:
        return sys.modules[name]
    loader = _SourceLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    # Its code then travels with each pickle, to processes and nodes that lack the file.
    cloudpickle.register_pickle_by_value(module)
    return module
