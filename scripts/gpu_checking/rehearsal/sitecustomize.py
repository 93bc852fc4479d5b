"""Loaded by every Python process of a rehearsal, Ray's workers too.

It has the transformers engine decode in padded batches, as on a GPU. A CPU has a way of its own.
"""

import functools
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_ENGINE = "hybridrl.generation.transformers_engine"


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        engine = module.TransformersEngine
        engine.__init__ = functools.partialmethod(engine.__init__, padded=True)


class _Finder:
    """Waits for the engine's import, since most processes must not load PyTorch."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _ENGINE else None
        if spec:
            spec.loader = _Loader(name, str(spec.origin))
        return spec


sys.meta_path.insert(0, _Finder())
