"""The environment variables under which torch's builder follows a plan."""

import contextlib
import ctypes
import hashlib
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from gridkit.base import cache
from gridkit.extensions.plan import Setup
from gridkit.system.machine import torch_archs
from gridkit.system.machine.arch import VARIABLE, Target, format_list, gencode_flags, torch_accepts
from gridkit.system.python.interpreter import Python
from gridkit.toolchain.compilers import Compiler, Family
from gridkit.toolchain.toolkits import Toolkit

# The flags that an earlier `gridkit env` may have left in NVCC_APPEND_FLAGS.
_OUR_FLAGS = re.compile(r"""-gencode=arch=compute_\w+,code=\w+|-ccbin="[^"]*\"""")


def _readable_by_torch(setup: Setup, toolkit: Toolkit) -> list[Target]:
    """Its builder refuses entries that it does not know, so nvcc is given those directly."""
    builder = torch_archs.read(setup.python.torch_folder)
    if readable := [target for target in setup.targets if torch_accepts(target.arch, builder)]:
        return readable
    # With an empty list it would look for a GPU, so it gets one that does no harm.
    return [Target(min(arch for arch in toolkit.archs if torch_accepts(arch, builder)))]


def _nvidia_wheels(python: Python) -> list[Path]:
    """The folders of the CUDA libraries that came with torch."""
    found = [path for site in python.sites for path in sorted(site.glob("nvidia/*"))]
    return [path for path in found if path.is_dir()]


def _folder_of_links(folders: Sequence[Path], work: Path, create: bool) -> Path:
    """NVIDIA's wheels have libcudart.so.13, and the linker looks for libcudart.so."""
    links = {}
    for folder in reversed(folders):  # So that the first folder wins.
        for library in sorted(folder.glob("lib*.so.*")):
            links[library.name.partition(".so")[0] + ".so"] = library
    digest = hashlib.sha256(repr(sorted(links.items())).encode()).hexdigest()
    destination = work / "links" / digest[:16]
    if create and links:
        destination.mkdir(parents=True, exist_ok=True)
        for name, library in links.items():
            with contextlib.suppress(FileExistsError):
                (destination / name).symlink_to(library)
    return destination


def _extended(env: Mapping[str, str], name: str, added: Sequence[Path]) -> str:
    entries = [*env.get(name, "").split(os.pathsep), *map(str, added)]
    return os.pathsep.join(dict.fromkeys(entry for entry in entries if entry))


def _search_paths(
    toolkit: Toolkit, python: Python, env: Mapping[str, str], work: Path, create: bool
) -> dict[str, str]:
    """A small toolkit lacks headers and libraries that torch's own headers need."""
    runtime, wheels = Path(str(toolkit.cudart)).parent, _nvidia_wheels(python)
    includes = [folder / "include" for folder in (runtime.parent, *wheels)]
    # Moving /usr/include forward would break the `#include_next` of the C++ headers.
    headers = [folder for folder in includes if folder.is_dir() and folder != Path("/usr/include")]
    links = _folder_of_links([runtime, *(wheel / "lib" for wheel in wheels)], work, create)
    libraries = [runtime, links]
    if (runtime / "stubs").is_dir():
        libraries.append(runtime / "stubs")
    return {
        "CPATH": _extended(env, "CPATH", headers),
        "LIBRARY_PATH": _extended(env, "LIBRARY_PATH", libraries),
    }


def _first_on_path(folder: Path, env: Mapping[str, str]) -> str:
    return os.pathsep.join(dict.fromkeys([str(folder), *os.get_exec_path(dict(env))]))


def _machines_cxx_library() -> str:
    """The libstdc++ that this Python loads, as it will for torch."""
    ctypes.CDLL("libstdc++.so.6")
    mapped = Path("/proc/self/maps").read_text().splitlines()
    return next(line.split(maxsplit=5)[5] for line in mapped if "/libstdc++.so.6" in line)


