"""A Python environment: where its packages are, and which torch it has."""

import json
import os
import re
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from gridkit.base import process
from gridkit.base.findings import Code, Finding, UsageError
from gridkit.system.machine.releases import Version
from gridkit.system.python.torch_build import TorchBuild

# It takes the current folder off the path before it imports anything.
_ASK = """import sys
sys.path = [entry for entry in sys.path if entry]
import importlib.machinery, json, os
facts = [sys.executable, sys.version_info[:2], os.path.dirname(os.__file__), sys.path]
try:
    libc = os.confstr("CS_GNU_LIBC_VERSION") or ""
except (OSError, ValueError):
    libc = ""
facts += [sys.prefix, os.uname()[4], importlib.machinery.EXTENSION_SUFFIXES, libc]
print("\\n" + json.dumps(facts))
"""


@dataclass(frozen=True)
class Python:
    executable: Path
    version: Version
    sites: tuple[Path, ...]  # The search path without the standard library.
    torch: TorchBuild | None = None
    torch_folder: Path | None = None
    processor: str = "x86_64"
    packages: frozenset[str] = frozenset()  # Names as in the folders, such as nvidia_cudnn_cu12.
    made_by_uv: bool = False
    suffixes: tuple[str, ...] = ()  # Of the compiled modules that it imports.
    glibc: Version | None = None  # None with musl.


def has_pip() -> bool:
    """Of this interpreter. importlib.util.find_spec would tell setuptools that pip is running."""
    return PathFinder.find_spec("pip") is not None


def _ask(given: str | None, env: Mapping[str, str]) -> list[Any]:
    program = os.path.expanduser(given or sys.executable)
    if os.path.isdir(program):
        program = os.path.join(program, "bin", "python")
    outcome = process.run([shutil.which(program) or program, "-c", _ASK], 30, env)
    try:
        # Start-up files may print too, so the answer is the last line that looks like one.
        answers = [line for line in outcome.output.splitlines() if line.startswith('["')]
        return list(json.loads(answers[-1]))
    except (IndexError, ValueError):
        message = f"expected a Python interpreter, but {program} did not run as one: "
        fix = "Give the path of an environment or of its bin/python."
        finding = Finding.error(Code.SETTING, "--python", message + outcome.first_error, fix)
        raise UsageError(finding) from None


def _packages(sites: tuple[Path, ...]) -> frozenset[str]:
    records = (record for site in sites for record in site.glob("*-info"))
    return frozenset(record.stem.partition("-")[0].lower() for record in records)


def _is_uv_environment(prefix: str) -> bool:
    settings = Path(prefix, "pyvenv.cfg")
    return settings.is_file() and b"\nuv = " in settings.read_bytes()


def examine(given: str | None = None, env: Mapping[str, str] = os.environ) -> Python:
    """`given` is an interpreter, by name or path, or an environment's folder."""
    executable, version, standard, path, prefix, processor, suffixes, libc = _ask(given, env)
    glibc = re.match(r"glibc (\d+\.\d+)", libc)
    library = {standard, os.path.join(standard, "lib-dynload")}
    entries = [Path(entry) for entry in path if entry not in library and os.path.exists(entry)]
    sites = tuple(dict.fromkeys(entries))
    folder = next((s / "torch" for s in sites if os.path.isfile(s / "torch/version.py")), None)
    return Python(
        executable=Path(executable),
        version=Version(*version),
        sites=sites,
        torch=TorchBuild.read(folder) if folder else None,
        torch_folder=folder,
        processor=processor,
        packages=_packages(sites),
        made_by_uv=_is_uv_environment(prefix),
        suffixes=tuple(suffixes),
        glibc=Version.parse(glibc[1]) if glibc else None,
    )
