"""Which device code runs on which GPU."""

import shlex
from enum import Enum

from gridkit.errors import Finding
from gridkit.toolchain import releases
from gridkit.toolchain.arch import Arch, archs, format_list
from gridkit.toolchain.driver import Driver, Gpu
from gridkit.toolchain.fatbin import Container, DeviceCode
from gridkit.toolchain.releases import Version

_TEGRA = archs(53, 62, 72, 87, 101)
_ORIN, _ORIN_RUNS_AMPERE_SINCE = Arch(8, 7), Version(13, 2)


class Route(Enum):
    NATIVE = "native"
    PTX = "ptx"
    PTX_TOO_NEW = "ptx_too_new"
    MISSING = "missing"


def cubin_runs(cubin: Arch, gpu: Arch, driver_cuda: Version | None = None) -> bool:
    if cubin.base == gpu:
        return True
    if cubin.suffix == "a" or cubin.base in _TEGRA or cubin.major != gpu.major or cubin > gpu:
        return False
    if gpu == _ORIN and driver_cuda is not None:
        return driver_cuda >= _ORIN_RUNS_AMPERE_SINCE
    return gpu not in _TEGRA


def ptx_fits(ptx: Arch, gpu: Arch) -> bool:
    return cubin_runs(ptx, gpu) if ptx.suffix else ptx <= gpu


def _cuda_for_ptx(container: Container, gpu: Arch) -> Version | None:
    fitting = (releases.cuda_of_ptx(p.isa) for p in container.ptx if ptx_fits(p.arch, gpu))
    return min(fitting, default=None)


def route(container: Container, gpu: Arch, driver_cuda: Version | None) -> Route:
    if any(cubin_runs(cubin, gpu, driver_cuda) for cubin in container.cubins):
        return Route.NATIVE
    needed = _cuda_for_ptx(container, gpu)
    if needed is None:
        return Route.MISSING
    return Route.PTX if driver_cuda is None or driver_cuda >= needed else Route.PTX_TOO_NEW


def judge(code: DeviceCode, gpu: Gpu, driver: Driver, rebuild: str) -> list[Finding]:
    """Whether every container runs on the GPU. `rebuild` is the command that builds it again."""
    routes = {c: route(c, gpu.capability, driver.cuda) for c in code.containers}
    needed_here = format_list(sorted({each.capability for each in (gpu, *driver.gpus)}))
    fix = f"TORCH_CUDA_ARCH_LIST={shlex.quote(needed_here)} {rebuild}"
    holds = f"needs code for {gpu.capability}, and the binary holds {code}"
    findings = []
    if Route.MISSING in routes.values():
        findings.append(Finding("arch_missing", "error", str(gpu), f"{holds}.", f"Rebuild: {fix}"))
    if too_new := [c for c in routes if routes[c] is Route.PTX_TOO_NEW]:
        needed = max(filter(None, (_cuda_for_ptx(c, gpu.capability) for c in too_new)))
        message = f"{holds}. That PTX is from CUDA {needed}, too new for the {driver}."
        upgrade = f"Upgrade the driver to {releases.driver_for_ptx(needed)} or later"
        findings.append(
            Finding("ptx_too_new", "error", str(gpu), message, f"{upgrade}, or rebuild: {fix}")
        )
    if not findings and Route.PTX in routes.values():
        message = "runs through PTX, which the driver compiles at the first launch."
        findings.append(Finding("arch_missing", "note", str(gpu), message, f"For a cubin: {fix}"))
    return findings


def judge_runtime(runtime: Version, driver: Driver, subject: str, otherwise: str) -> list[Finding]:
    """Whether the driver can run a CUDA runtime. `otherwise` is the fix that keeps the driver."""
    if driver.cuda is None or driver.cuda.major >= runtime.major:
        return []
    message = f"uses CUDA {runtime}, and the {driver} is too old for that."
    fix = f"Upgrade the driver to {releases.driver_for_runtime(runtime)} or later, or {otherwise}"
    return [Finding("driver", "error", subject, message, fix)]