def compiler_variables(compiler: Compiler | None, env: Mapping[str, str]) -> dict[str, str]:
    """What makes a build use a fetched compiler, and its result need nothing from the cache."""
    if compiler is None or not compiler.fetched_into:
        return {}
    # By name, because torch and setuptools disagree on how to quote a path with a space.
    program = Path(compiler.executable)
    # An extension must share torch's libstdc++, which may be older than this compiler's.
    # So that one comes first, and only what it lacks is linked statically.
    ours = [_machines_cxx_library(), "-static-libstdc++", "-Wl,--exclude-libs,libstdc++.a"]
    flags = env.get("LDFLAGS", "")
    if shlex.join(ours) not in flags:
        flags = f"{flags} {shlex.join(ours)}".strip()
    return {
        "PATH": _first_on_path(program.parent, env),
        "CXX": program.name,
        "CC": program.name.removesuffix("g++") + "gcc",
        "LDFLAGS": flags,
    }


def _compilers_by_name(env: Mapping[str, str]) -> dict[str, str]:
    """setuptools splits CC and CXX at a space, so such a compiler is found through PATH."""
    settings: dict[str, str] = {}
    for variable in ("CC", "CXX"):
        program = Path(env.get(variable, ""))
        if " " in str(program) and program.is_file():
            settings["PATH"] = _first_on_path(program.parent, {**env, **settings})
            settings[variable] = program.name
    return settings


def _as_one_program(compiler: Compiler | None, work: Path, create: bool) -> dict[str, str]:
    """torch takes all of CXX for one name, so a script stands for one such as "ccache g++"."""
    if compiler is None or len(compiler.command) == 1:
        return {}
    text = f'#!/bin/sh\nexec {shlex.join(compiler.command)} "$@"\n'
    digest = hashlib.sha256(os.fsencode(text)).hexdigest()
    # torch tells the kind of compiler by its name.
    name = "gridkit-clang++" if compiler.family == Family.CLANG else "gridkit-g++"
    script = work / "links" / digest[:16] / name
    if create and not os.access(script, os.X_OK):
        script.parent.mkdir(parents=True, exist_ok=True)
        script.write_bytes(os.fsencode(text))
        script.chmod(0o755)
    return {"CXX": str(script)}


def variables(
    setup: Setup, env: Mapping[str, str], create: bool = True, work: Path | None = None
) -> dict[str, str]:
    """What to set on top of `env`. Setting them twice changes nothing.

    MAX_JOBS is not among them, as projects guard their memory only while it is unset.
    `work` takes the cache's place for the files that they name.
    """
    work = work or cache.folder(env)
    settings = _as_one_program(setup.facts.compiler, work, create)
    toolkit = setup.toolkit
    if toolkit is None or toolkit.host is None:
        settings |= compiler_variables(setup.facts.compiler, env)
        return settings | _compilers_by_name({**env, **settings})
    # torch drops its architecture flags if any other flag, such as a path, contains "arch".
    flags = _OUR_FLAGS.sub("", env.get("NVCC_APPEND_FLAGS", "")).split()
    flags += gencode_flags(setup.targets)
    has_own_compiler = toolkit.host != setup.facts.compiler
    if has_own_compiler or toolkit.host.fetched_into or "CXX" in env or "CC" in env:
        # nvcc splits this variable at every space, and takes quotes for part of a name.
        host = Path(toolkit.host.executable)
        is_by_name = toolkit.host.fetched_into or " " in str(host)
        flags = [flag for flag in flags if not flag.startswith("-ccbin=")]
        flags.append(f"-ccbin={host.name if is_by_name else host}")
        if is_by_name:
            settings["PATH"] = _first_on_path(host.parent, env)
    if has_own_compiler:
        # torch refuses a CXX that is too new for nvcc, whichever compiler nvcc is given.
        settings["CXX"] = toolkit.host.executable
    settings |= compiler_variables(toolkit.host, env)
    settings |= _compilers_by_name({**env, **settings})
    if " " in toolkit.nvcc:
        settings["PYTORCH_NVCC"] = shlex.quote(toolkit.nvcc)  # torch does not quote it.
    return settings | {
        "CUDA_HOME": toolkit.home,
        "FORCE_CUDA": "1",
        VARIABLE: format_list(_readable_by_torch(setup, toolkit)),
        "NVCC_APPEND_FLAGS": " ".join(flags),
        **_search_paths(toolkit, setup.python, env, work, create),
    }
