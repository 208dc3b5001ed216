"""The compiled extensions of torch that this process has loaded, and loading them in another."""

import functools
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

import torch

from gridkit.base.findings import FindingError
from gridkit.system.binary import elf
from gridkit.system.binary.symbols import TORCH_LIBRARY

_TORCH = Path(torch.__file__).resolve().parent


@functools.cache
def is_extension(file: str) -> bool:
    """It links torch, and is not torch's own."""
    if Path(file).resolve().is_relative_to(_TORCH):
        return False
    try:
        with elf.opened(Path(file)) as binary:
            return any(map(TORCH_LIBRARY.fullmatch, binary.linkage().needed))
    except FindingError:
        return False


def loaded() -> list[str]:
    """Their files, whether Python, torch or ctypes has loaded them."""
    lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    files = dict.fromkeys(line.split(maxsplit=5)[-1] for line in lines if line.endswith(".so"))
    return list(filter(is_extension, files))


def module_name(file: str) -> str:
    """The last part of it."""
    return Path(file).name.partition(".")[0]


def python_modules() -> list[ModuleType]:
    """Those that are imported, under their own names."""
    modules = [(n, m) for n, m in list(sys.modules.items()) if type(m) is ModuleType]
    return [module for name, module in modules if vars(module).get("__name__") == name]


def packages_around(files: list[str]) -> list[ModuleType]:
    """The imported packages that hold them. Their Python may register an operator's gradient."""
    found = []
    for package in python_modules():
        folders = [] if "." in package.__name__ else vars(package).get("__path__", [])
        if any(Path(file).is_relative_to(os.path.realpath(f)) for f in folders for file in files):
            found.append(package)
    return found


@functools.cache
def module(name: str, file: str) -> ModuleType:
    """By its file, as a module that was built just in time cannot be imported by its name."""
    if package := name.rpartition(".")[0]:
        importlib.import_module(package)
    spec = importlib.util.spec_from_file_location(name, file)
    known = getattr(sys.modules.get(name), "__file__", None)
    if not (spec and spec.loader and os.path.exists(file)) or (
        known and os.path.samefile(known, file)
    ):
        return importlib.import_module(name)
    made = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(made)
    return made
