"""Writes and runs a ninja build. It knows nothing of CUDA."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ninja.ninja_syntax import Writer, escape

from gridkit.base import limits
from gridkit.base.findings import Code, Finding, FindingError


@dataclass(frozen=True)
class Object:
    source: str  # Relative to the build folder.
    command: tuple[str, ...]
    toolchain: str  # What else decides the result, such as the compiler's version.

    @property
    def path(self) -> str:
        # Named by all that made it, so that an object of another plan is never linked.
        digest = hashlib.sha256(repr((self.source, self.command, self.toolchain)).encode())
        return f"objects/{Path(self.source).stem}-{digest.hexdigest()[:10]}.o"


@dataclass(frozen=True)
class Library:
    name: str
    objects: tuple[Object, ...]
    linker: tuple[str, ...]
    libraries: tuple[str, ...] = ()


def mirror(source: Path, destination: Path) -> None:
    """Copies what differs. Contents decide, as the dates of a checkout or an sdist mean little."""
    wanted = {path.relative_to(source) for path in source.rglob("*") if path.is_file()}
    for path in destination.rglob("*"):
        if path.is_file() and path.relative_to(destination) not in wanted:
            path.unlink()
    for relative in wanted:
        data, copy = (source / relative).read_bytes(), destination / relative
        if not copy.exists() or copy.read_bytes() != data:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(data)


def _shell(words: Sequence[str]) -> str:
    return escape(shlex.join(words))


def _write_script(libraries: Sequence[Library], path: Path) -> None:
    # An object that several libraries share is compiled once, and labelled with the last of them.
    owners = {item: library.name for library in libraries for item in library.objects}
    with open(path, "w") as file:
        # Wrapping a line would lose the second of two spaces in a path.
        writer = Writer(file, width=sys.maxsize)  # type: ignore[arg-type]  # Its stub is wrong.
        compile_command = "$tool -MMD -MF $out.d -c $in -o $out"
        writer.rule("compile", compile_command, description="$label", depfile="$out.d")
        writer.rule("link", "$tool -shared $in $libraries -o $out", description="link $out")
        for item, owner in owners.items():
            settings = {"tool": _shell(item.command), "label": f"{item.source} for {owner}"}
            writer.build([item.path], "compile", [item.source], variables=settings)
        for library in libraries:
            objects = [item.path for item in library.objects]
            settings = {"tool": _shell(library.linker), "libraries": _shell(library.libraries)}
            writer.build([library.name], "link", objects, variables=settings)


def _executable() -> str:
    search = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if found := shutil.which("ninja", path=search):
        return found
    fix = "Run: pip install ninja"
    raise FindingError(Finding.error(Code.HOST_TOOLCHAIN, "ninja", "it was not found.", fix))


def _failure(log: list[str]) -> Finding:
    if limits.shows_a_kill("".join(log)):
        return limits.KILLED_ALONE
    if any("No space left on device" in line for line in log):
        fix = "Free some space, or point TMPDIR at a larger disk."
        return Finding.error(Code.BUILD_PROCESS, "compiler", "the disk is full.", fix)
    errors = [line.strip() for line in log if re.search(r"\b(error|fatal)\b.*:", line)]
    last_line = log[-1] if log else "ninja gave no output"
    first = (errors[0] if errors else last_line)[:300]
    fix = "The full output is above. CXX and CUDAHOSTCXX choose other compilers."
    if re.search(r"omp\.h|-lg?omp|openmp", first):
        fix = "Install the compiler's OpenMP library (libomp-dev for clang), or set CXX=g++."
    return Finding.error(Code.HOST_TOOLCHAIN, "compiler", first, fix)


def build(libraries: Sequence[Library], folder: Path, jobs: int) -> None:
    _write_script(libraries, folder / "build.ninja")
    log = []
    with subprocess.Popen(
        [_executable(), f"-j{jobs}"],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as ninja:
        for line in ninja.stdout or ():
            print(line, end="", flush=True)
            log.append(line)
    if ninja.returncode == 0:
        return
    if jobs == 1 or not limits.shows_a_kill("".join(log)):
        raise FindingError(_failure(log))
    print(f"gridkit: a compiler was killed. Going on with MAX_JOBS={jobs // 2}", flush=True)
    build(libraries, folder, jobs // 2)
