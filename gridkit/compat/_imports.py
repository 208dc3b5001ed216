"""Answers the imports of the other libraries."""

import importlib
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NamedTuple, NoReturn

from gridkit.compat import _settings
from gridkit.compat._names import advice
from gridkit.errors import GridkitError


class _Library(NamedTuple):
    packages: list[str]  # The imports that it answers, with everything below them.
    provider: str  # The module whose modules() gives their contents.


_GRNET = ("gridding", "cubic_feature_sampling", "gridding_loss", "chamfer_dist")
LIBRARIES = {
    "grnet": _Library([f"extensions.{name}" for name in _GRNET], "gridkit.compat._grnet"),
    "spconv": _Library(["spconv"], "gridkit.compat._spconv"),
    "MinkowskiEngine": _Library(["MinkowskiEngine"], "gridkit.compat._minkowski"),
}
VERSIONS = ("0.4", "0.5")
DUPLICATES = ("mean", "sum", "max", "first")


def _owner(module: str) -> str | None:
    """The installed library that the module belongs to."""
    for library in _settings.libraries:
        for package in LIBRARIES[library].packages:
            if module == package or module.startswith(f"{package}."):
                return library
    return None


def _contents(library: str) -> dict[str, dict[str, object]]:
    provider = importlib.import_module(LIBRARIES[library].provider)
    found: dict[str, dict[str, object]] = provider.modules()
    return found


class _Importer:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        library = _owner(name)
        if library is None:
            # A project's own `extensions` package keeps its other modules.
            needed = name == "extensions" and "grnet" in _settings.libraries
            if not needed or self._found_elsewhere(name):
                return None
        elif name not in LIBRARIES[library].packages and name not in _contents(library):
            # With no `name`, `from package import x` lets this message through.
            raise ModuleNotFoundError(advice(library, name))
        return ModuleSpec(name, self, origin="gridkit.compat", is_package=True)  # type: ignore[arg-type]

    def _found_elsewhere(self, name: str) -> bool:
        others = [finder for finder in sys.meta_path if finder is not self]
        return any(finder.find_spec(name, None) for finder in others)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if (library := _owner(name)) is None:
            return

        def refuse(attribute: str) -> NoReturn:
            raise AttributeError(advice(library, f"{name}.{attribute}"))

        contents = _contents(library)
        vars(module).update(contents[name], __getattr__=refuse)
        for other in contents:
            if other.rpartition(".")[0] == name:
                importlib.import_module(other)
        module.__all__ = [key for key in vars(module) if key[0] != "_"]  # type: ignore[attr-defined]


_IMPORTER = _Importer()


def chosen(libraries: str | Iterable[str] | None) -> list[str]:
    """The names as LIBRARIES spells them."""
    if libraries is None:
        return list(LIBRARIES)
    if isinstance(libraries, str):
        libraries = libraries.replace(",", " ").split()
    given = list(libraries)
    spellings = {name.lower(): name for name in LIBRARIES} | {"minkowski": "MinkowskiEngine"}
    if not given or any(str(name).lower() not in spellings for name in given):
        raise ValueError(f"expected libraries among {list(LIBRARIES)}, found {given}.")
    return [spellings[name.lower()] for name in given]


def release(version: str | float) -> str:
    """Takes 0.4, "0.4" and "v0.4.3"."""
    short = ".".join(str(version).removeprefix("v").split(".")[:2])
    if short not in VERSIONS:
        raise ValueError(f"expected a version among {VERSIONS}, found {version!r}.")
    return short


def _check_not_imported(library: str) -> None:
    for package in LIBRARIES[library].packages:
        module = sys.modules.get(package)
        if module is not None and getattr(module, "__loader__", None) is not _IMPORTER:
            raise GridkitError(
                f"install: {package} is already imported, as {module!r}.\nCall install() before "
                "that import, run the script with python -m gridkit.compat, or leave "
                f"{library} out of `libraries`."
            )


def install(
    libraries: str | Iterable[str] | None = None,
    *,
    minkowski_version: str | float | None = None,
    duplicates: str | None = None,
) -> None:
    """Makes later imports of "grnet" (its `extensions`), "spconv" and "MinkowskiEngine" gridkit's.

    `libraries` limits that to some of them. `minkowski_version` is "0.5", the default, or "0.4".
    `duplicates` lets spconv's layers take rows with equal indices, merged by "mean", "sum", "max"
    or "first". A later call adds to the earlier ones.
    """
    if minkowski_version is None:
        minkowski_version = _settings.minkowski_version
    try:
        names = chosen(libraries)
        version = release(minkowski_version)
    except ValueError as error:
        raise ValueError(f"install: {error}") from None
    if duplicates not in (None, *DUPLICATES):
        raise ValueError(f"install: expected duplicates among {DUPLICATES}, found {duplicates!r}.")
    for library in names:
        _check_not_imported(library)
    if version != _settings.minkowski_version and "MinkowskiEngine" in sys.modules:
        raise GridkitError(
            f"install: MinkowskiEngine is already imported as {_settings.minkowski_version}.\n"
            f"Ask for {version} before that import."
        )
    _settings.libraries.update(names)
    _settings.minkowski_version = version
    _settings.duplicates = duplicates or _settings.duplicates
    if _IMPORTER not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORTER)
