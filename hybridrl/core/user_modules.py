"""Importing a user's files and the modules beside them, as they are on disk now.

A run records the hash of these files, so it must never execute an earlier version of one.
"""

import contextlib
import hashlib
import importlib.util
import sys
from collections.abc import Iterator
from importlib import machinery
from pathlib import Path
from types import CodeType, ModuleType

import cloudpickle

FILE_MODULE_PREFIX = "hybridrl_user_"
_folders: list[str] = []
"""The user's folders that have been added to `sys.path`, the latest first."""
_beside: dict[str, Path] = {}
"""The modules that were imported from one of those."""
_compiled: dict[str, tuple[Path, bytes]] = {}
"""The file of each of the user's modules, and what it held when it was imported."""


class _SourceLoader(machinery.SourceFileLoader):
    """Ignores cached bytecode, which outlives an edit that keeps the file's size and second."""

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        _compiled[fullname] = Path(self.path), source
        return self.source_to_code(source, self.path)


class _SourceFinder(machinery.FileFinder):
    """Gives `_SourceLoader` to the modules in a folder, and to those in its packages."""

    def __init__(self, folder: str) -> None:
        extensions = machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES
        super().__init__(folder, extensions, (_SourceLoader, machinery.SOURCE_SUFFIXES))

    def find_spec(
        self, fullname: str, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        spec = super().find_spec(fullname, target)
        for folder in (spec and spec.submodule_search_locations) or ():
            sys.path_importer_cache[folder] = _SourceFinder(folder)
        return spec


def forget_if_edited() -> None:
    """Have all of the user's modules imported anew if one has been edited, as in a notebook."""
    if any(file.is_file() and file.read_bytes() != text for file, text in _compiled.values()):
        packages = {name.partition(".")[0] for name in _compiled}
        for name in [x for x in sys.modules if x.partition(".")[0] in packages]:
            del sys.modules[name]
        _compiled.clear()


@contextlib.contextmanager
def importing_from(folder: Path) -> Iterator[None]:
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
    sys.path_importer_cache[str(folder)] = _SourceFinder(str(folder))
    before = set(sys.modules)
    yield
    for name in sys.modules.keys() - before if str(folder) in _folders else ():
        file = Path(getattr(sys.modules[name], "__file__", None) or "")
        root = folder / name.partition(".")[0]
        if file.suffix == ".py" and (file.is_relative_to(root) or file == root.with_suffix(".py")):
            _beside[name] = folder
            cloudpickle.register_pickle_by_value(sys.modules[name])


def load_file(path: Path) -> ModuleType:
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
