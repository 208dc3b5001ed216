"""The names under which classes are pickled, so that their files can move and models still load."""

import importlib
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType

# The private modules that models of earlier versions name, by where their classes are public now.
# A drop-in's classes have no public name in gridkit, so their modules have to stay.
_FORMER = {
    "gridkit": "grid._chamfer grid._gridding grid._loss grid._reverse grid._sampling grid._splat",
    "gridkit.sparse": "sparse._conv sparse._module sparse._norm sparse._pool",
    "gridkit.sparse.engine": "compat._window sparse._sites sparse._sync sparse._window",
}
HOMES = {f"gridkit.{old}": home for home, names in _FORMER.items() for old in names.split()}


def publish(module: str, members: Iterable[object]) -> None:
    """The classes among these are pickled as members of `module` from now on."""
    for member in members:
        if isinstance(member, type):
            member.__module__ = module


class _FormerModules:
    """Python asks it last, and so only for a module that is gone."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in HOMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        home = importlib.import_module(HOMES[module.__name__])
        vars(module).update({name: getattr(home, name) for name in home.__all__})


sys.meta_path.append(_FormerModules())
