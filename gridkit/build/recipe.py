"""The compiler commands for each binary of a plan."""

import os
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import pybind11

from gridkit.base.findings import Code, Finding, FindingError
from gridkit.build.ninja import Library, Object, mirror
from gridkit.build.plan import WGMMA, Plan
from gridkit.system.machine.arch import Target, gencode_flags
from gridkit.toolchain.compilers import Compiler
from gridkit.toolchain.toolkits import Toolkit

# Without contraction, coordinates round as they do on CUDA and in the twins.
HOST_FLAGS = ("-fPIC", "-fvisibility=hidden", "-ffp-contract=off")
CXX_FLAGS = ("-std=c++17", "-Icsrc", *HOST_FLAGS)

WITH_WGMMA = "-DGRIDKIT_WGMMA"

# One binary for each, chosen at run time. Never -march=native: wheels travel between machines.
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_INSTRUCTION_FLAGS = {
    "portable": (),
    "avx2": _AVX2,
    "avx512": (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
}


def copy_sources(csrc: Path, folder: Path) -> None:
    """pybind11 too: pip puts it in a new place for each build, which would change the command."""
    mirror(csrc, folder / "csrc")
    mirror(Path(pybind11.get_include()), folder / "pybind11")


def sources(folder: Path, pattern: str) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in (folder / "csrc").rglob(pattern))


def bindings(compiler: Compiler, python_headers: Path | None = None) -> Object:
    headers = str(python_headers or sysconfig.get_path("include"))
    if not Path(headers, "Python.h").exists():
        version = sysconfig.get_python_version()
        fix = f"Run: sudo apt install python{version}-dev, or sudo dnf install python3-devel"
        message = f"Python.h is not in {headers}."
        raise FindingError(Finding.error(Code.SOURCE_OR_HEADERS, "Python", message, fix))
    includes = ("-isystem", headers, "-isystem", "pybind11")
    command = (*compiler.command, *CXX_FLAGS, "-O1", "-DNDEBUG", *includes)
    return Object("csrc/bindings.cpp", command, f"{compiler} {pybind11.__version__}")


def _linker(compiler: Compiler) -> tuple[str, ...]:
    if not compiler.fetched_into:
        return compiler.command
    # The machine may lack this compiler's libraries, or have older ones. See `carried_libraries`.
    private = ("-static-libstdc++", "-static-libgcc", "-Wl,--exclude-libs,ALL")
    return (*compiler.command, *private, "-Wl,--enable-new-dtags,-rpath,$ORIGIN")


def carried_libraries(plan: Plan) -> list[Path]:
    """What must be copied beside the binaries, so that they need nothing from the cache.

    OpenMP is not linked statically: where torch has loaded its own, both share one pool of threads.
    """
    home = plan.compiler.fetched_into
    return [home / "lib/libgomp.so.1"] if home else []


def _cpu_library(compiler: Compiler, instructions: str, folder: Path) -> Library:
    # Selects in vector loops need -fno-trapping-math. It does not change results.
    flags = ("-O3", "-fopenmp", "-fno-trapping-math", *_INSTRUCTION_FLAGS[instructions])
    command = (*compiler.command, *CXX_FLAGS, *flags)
    objects = [Object(source, command, str(compiler)) for source in sources(folder, "*_cpu.cpp")]
    linker = (*_linker(compiler), "-fopenmp")
    return Library(f"{instructions}.so", (bindings(compiler), *objects), linker)


def nvcc_command(toolkit: Toolkit, targets: Iterable[Target]) -> tuple[str, ...]:
    assert toolkit.host, "a chosen toolkit has passed its trial compile"
    command = [toolkit.nvcc, "-ccbin", toolkit.host.executable, "-std=c++17", "-O2", "-Icsrc"]
    command += [f"-Xcompiler={','.join(HOST_FLAGS)}", "-Wno-deprecated-gpu-targets"]
    return (*command, *gencode_flags(targets))


def cuda_library(
    plan: Plan, toolkit: Toolkit, folder: Path, python_headers: Path | None = None
) -> Library:
    commands = {"*_cuda.cu": nvcc_command(toolkit, plan.targets)}
    if plan.wgmma:
        commands["*_sm90a.cu"] = nvcc_command(toolkit, [WGMMA])
    hidden_flags = [os.environ.get(f"NVCC_{where}_FLAGS") for where in ("PREPEND", "APPEND")]
    identity = f"{toolkit} {toolkit.host} {hidden_flags}"
    objects = [
        Object(source, (*command, WITH_WGMMA) if plan.wgmma else command, identity)
        for pattern, command in commands.items()
        for source in sources(folder, pattern)
    ]
    # The static runtime stays private, so that it cannot mix with torch's.
    linker = (*_linker(plan.compiler), "-Wl,--exclude-libs,ALL")
    runtime = (str(toolkit.cudart), "-ldl", "-lrt", "-lpthread")
    return Library("cuda.so", (bindings(plan.compiler, python_headers), *objects), linker, runtime)


def libraries(plan: Plan, folder: Path) -> list[Library]:
    """`folder` holds a copy of csrc, so that no command has the checkout's path in it."""
    cuda = [cuda_library(plan, plan.toolkit, folder)] if plan.toolkit else []
    return cuda + [_cpu_library(plan.compiler, name, folder) for name in plan.instruction_sets]
