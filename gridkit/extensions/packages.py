"""Imports the Python half of a wheel, as its user will."""

import io
import os
import re
import shlex
import sys
from pathlib import Path

from gridkit.errors import Code, Finding
from gridkit.extensions.pip import Annex, Pip
from gridkit.toolchain import process

# find_packages() sweeps these up, and nobody imports them.
_STRAYS = re.compile(r"(test|example|demo|doc|tool|script|benchmark|config|setup)s?|tests?_.*")
_MISSING = re.compile(r"ModuleNotFoundError: No module named '(\w+)'")
_NEEDS_A_GPU = re.compile(
    r"no NVIDIA driver|No CUDA GPUs|libcuda\.so|CUDA driver|CUDA (is )?(not |un)avail", re.I
)
_IMPORT = """import importlib, sys
sys.path = [sys.argv[1], *filter(None, sys.path)]
import torch
importlib.import_module(sys.argv[2])
"""


def _top_level_names(unpacked: Path) -> list[str]:
    files = [*unpacked.glob("*.py"), *(path.parent for path in unpacked.glob("*/__init__.py"))]
    names = (path.name.removesuffix(".py") for path in files)
    return sorted(name for name in names if name.isidentifier() and not _STRAYS.fullmatch(name))


def _import(name: str, unpacked: Path, annex: Annex, log: io.BufferedIOBase) -> process.Outcome:
    command = [sys.executable, "-c", _IMPORT, str(unpacked), name]
    outcome = process.run(command, 600, annex.added_to(os.environ))
    log.write(f"\n$ import {name}\n{outcome.output}".encode())
    return outcome


def _exception(outcome: process.Outcome) -> str:
    raised = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", outcome.output, re.MULTILINE)
    return str(raised[-1])[:300] if raised else outcome.first_error


def _judge(name: str, outcome: process.Outcome, unpacked: Path) -> Finding:
    """It is an error only if the package is broken, and not merely out of its element."""
    exception = _exception(outcome)
    missing = _MISSING.match(exception)
    is_its_own = missing and (missing[1].startswith("_") or any(unpacked.rglob(f"{missing[1]}.*")))
    if missing and not is_its_own:
        message = f"it imports {missing[1]}, which is not installed, so it was not checked further."
        fix = f"Install what provides {missing[1]}, or use the package from its own checkout."
        return Finding.warning(Code.NOT_INSTALLED, name, message, fix)
    if "beyond top-level package" in exception:
        message = "it is written to be imported from its checkout, and fails on its own."
        return Finding.warning(Code.SOURCE_OR_HEADERS, name, message, "Use the checkout's copy.")
    if _NEEDS_A_GPU.search(exception):
        message = f"importing it needs a GPU, so it was not checked further: {exception}"
        fix = f"On a GPU, run: python -c {shlex.quote(f'import torch, {name}')}"
        return Finding.warning(Code.DRIVER, name, message, fix)
    message = f"its binaries load, but importing the package {outcome.ending}: {exception}"
    fix = "Mend that in its Python sources. If you need only the binaries, add --no-package-check."
    return Finding.error(Code.SOURCE_OR_HEADERS, name, message, fix)


def check(wheel: Path, unpacked: Path, pip: Pip) -> list[Finding]:
    """What the wheel depends on is not installed yet. If that matters, it goes into an annex."""
    annex = Annex(pip.scratch / "dependencies")
    may_fetch = "--no-deps" not in pip.arguments
    findings = []
    for name in _top_level_names(unpacked):
        outcome = _import(name, unpacked, annex, pip.log)
        if not outcome.ok and may_fetch:
            may_fetch = False
            if pip.provide("fetching what it imports", [str(wheel)], annex):
                outcome = _import(name, unpacked, annex, pip.log)
        if not outcome.ok:
            findings.append(_judge(name, outcome, unpacked))
    return findings
