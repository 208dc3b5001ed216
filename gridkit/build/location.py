"""Finds the binaries that were installed with this gridkit, and their sources. It loads nothing."""

import importlib.util
import os
import re
import shlex
import sys
from pathlib import Path

from gridkit.base.findings import Code, Finding, FindingError
from gridkit.build.record import PACKAGE, Record, source_hash


def _reinstall() -> str:
    """The fix for a damaged installation, with the source that its installer noted."""
    # Here, because every program imports this module before its first operator.
    from gridkit.system.python import commands, installed, interpreter

    package = installed.packages([Path(entry) for entry in sys.path]).get("gridkit-torch")
    source = package and (package.pips_source or package.pips_wheel)
    # The installer's cache would hand back the same wheel, whatever the GPU.
    words = ["install", "--no-cache-dir", "--force-reinstall", "--no-deps"]
    if package and source and (not os.path.isabs(source) or os.path.exists(source)):
        words += ["-e"] * package.is_editable
        return f"Reinstall: {commands.pip(interpreter.examine(), *words, source)}"
    return f"In gridkit's folder, run: {commands.pip(interpreter.examine(), *words, '.')}"


def install_again(setting: str) -> str:
    """For a build that is under way, whose folder is the current one."""
    folder = os.getcwd()
    # uv builds with another interpreter, and pip builds a download in a folder that it deletes.
    if "/builds-v" in sys.prefix or re.search("/pip-(req-build|install|wheel)-", folder):
        return f"repeat your install command, after: export {setting}"
    is_isolated = "pip-build-env-" in os.environ.get("PYTHONPATH", "")
    pip = [sys.executable, "-m", "pip", "install", *["--no-build-isolation"] * (not is_isolated)]
    return f"{setting} {shlex.join([*pip, folder])}"


def unusable(code: Code, message: str, fix: str = "") -> FindingError:
    return FindingError(Finding.error(code, "gridkit", message, fix or _reinstall()))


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
