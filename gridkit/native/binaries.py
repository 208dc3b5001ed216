"""Finds and loads the installed binaries. No torch."""

import functools
import importlib.util
import os
from pathlib import Path
from types import ModuleType

from gridkit.errors import Code, Finding, FindingError, UsageError
from gridkit.toolchain import coverage, environment, fatbin
from gridkit.toolchain.machine import Gpu, Machine
from gridkit.toolchain.record import PACKAGE, REINSTALL, Record, source_hash
from gridkit.toolchain.releases import Version

# The order is that of DType in csrc/common/array.h.
DTYPES = ("float32", "float64", "float16", "bfloat16", "int32", "int64", "uint8")


def _unusable(code: Code, message: str, fix: str = f"Rebuild: {REINSTALL}") -> FindingError:
    return FindingError(Finding.error(code, "gridkit", message, fix))


@functools.cache
def _installation() -> tuple[Path, Record]:
    spec = importlib.util.find_spec(PACKAGE)
    if spec is None or spec.origin is None:
        message = "the kernels are not installed in this Python environment."
        raise _unusable(Code.NOT_INSTALLED, message, "In gridkit's folder, run: pip install .")
    folder = Path(spec.origin).parent
    try:
        built = Record.load(folder)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise _unusable(
            Code.UNREADABLE, f"the build record in {folder} is damaged: {error}."
        ) from None
    csrc = Path(__file__).parents[2] / "csrc"
    if (csrc / "bindings.cpp").exists() and source_hash(csrc) != built.source_hash:
        message = f"the installed kernels were built from other sources than those in {csrc}."
        raise _unusable(Code.NOT_INSTALLED, message, f"In {csrc.parent}, run: pip install .")
    return folder, built


def record() -> Record:
    return _installation()[1]


def load_file(path: Path) -> ModuleType:
    # All binaries define the module `kernels`; the prefix keeps Python from confusing them.
    name = f"{PACKAGE}.{path.stem}_{abs(hash(path))}.kernels"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise _unusable(Code.SYSTEM_LIBRARY, f"a binary cannot be loaded here: {error}.") from None
    return module


@functools.cache
def load(name: str) -> ModuleType:
    return load_file(_installation()[0] / f"{name}.so")


def instruction_sets() -> list[str]:
    """The CPU binaries that this processor can run, fastest first."""
    return list(load("portable").instruction_sets())


@functools.cache
def cpu() -> ModuleType:
    usable = instruction_sets()
    wanted = environment.text(os.environ, "GRIDKIT_CPU").lower() or usable[0]
    if wanted not in usable:
        message = f"expected one of {', '.join(usable)} on this processor, found {wanted!r}."
        raise UsageError(Finding.error(Code.SETTING, "GRIDKIT_CPU", message, "Unset it."))
    return load(wanted)


def has_cuda() -> bool:
    return record().plan.toolkit is not None


def obstacles(gpu: Gpu, machine: Machine) -> list[Finding]:
    """What stands between the CUDA binary and a GPU, judged from the file before any launch."""
    toolkit = record().plan.toolkit
    if toolkit is None:
        message = f"was built for the CPU only, and cannot run on {gpu}."
        fix = f"Rebuild: GRIDKIT_CUDA=1 {REINSTALL}"
        return [Finding.error(Code.CPU_ONLY_BUILD, "gridkit", message, fix)]
    runtime = Version.parse(toolkit.version)
    code = fatbin.read(_installation()[0] / "cuda.so")
    return [
        *coverage.judge("gridkit", code, gpu, machine, REINSTALL),
        *coverage.judge_runtime(runtime, machine, "gridkit", f"rebuild here: {REINSTALL}"),
    ]


def cuda(gpu: Gpu, visible: tuple[Gpu, ...] = ()) -> ModuleType:
    """The CUDA binary, if it covers this GPU: caches and shared homes carry wheels elsewhere."""
    version = load("cuda").driver_version() if has_cuda() else 0
    machine = Machine(visible, Version.from_cuda(version) if version else None)
    if errors := [finding for finding in obstacles(gpu, machine) if finding.is_error]:
        raise FindingError(*errors)
    return load("cuda")
