"""What an installation carries so that it can be rebuilt far from any checkout.

That is csrc, and Python's headers, which many machines with a GPU lack and only root can add.
"""

import shutil
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from gridkit.base.findings import Code
from gridkit.build.location import unusable
from gridkit.build.record import Record, source_hash


@dataclass(frozen=True)
class Kit:
    csrc: Path
    python_headers: Path


def _in(package: Path) -> Kit:
    return Kit(package / "csrc", package / "include")


def _copy_python_headers(destination: Path) -> None:
    include = Path(sysconfig.get_path("include"))
    (destination / "cpython").mkdir(parents=True)
    for header in [*include.glob("*.h"), *include.glob("cpython/*.h")]:
        shutil.copyfile(header, destination / header.relative_to(include))
    # Debian's pyconfig.h only points to the real one, in a folder for each kind of processor.
    processor = sysconfig.get_config_var("MULTIARCH") or ""
    configuration = include.parent / processor / include.name / "pyconfig.h"
    terms = Path(sysconfig.get_path("stdlib"), "LICENSE.txt")
    for file in (configuration, terms):
        if file.exists():
            shutil.copyfile(file, destination / file.name)


def pack(csrc: Path, package: Path) -> None:
    kit = _in(package)
    shutil.copytree(csrc, kit.csrc)
    _copy_python_headers(kit.python_headers)


def find(package: Path, record: Record) -> Kit:
    kit = _in(package)
    has_headers = (kit.python_headers / "Python.h").exists()
    if not has_headers or source_hash(kit.csrc) != record.source_hash:
        message = f"the sources and headers in {package} are incomplete, or were changed."
        raise unusable(Code.NOT_INSTALLED, message)
    return kit
