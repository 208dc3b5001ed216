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
        linked = next(filter(None, map(_RUNTIME.match, self.linkage.needed)), None)
        compiled = self.code.toolkit
        if linked is None or (compiled and compiled.major == int(linked[1]) >= 11):
            return compiled
        return Version(int(linked[1]), int(linked[2] or 0))

    @property
    def is_extension(self) -> bool:
        if self.is_torch or self.source.package == "torch":
            return bool(self.code.containers)
        return bool(self.code.containers) or self.links_torch


def read(source: Candidate) -> Binary:
    """Raises FindingError for a damaged file."""
    with elf.opened(source.path) as file:
        code, linkage = fatbin.of_file(file), file.linkage()
        folder = source.path.parent
        is_torch = "torch" in (folder.name, folder.parent.name) and (
            bool(TORCH_LIBRARY.fullmatch(source.path.name)) or source.path.name.startswith("_C.")
        )
        needs = () if is_torch else file.symbols(defined=False)
        symbols = tuple(name for name in needs if TORCH_SYMBOL.match(name.decode("latin-1")))
        binary = Binary(source, code, linkage, is_torch, symbols, False)
        if binary.links_torch and not is_torch and not code.containers:
            return replace(
                binary, says_cuda_is_left_out=bool(_CUDA_LEFT_OUT.search(file.constants()))
            )
    return binary


def resolve(binary: Binary, loader: Loader, siblings: Iterable[Path]) -> Binary:
    """`siblings` are the folders of its package, from which that may load libraries by itself."""
    # torch's libraries are judged from scratch, or what they lack would count as loaded.
    before = loader.with_python if binary.is_torch else loader.with_torch
    folders = [*siblings, *(loader.nvidia_folders if binary.is_torch else ())]
    closure = loader.load([binary.source.path], before, folders, binary.source.root)
    missing = binary.torch_symbols
    for path in sorted(
        set(closure.loaded.values()), key=lambda p: not TORCH_LIBRARY.fullmatch(p.name)
    ):
        if not missing:
            break
        exports = loader.exports(path)
        missing = tuple(name for name in missing if hash(name) not in exports)
    shown = [name.decode("latin-1") for name in missing[:_SHOWN_SYMBOLS]]
    readable = tuple(demangle(shown)) if shown else ()
    return replace(binary, closure=closure, missing_symbols=missing, missing_readable=readable)
