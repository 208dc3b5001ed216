"""What one binary holds and needs."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from gridkit.diagnose.doctor.loader import Closure, Loader
from gridkit.diagnose.doctor.search import Candidate
from gridkit.toolchain import elf, fatbin
from gridkit.toolchain.demangle import demangle
from gridkit.toolchain.elf import Linkage
from gridkit.toolchain.fatbin import DeviceCode
from gridkit.toolchain.releases import Version
from gridkit.toolchain.symbols import TORCH_LIBRARY, TORCH_SYMBOL

# What extensions say when their CUDA half was left out.
_CUDA_LEFT_OUT = re.compile(rb"(?i)not (compiled|built) with (gpu|cuda)")
_RUNTIME = re.compile(r"libcudart(?:-\w+)?\.so\.(\d+)(?:\.(\d+))?")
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
    with elf.opened(source.path) as file:
        code, linkage = fatbin.of_file(file), file.linkage()
        is_torch = _is_torchs_own(source.path)
        needs = () if is_torch else file.symbols(defined=False)
        symbols = tuple(name for name in needs if TORCH_SYMBOL.match(name.decode("latin-1")))
        binary = Binary(source, code, linkage, is_torch, symbols, says_cuda_is_left_out=False)
        if binary.links_torch and not is_torch and not code.containers:
            says_so = bool(_CUDA_LEFT_OUT.search(file.constants()))
            return replace(binary, says_cuda_is_left_out=says_so)
    return binary


def resolve(binary: Binary, loader: Loader, siblings: Iterable[Path]) -> Binary:
    """`siblings` are the folders of its package, from which that may load libraries by itself."""
    # torch's libraries are judged from scratch, or what they lack would count as loaded.
    before = loader.with_python if binary.is_torch else loader.with_torch
    folders = [*siblings, *(loader.nvidia_folders if binary.is_torch else ())]
    closure = loader.load([binary.source.path], before, folders, binary.source.root)
    missing = binary.torch_symbols
    # torch's libraries come first, so that the others need not be read if those have it all.
    libraries = set(closure.loaded.values())
    for path in sorted(libraries, key=lambda library: not TORCH_LIBRARY.fullmatch(library.name)):
        if not missing:
            break
        exports = loader.exports(path)
        missing = tuple(name for name in missing if hash(name) not in exports)
    shown = [name.decode("latin-1") for name in missing[:_SHOWN_SYMBOLS]]
    readable = tuple(demangle(shown)) if shown else ()
    return replace(binary, closure=closure, missing_symbols=missing, missing_readable=readable)
