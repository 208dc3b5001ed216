"""What one binary holds and needs."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gridkit.diagnose.doctor import platforms
from gridkit.diagnose.doctor.loader import Closure, Loader
from gridkit.diagnose.doctor.platforms import Misfit
from gridkit.diagnose.doctor.search import Candidate
from gridkit.system.binary import elf, fatbin
from gridkit.system.binary.demangle import demangle
from gridkit.system.binary.elf import Linkage
from gridkit.system.binary.fatbin import DeviceCode
from gridkit.system.binary.symbols import TORCH_LIBRARY, TORCH_SYMBOL
from gridkit.system.machine.releases import Version

# What extensions say when their CUDA half was left out.
_CUDA_LEFT_OUT = re.compile(rb"(?i)not (compiled|built) with (gpu|cuda)")
_RUNTIME = re.compile(r"libcudart(?:-\w+)?\.so\.(\d+)(?:\.(\d+))?")
# The driver has these, and the machine that judges may have no driver.
_DRIVER_SYMBOL = re.compile(rb"(cu|nvml|cuvid|NvEnc)[A-Z]")
_SHOWN_SYMBOLS = 5


@dataclass(frozen=True)
class Binary:
    source: Candidate
    code: DeviceCode
    linkage: Linkage
    is_torch: bool  # One of torch's own libraries.
    torch_symbols: tuple[bytes, ...]
    says_cuda_is_left_out: bool
    closure: Closure | None = None
    missing_symbols: tuple[bytes, ...] = ()
    missing_readable: tuple[str, ...] = ()  # The first few of those.
    other_symbols: tuple[bytes, ...] = ()  # What it wants from anything but torch.
    undefined: tuple[bytes, ...] = ()  # Those of them that nothing defines.
    undefined_readable: tuple[str, ...] = ()
    misfit: Misfit | None = None

    @property
    def loads(self) -> bool:
        lacks_library = self.closure and (self.closure.missing or self.closure.too_old)
        return not (self.misfit or lacks_library or self.missing_symbols or self.undefined)

    @property
    def links_torch(self) -> bool:
        return bool(self.torch_symbols) or any(map(TORCH_LIBRARY.fullmatch, self.linkage.needed))

    @property
    def runtime(self) -> Version | None:
        """Its CUDA. From version 11 on, a library's name gives only the major number."""
        compiled = self.code.toolkit
        for name in self.linkage.needed:
            if linked := _RUNTIME.match(name):
                major, minor = int(linked[1]), int(linked[2] or 0)
                if compiled and compiled.major == major and major >= 11:
                    return compiled
                return Version(major, minor)
        return compiled

    @property
    def is_extension(self) -> bool:
        if self.is_torch or self.source.package == "torch":
            return bool(self.code.containers)
        return bool(self.code.containers) or self.links_torch


def _is_torchs_own(path: Path) -> bool:
    in_torch = "torch" in (path.parent.name, path.parent.parent.name)
    has_its_name = bool(TORCH_LIBRARY.fullmatch(path.name)) or path.name.startswith("_C.")
    return in_torch and has_its_name


def read(source: Candidate) -> Binary:
    """Raises FindingError for a damaged file."""
    if system := platforms.other_system(source.path):
        misfit = Misfit(system, "Linux")
        return Binary(source, DeviceCode(Counter()), Linkage(""), False, (), False, misfit=misfit)
    with elf.opened(source.path) as file:
        code, linkage = fatbin.of_file(file), file.linkage()
        is_torch = _is_torchs_own(source.path)
        needs = [] if is_torch else list(file.symbols(defined=False))
        of_torch = {name: None for name in needs if TORCH_SYMBOL.match(name.decode("latin-1"))}
        others = (name for name in needs if name not in of_torch and not _DRIVER_SYMBOL.match(name))
        binary = Binary(source, code, linkage, is_torch, tuple(of_torch), False)
        binary = replace(binary, other_symbols=tuple(others))
        if binary.links_torch and not is_torch and not code.containers:
            says_so = bool(_CUDA_LEFT_OUT.search(file.constants()))
            return replace(binary, says_cuda_is_left_out=says_so)
    return binary


def _undefined(
    names: tuple[bytes, ...], libraries: Iterable[Path], loader: Loader
) -> tuple[bytes, ...]:
    """It reads no more of the libraries than it must, so the likely ones should come first."""
    for path in libraries if names else ():
        exports = loader.exports(path)
        names = tuple(name for name in names if hash(name) not in exports)
        if not names:
            break
    return names


def _readable(names: tuple[bytes, ...]) -> tuple[str, ...]:
    shown = [name.decode("latin-1") for name in names[:_SHOWN_SYMBOLS]]
    return tuple(demangle(shown)) if shown else ()


def _undefined_others(
    binary: Binary, closure: Closure, loader: Loader, siblings: Sequence[Path]
) -> tuple[bytes, ...]:
    direct = [closure.loaded[name] for name in binary.linkage.needed if name in closure.loaded]
    libraries = [*loader.with_python.loaded.values(), *direct, *closure.loaded.values()]
    names = _undefined(binary.other_symbols, dict.fromkeys(libraries), loader)
    # Its package may load its own libraries for all to use. A module's symbols stay private,
    # though a library can use those of the module that loads it.
    is_library = not loader.is_module(binary.source.path) if names else False
    shared = (path for path in siblings if is_library or not loader.is_module(path))
    return _undefined(names, shared, loader)


def resolve(binary: Binary, loader: Loader, siblings: Sequence[Path]) -> Binary:
    """`siblings` are the binaries of its package, which that may load by itself."""
    # torch's libraries are judged from scratch, or what they lack would count as loaded.
    before = loader.with_python if binary.is_torch else loader.with_torch
    folders = list(dict.fromkeys(path.parent for path in siblings))
    folders += loader.nvidia_folders if binary.is_torch else ()
    closure = loader.load([binary.source.path], before, folders, binary.source.root)
    libraries = set(closure.loaded.values())
    torch_first = sorted(libraries, key=lambda library: not TORCH_LIBRARY.fullmatch(library.name))
    missing = _undefined(binary.torch_symbols, torch_first, loader)

    # A library that is missing, too old or another torch's accounts for any symbol.
    is_explained = missing or closure.missing or closure.too_old or before.missing
    is_judged = not is_explained and loader.program and binary.source.package != "torch"
    undefined = _undefined_others(binary, closure, loader, siblings) if is_judged else ()
    return replace(
        binary,
        closure=closure,
        missing_symbols=missing,
        missing_readable=_readable(missing),
        undefined=undefined,
        undefined_readable=_readable(undefined),
    )
