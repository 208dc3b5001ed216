"""Loads the binaries: the installed ones, and those that `gridkit rebuild` made. No torch."""

import functools
import importlib.util
import os
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType

from gridkit.errors import Code, Finding, FindingError, UsageError
from gridkit.native import first_use
from gridkit.toolchain import builds, environment, installation
from gridkit.toolchain.arch import VARIABLE, format_list
from gridkit.toolchain.builds import Build
from gridkit.toolchain.machine import Gpu, Machine
from gridkit.toolchain.record import PACKAGE, Record
from gridkit.toolchain.releases import Version

# The order is that of DType in csrc/common/array.h.
DTYPES = ("float32", "float64", "float16", "bfloat16", "int32", "int64", "uint8")

_on_trial: Build | None = None

_installation = functools.cache(installation.find)


def put_on_trial(build: Build) -> None:
    """In the process that tests a new build: no other binary may pass in its place."""
    global _on_trial
    _on_trial = build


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
        message = f"a binary cannot be loaded here: {error}."
        raise installation.unusable(Code.SYSTEM_LIBRARY, message) from None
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


def cuda_builds() -> list[Build]:
    """Read anew each time, as a rebuild may end while this process runs."""
    if _on_trial:
        return [_on_trial] if _on_trial.record.plan.toolkit else []
    return builds.available(*_installation())


def has_cuda() -> bool:
    return bool(cuda_builds())


@functools.cache
def load_cuda(binary: Path) -> ModuleType:
    return load_file(binary)


def is_installing() -> bool:
    return _on_trial is not None and not _on_trial.rebuilt


def rebuild_command(gpus: Iterable[Gpu] = (), force: bool = False) -> str:
    if not is_installing():
        return builds.command(gpus) + (" --force" if force else "")
    # An install that fails leaves no gridkit command behind.
    capabilities = format_list(sorted({gpu.capability for gpu in gpus}))
    return installation.install_again(f"{VARIABLE}={shlex.quote(capabilities or 'native')}")


def build_for(gpu: Gpu, machine: Machine) -> tuple[Build | None, list[Finding]]:
    """The build that a GPU gets, and its obstacles. If none can run, the installed one's."""
    known = cuda_builds()
    rebuild = rebuild_command([gpu, *machine.gpus])
    if not known:
        message = f"was built for the CPU only, and cannot run on {gpu}."
        return None, [Finding.error(Code.CPU_ONLY_BUILD, "gridkit", message, f"Rebuild: {rebuild}")]
    build = builds.choose(known, gpu, machine) or known[-1]
    findings = build.judge(gpu, machine, rebuild)
    if not _errors(findings) and (reason := builds.load_error(build.binary)):
        message = f"a binary cannot be loaded here: {reason}."
        findings = [Finding.error(Code.SYSTEM_LIBRARY, "gridkit", message, f"Rebuild: {rebuild}")]
    return build, findings


def _errors(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.is_error]


def may_rebuild() -> bool:
    return _on_trial is None and bool(environment.switch(os.environ, "GRIDKIT_REBUILD"))


def rebuild_uncovered(gpus: Sequence[Gpu], machine: Machine) -> None:
    def uncovered(gpu: Gpu) -> bool:
        return builds.choose(cuda_builds(), gpu, machine) is None

    if lacking := list(filter(uncovered, gpus)):
        shelf = builds.shelf(_installation()[0])
        first_use.rebuild(shelf, lacking, cured=lambda: not any(map(uncovered, lacking)))


def _machine(visible: tuple[Gpu, ...]) -> Machine:
    """Any CUDA binary can ask the driver for its version, whichever GPUs it was built for."""
    build = next(filter(builds.loads_here, cuda_builds()), None)
    version = load_cuda(build.binary).driver_version() if build else 0
    return Machine(visible, Version.from_cuda(version) if version else None)


def cuda(gpu: Gpu, visible: tuple[Gpu, ...] = ()) -> ModuleType:
    """A CUDA binary that covers this GPU: caches and shared homes carry wheels elsewhere."""
    if may_rebuild():
        rebuild_uncovered([gpu], _machine(visible))
    build, findings = build_for(gpu, _machine(visible))
    if errors := _errors(findings):
        raise FindingError(*errors)
    assert build
    return load_cuda(build.binary)
