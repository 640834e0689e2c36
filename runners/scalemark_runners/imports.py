"""Act as soon as a module has been imported."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from scalemark_runners.load_errors import stopping_on_error


class _Finder:
    """It stays until the import itself, since libraries look for a module without loading it."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, *where) for finder in later)), None)
        if spec and spec.loader and spec.origin:
            load = spec.loader.exec_module

            def load_and_act(module: ModuleType) -> None:
                load(module)
                if module.__name__ == name and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    with stopping_on_error(f"its hooks for {name}"):
                        self._action()

            spec.loader.exec_module = load_and_act  # type: ignore[method-assign]
        return spec


def after_import(name: str, action: Callable[[], None]) -> None:
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(name, action))
