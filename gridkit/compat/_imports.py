"""Answers the imports of the other libraries."""

import importlib
import sys
from collections.abc import Collection, Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

from gridkit.compat import _settings
from gridkit.compat._libraries import LIBRARIES
from gridkit.compat._names import advice
from gridkit.errors import GridkitError

DUPLICATES = ("mean", "sum", "max", "first")
# The argument of install(), and the setting, that holds each library's version.
VERSION_OPTIONS = {
    "MinkowskiEngine": "minkowski_version",
    "spconv": "spconv_version",
    "torchsparse": "torchsparse_version",
}
_SPELLINGS = {("spconv", "1"): "1.2", ("spconv", "2.0"): "2.1"}


def _owner(module: str) -> str | None:
    """The installed library that the module belongs to."""
    for library in _settings.libraries:
        for package in LIBRARIES[library].packages:
            if module == package or module.startswith(f"{package}."):
                return library
    return None


def _spare(library: str, named: Collection[str]) -> Sequence[str]:
    """The packages that the drop-in leaves to any other module of that name."""
    entry = LIBRARIES[library]
    return entry.packages if entry.gives_way and library not in named else entry.spare


def _contents(library: str) -> dict[str, dict[str, object]]:
    found: dict[str, dict[str, object]] = LIBRARIES[library].load().modules()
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
        elif self._is_the_programs_own(library, name.partition(".")[0]):
            return None
        elif name not in LIBRARIES[library].packages and name not in _contents(library):
            # With no `name`, `from package import x` lets this message through.
            raise ModuleNotFoundError(advice(library, name))
        return ModuleSpec(name, self, origin="gridkit.compat", is_package=True)  # type: ignore[arg-type]

    def _is_the_programs_own(self, library: str, package: str) -> bool:
        if package not in _spare(library, _settings.named):
            return False
        if package in sys.modules:
            return getattr(sys.modules[package], "__loader__", None) is not self
        # spconv 1.2 has no cumm.
        is_absent = package == "cumm" and _settings.spconv_version == "1.2"
        return is_absent or self._found_elsewhere(package)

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
        if name not in contents:  # Another version of the library has it.
            raise ModuleNotFoundError(advice(library, name))
        for other in contents:
            if other.rpartition(".")[0] == name:
                importlib.import_module(other)
        # After the files below it, as a class or a function may have the name of its own file.
        vars(module).update(contents[name], __getattr__=refuse)
        module.__all__ = [key for key in vars(module) if key[0] != "_"]  # type: ignore[attr-defined]


_IMPORTER = _Importer()


def _named(libraries: str | Iterable[str]) -> list[str]:
    """The names as LIBRARIES spells them."""
    if isinstance(libraries, str):
        libraries = libraries.replace(",", " ").split()
    given = list(libraries)
    spellings = {name.lower(): name for name in LIBRARIES}
    spellings |= {"minkowski": "MinkowskiEngine", "flex_gemm": "flexgemm"}
    if not given or any(str(name).lower() not in spellings for name in given):
        raise ValueError(f"expected libraries among {list(LIBRARIES)}, found {given}.")
    return [spellings[name.lower()] for name in given]


def chosen(libraries: str | Iterable[str] | None, torchsparse_version: str | None) -> list[str]:
    """TorchSparse is among them just if it has a version, which cannot be guessed."""
    usual = [name for name in LIBRARIES if name != "torchsparse"]
    names = usual if libraries is None else _named(libraries)
    if "torchsparse" in names and torchsparse_version is None:
        raise ValueError(
            "expected a torchsparse_version of 1.4, 2.0 or 2.1, found none. They read the same "
            "coordinates differently: 2.1 has the batch index first, and the others have it last."
        )
    return names if torchsparse_version is None else list(dict.fromkeys([*names, "torchsparse"]))


def release(library: str, version: str | float) -> str:
    """Takes 0.4, "0.4" and "v0.4.3"."""
    versions = LIBRARIES[library].versions
    numbers = str(version).removeprefix("v").split(".")
    for short in (".".join(numbers[:2]), numbers[0]):
        if (found := _SPELLINGS.get((library, short), short)) in versions:
            return found
    raise ValueError(f"expected a version among {versions} for {library}, found {version!r}.")


def _check_not_imported(library: str, named: Collection[str]) -> None:
    for package in LIBRARIES[library].packages:
        if package in _spare(library, named):
            continue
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
    spconv_version: str | float | None = None,
    torchsparse_version: str | float | None = None,
    duplicates: str | None = None,
) -> None:
    """Makes later imports of GRNet's `extensions`, spconv, MinkowskiEngine and FlexGEMM gridkit's.

    Call it at the top of the script, as spawned DataLoader workers import that again. A later call
    adds to the earlier ones.

    Args:
        libraries: Only some of "grnet", "spconv", "MinkowskiEngine" and "flexgemm". A FlexGEMM that
            is installed is replaced only if it is named here.
        minkowski_version: "0.5", the default, or "0.4".
        spconv_version: "2", the default, for 2.2 and later. "2.1" is for 2.0 and 2.1, and "1.2" for
            any 1.x.
        torchsparse_version: "1.4", "2.0" or "2.1" adds TorchSparse. There is no default.
        duplicates: Lets spconv's layers take rows with equal indices, merged by "mean", "sum",
            "max" or "first".

    Raises:
        GridkitError: The real library is already imported.

    Examples:
        >>> gridkit.compat.install()
        >>> import MinkowskiEngine as ME
        >>> ME.MinkowskiConvolution(3, 8, kernel_size=3, dimension=3).kernel.shape
        torch.Size([27, 3, 8])
    """
    asked = {
        "MinkowskiEngine": minkowski_version,
        "spconv": spconv_version,
        "torchsparse": torchsparse_version,
    }
    try:
        versions = {
            name: release(name, given) for name, given in asked.items() if given is not None
        }
        names = chosen(libraries, versions.get("torchsparse", _settings.torchsparse_version))
    except ValueError as error:
        raise ValueError(f"install: {error}") from None
    if duplicates not in (None, *DUPLICATES):
        raise ValueError(f"install: expected duplicates among {DUPLICATES}, found {duplicates!r}.")
    named = [] if libraries is None else names
    for library in names:
        _check_not_imported(library, named)
    for library, version in versions.items():
        current = getattr(_settings, VERSION_OPTIONS[library])
        if version != current and library in sys.modules:
            raise GridkitError(
                f"install: {library} is already imported as {current}.\n"
                f"Ask for {version} before that import."
            )
    _settings.libraries.update(names)
    _settings.named.update(named)
    for library, version in versions.items():
        setattr(_settings, VERSION_OPTIONS[library], version)
    _settings.duplicates = duplicates or _settings.duplicates
    if _IMPORTER not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORTER)
