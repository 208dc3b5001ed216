"""Compiles the .cu files of csrc with g++, against the emulator, and the CPU's under ASan."""

import fcntl
import functools
import os
import platform
import subprocess
import sys
from pathlib import Path

from gridkit.base import limits
from gridkit.build import ninja, recipe
from gridkit.toolchain import compilers

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "build" / "emulator"

_SANITIZE = {
    "plain": (),
    "asan": ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"),
    "tsan": ("-fsanitize=thread",),
}


@functools.cache
def _compiler():
    return compilers.named_by("CXX", {**os.environ, "CXX": "g++"})


def _libraries(variant):
    compiler, sanitize = _compiler(), _SANITIZE[variant]
    base = (*compiler.command, *recipe.CXX_FLAGS, "-Iemulator/include", "-Wall", "-Wextra")
    base += ("-Werror", "-Wno-unknown-pragmas", "-fno-strict-aliasing")
    checked = (*base, *sanitize, *(("-O1", "-g1") if sanitize else ("-O2",)), "-x", "c++")
    # The scheduler is the hardware: the sanitizers must not see its accesses.
    hidden = (*base, "-O2", f"-DEMULATOR_{variant.upper()}")

    def objects(command, *sources):
        return tuple(ninja.Object(source, command, str(compiler)) for source in sources)

    parts = "scheduler", "runtime", "tensor_core", "warpgroups"
    machine = objects(hidden, *(f"emulator/{part}.cpp" for part in parts))
    kernels = objects((*checked, recipe.WITH_WGMMA), *recipe.sources(FOLDER, "*.cu"))
    linker = (*compiler.command, *sanitize)
    return [
        ninja.Library(f"{variant}.so", (recipe.bindings(compiler), *kernels, *machine), linker),
        ninja.Library(
            f"planted_{variant}.so", objects(checked, "emulator/planted.cu") + machine, linker
        ),
    ]


def _cpu_with_asan():
    """Portable, and on one thread."""
    compiler, sanitize = _compiler(), "-fsanitize=address"
    command = (*compiler.command, *recipe.CXX_FLAGS, sanitize, "-O1", "-g1")
    sources = recipe.sources(FOLDER, "*_cpu.cpp")
    kernels = [ninja.Object(source, command, str(compiler)) for source in sources]
    linker = (*compiler.command, sanitize)
    return [ninja.Library("cpu_asan.so", (recipe.bindings(compiler), *kernels), linker)]


def _build(describe):
    FOLDER.mkdir(parents=True, exist_ok=True)
    with open(FOLDER / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        recipe.copy_sources(ROOT / "csrc", FOLDER)
        ninja.mirror(Path(__file__).parent, FOLDER / "emulator")
        libraries = describe()
        ninja.build(libraries, FOLDER, limits.processors())
    return tuple(FOLDER / library.name for library in libraries)


@functools.cache
def build(variant):
    """The paths of gridkit's kernels and of the planted ones."""
    return _build(lambda: _libraries(variant))


@functools.cache
def build_cpu_with_asan():
    return _build(_cpu_with_asan)[0]


def _library_path(name):
    command = [*_compiler().command, f"-print-file-name={name}"]
    return subprocess.check_output(command, text=True).strip()


def run_python(variant, code, *args):
    """Runs Python code in a process that has the variant's sanitizer loaded."""
    env = os.environ | {
        "PYTHONPATH": str(ROOT),
        "OMP_THREAD_LIMIT": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    command = [sys.executable, "-c", code, *map(str, args)]
    if variant != "plain":
        paths = [_library_path(name) for name in (f"lib{variant}.so", "libstdc++.so")]
        # A vast allocation fails, as it would without ASan.
        options = "detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb=1024"
        env |= {"ASAN_OPTIONS": options, "TSAN_OPTIONS": "halt_on_error=1"}
        command = ["env", f"LD_PRELOAD={' '.join(paths)}", *command]
        # Older sanitizers cannot map their shadow memory under the randomisation of newer kernels.
        fixed = ["setarch", platform.machine(), "-R"]
        if subprocess.run([*fixed, "true"], capture_output=True).returncode == 0:
            command = fixed + command
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
