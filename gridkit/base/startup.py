"""Makes each Python of this environment call a part of gridkit as it starts."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType


def variables(name: str, request: Mapping[str, object], path: Iterable[str]) -> dict[str, str]:
    """`_startup/sitecustomize.py` knows whose `install` gets the request in the variable `name`."""
    here = Path(__file__).parent
    return {
        "PYTHONPATH": os.pathsep.join(dict.fromkeys([str(here / "_startup"), *path])),
        name: json.dumps({"prefix": sys.prefix, "root": str(here.parents[1]), "request": request}),
    }


class AfterImport:
    """An import hook that hands one module to a function, once the module has run."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self.name, self.action = name, action

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == self.name else None
        if spec is None or spec.loader is None:
            return None
        run = spec.loader.exec_module

        def run_and_act(module: ModuleType) -> None:
            run(module)
            self.action(module)

        spec.loader.exec_module = run_and_act  # type: ignore[method-assign]
        return spec
