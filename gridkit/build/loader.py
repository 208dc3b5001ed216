"""Loads the binaries: the installed ones, and those that `gridkit rebuild` made."""

import functools
import importlib.util
import shlex
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from gridkit.base.findings import Code, Finding
from gridkit.build import location, store
from gridkit.build.record import PACKAGE, Record
from gridkit.build.store import Build
from gridkit.system.machine.arch import VARIABLE, format_list
from gridkit.system.machine.gpus import Gpu, Machine

# The order is that of DType in csrc/common/array.h.
DTYPES = ("float32", "float64", "float16", "bfloat16", "int32", "int64", "uint8")

_on_trial: Build | None = None

_installation = functools.cache(location.find)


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
        raise location.unusable(Code.SYSTEM_LIBRARY, message) from None
    return module


@functools.cache
def load(name: str) -> ModuleType:
    return load_file(_installation()[0] / f"{name}.so")


def instruction_sets() -> list[str]:
    """The CPU binaries that this processor can run, fastest first."""
    return list(load("portable").instruction_sets())


def cuda_builds() -> list[Build]:
    """Read anew each time, as a rebuild may end while this process runs."""
    if _on_trial:
        return [_on_trial] if _on_trial.record.plan.toolkit else []
    return store.available(*_installation())


def has_cuda() -> bool:
    return bool(cuda_builds())


@functools.cache
def load_cuda(binary: Path) -> ModuleType:
    return load_file(binary)


def is_on_trial() -> bool:
    return _on_trial is not None


def package() -> Path:
    return _installation()[0]


def is_installing() -> bool:
    return _on_trial is not None and not _on_trial.rebuilt


def rebuild_command(gpus: Iterable[Gpu] = (), force: bool = False) -> str:
    if not is_installing():
        return store.command(gpus) + (" --force" if force else "")
    # An install that fails leaves no gridkit command behind.
    capabilities = format_list(sorted({gpu.capability for gpu in gpus}))
    return location.install_again(f"{VARIABLE}={shlex.quote(capabilities or 'native')}")


def build_for(gpu: Gpu, machine: Machine) -> tuple[Build | None, list[Finding]]:
    """The build that a GPU gets, and its obstacles. If none can run, the installed one's."""
    known = cuda_builds()
    rebuild = rebuild_command([gpu, *machine.gpus])
    if not known:
        message = f"was built for the CPU only, and cannot run on {gpu}."
        return None, [Finding.error(Code.CPU_ONLY_BUILD, "gridkit", message, f"Rebuild: {rebuild}")]
    build = store.choose(known, gpu, machine) or known[-1]
    findings = build.judge(gpu, machine, rebuild)
    if not _errors(findings) and (reason := store.load_error(build.binary)):
        message = f"a binary cannot be loaded here: {reason}."
        findings = [Finding.error(Code.SYSTEM_LIBRARY, "gridkit", message, f"Rebuild: {rebuild}")]
    return build, findings


def _errors(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.is_error]
