"""Which binary serves the CPU, and which a GPU."""

import functools
import os
from types import ModuleType

from gridkit.base import environment
from gridkit.base.findings import Code, Finding, FindingError, UsageError
from gridkit.build import first_use, loader, store
from gridkit.system.machine.gpus import Gpu, Machine
from gridkit.system.machine.releases import Version


@functools.cache
def cpu() -> ModuleType:
    usable = loader.instruction_sets()
    wanted = environment.text(os.environ, "GRIDKIT_CPU").lower() or usable[0]
    if wanted not in usable:
        message = f"expected one of {', '.join(usable)} on this processor, found {wanted!r}."
        raise UsageError(Finding.error(Code.SETTING, "GRIDKIT_CPU", message, "Unset it."))
    return loader.load(wanted)


def _machine(visible: tuple[Gpu, ...]) -> Machine:
    """Any CUDA binary can ask the driver for its version, whichever GPUs it was built for."""
    build = next(filter(store.loads_here, loader.cuda_builds()), None)
    version = loader.load_cuda(build.binary).driver_version() if build else 0
    return Machine(visible, Version.from_cuda(version) if version else None)


def cuda(gpu: Gpu, visible: tuple[Gpu, ...] = ()) -> ModuleType:
    """A CUDA binary that covers this GPU: caches and shared homes carry wheels elsewhere."""
    if first_use.may_rebuild():
        first_use.rebuild_uncovered([gpu], _machine(visible))
    build, findings = loader.build_for(gpu, _machine(visible))
    if errors := [finding for finding in findings if finding.is_error]:
        raise FindingError(*errors)
    assert build
    return loader.load_cuda(build.binary)
