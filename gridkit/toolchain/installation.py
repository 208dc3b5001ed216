"""Finds the binaries that were installed with this gridkit, and their sources. It loads nothing."""

import importlib.util
from pathlib import Path

from gridkit.errors import Code, Finding, FindingError
from gridkit.toolchain.record import PACKAGE, REINSTALL, Record, source_hash


def unusable(code: Code, message: str, fix: str = f"Reinstall: {REINSTALL}") -> FindingError:
    return FindingError(Finding.error(code, "gridkit", message, fix))


def find() -> tuple[Path, Record]:
    spec = importlib.util.find_spec(PACKAGE)
    if spec is None or spec.origin is None:
        message = "the kernels are not installed in this Python environment."
        raise unusable(Code.NOT_INSTALLED, message, "In gridkit's folder, run: pip install .")
    folder = Path(spec.origin).parent
    try:
        built = Record.load(folder)
    except (OSError, ValueError, TypeError, KeyError) as error:
        message = f"the build record in {folder} is damaged: {error}."
        raise unusable(Code.UNREADABLE, message) from None
    if not (folder / "portable.so").exists():
        raise unusable(Code.NOT_INSTALLED, f"portable.so is missing from {folder}.")
    csrc = Path(__file__).parents[2] / "csrc"
    if (csrc / "bindings.cpp").exists() and source_hash(csrc) != built.source_hash:
        message = f"the installed kernels were built from other sources than those in {csrc}."
        raise unusable(Code.NOT_INSTALLED, message, f"In {csrc.parent}, run: pip install .")
    return folder, built
