"""Finding the user's own files that a file imports, without running any."""

import ast
import contextlib
import functools
import importlib.util
import sysconfig
from collections.abc import Iterator
from pathlib import Path

_LIBRARIES = (f"{sysconfig.get_path('stdlib')}/", f"{Path(__file__).parents[1]}/")


def sources_by_file(file: Path) -> dict[Path, dict[Path, bytes]]:
    """For a file and each of the user's that it leads to, read all that this one leads to."""
    text_of = functools.cache(Path.read_bytes)

    @functools.cache
    def imports_of(importer: Path) -> list[Path]:
        try:
            tree = ast.parse(text_of(importer))
        except (SyntaxError, ValueError):  # Importing it will say what is wrong.
            return []
        return [each.resolve() for each in imported_by(tree, importer)]

    def sources_from(first: Path) -> dict[Path, bytes]:
        sources, waiting = {}, [first]
        while waiting:
            if (each := waiting.pop()) not in sources:
                sources[each] = text_of(each)
                waiting += imports_of(each)
        return sources

    return {each: sources_from(each) for each in sources_from(file.resolve())}


def is_the_users(path: str) -> bool:
    installed = "site-packages" in path or "dist-packages" in path
    own = not installed and path.endswith(".py") and not path.startswith(_LIBRARIES)
    return own and Path(path).is_file()


def imported_by(tree: ast.AST, file: Path) -> Iterator[Path]:
    """Find the user's modules that a file imports anywhere, without importing one."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules, level = [each.name for each in node.names], 0
        elif isinstance(node, ast.ImportFrom):
            modules = [f"{node.module or ''}.{each.name}".strip(".") for each in node.names]
            level = node.level
        else:
            continue
        for first, *rest in (module.split(".") for module in modules):
            root = file.parents[level - 1] if level else _folder_with(first, file)
            for count in range(len(rest) + 1) if root else ():
                path = Path(str(root), first, *rest[:count])
                for found in (path / "__init__.py", path.with_name(f"{path.name}.py")):
                    if found.is_file() and is_the_users(str(found)):
                        yield found


def _folder_with(module: str, importer: Path) -> Path | None:
    if any((importer.parent / x).is_file() for x in (f"{module}.py", f"{module}/__init__.py")):
        return importer.parent
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(module):
            return Path(next(iter(spec.submodule_search_locations or ()), spec.origin or "")).parent
    return None
