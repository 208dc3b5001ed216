"""The C++ compilers on this machine."""

import math
import os
import re
import shlex
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gridkit.base import environment, process
from gridkit.base.findings import Code, Finding, UsageError, Word
from gridkit.system.machine.releases import Version
from gridkit.toolchain import parts

OLDEST_GCC = 9
_LAUNCHERS = ("ccache", "sccache", "distcc")
_NAME = re.compile(r"(g|clang)\+\+(-\d+)?|c\+\+")


class Family(Word):
    GCC = "gcc"
    CLANG = "clang"


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    family: Family
    version: Version
    fetched_into: Path | None = None  # None: it belongs to the machine.

    @property
    def is_too_old(self) -> bool:
        return self.family == Family.GCC and self.version.major < OLDEST_GCC

    @property
    def executable(self) -> str:
        """Without a launcher or flags, which nvcc cannot take."""
        return next(word for word in self.command if Path(word).name not in _LAUNCHERS)

    def __str__(self) -> str:
        return f"{self.family} {self.version} ({self.executable})"


def _fetched_into(command: list[str]) -> Path | None:
    """`gridkit env` passes a fetched compiler on in CXX, so it is known by its folder."""
    folder = Path(command[0]).parent.parent
    return folder if os.path.isfile(folder / parts.MANIFEST) else None


def identify(words: list[str], env: Mapping[str, str]) -> Compiler | None:
    command = [shutil.which(word, path=env.get("PATH")) or word for word in words]
    command = [os.path.abspath(word) if os.path.isfile(word) else word for word in command]
    macros = process.run([*command, "-dM", "-E", "-x", "c++", os.devnull], 60, env).output
    values = dict(re.findall(r"#define (\w+) (\d+)", macros))
    for family, major, minor in (
        (Family.CLANG, "__clang_major__", "__clang_minor__"),
        (Family.GCC, "__GNUC__", "__GNUC_MINOR__"),
    ):
        if major in values:
            version = Version(int(values[major]), int(values[minor]))
            return Compiler(tuple(command), family, version, _fetched_into(command))
    return None


def named_by(variable: str, env: Mapping[str, str]) -> Compiler | None:
    """The compiler that CXX or CUDAHOSTCXX names, or None if it is not set."""
    value = environment.text(env, variable)
    if not value:
        return None
    try:
        compiler = identify([value] if os.path.isfile(value) else shlex.split(value), env)
    except ValueError:
        compiler = None
    if compiler is None:
        message = f"expected a working g++ or clang++, found {value!r}, which did not run as one."
        fix = f"Point {variable} at a C++ compiler, or unset it."
        raise UsageError(Finding.error(Code.HOST_TOOLCHAIN, variable, message, fix))
    return compiler


def _preference(name: str) -> tuple[bool, float, bool]:
    """gcc before clang. Within each, the default one, then the numbered, newest first."""
    number = name.partition("-")[2]
    newness = int(number) if number else math.inf
    return name.startswith("clang"), -newness, name == "c++"


def discover(env: Mapping[str, str]) -> tuple[Compiler, ...]:
    """The one in CXX first, and then those on PATH."""
    paths: dict[str, Path] = {}
    for folder in map(Path, os.get_exec_path(dict(env))):
        for path in folder.glob("*++*"):
            if _NAME.fullmatch(path.name):
                paths.setdefault(path.name, path)

    found = [named_by("CXX", env)]
    found += [identify([str(paths[name])], env) for name in sorted(paths, key=_preference)]
    distinct: dict[tuple[Family, Version], Compiler] = {}
    for compiler in filter(None, found):
        distinct.setdefault((compiler.family, compiler.version), compiler)
    return tuple(distinct.values())
