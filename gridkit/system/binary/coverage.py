"""Which device code runs on which GPU."""

import shlex
from collections import Counter
from enum import Enum

from gridkit.base.findings import Code, Finding, Word
from gridkit.system.binary.fatbin import Container, DeviceCode
from gridkit.system.machine import releases
from gridkit.system.machine.arch import Arch, Target, format_list
from gridkit.system.machine.gpus import Gpu, Machine
from gridkit.system.machine.releases import TEGRA, Version

_ORIN, _ORIN_RUNS_AMPERE_SINCE = Arch(8, 7), Version(13, 2)


class Runs(Word):
    """Whether a whole binary runs on a GPU."""

    NATIVE = "native"
    PTX = "ptx"
    PARTLY = "partly"
    NO = "no"
    CPU_ONLY = "cpu-only"


class Route(Enum):
    """How one container gets onto a GPU, or why it does not."""

    NATIVE = "native"
    PTX = "ptx"
    PTX_TOO_NEW = "ptx_too_new"
    MISSING = "missing"
    SPECIAL = "special"  # Missing, in a container that is meant for other GPUs alone.


def cubin_runs(cubin: Arch, gpu: Arch, driver_cuda: Version | None = None) -> bool:
    if cubin.base == gpu:
        return True
    for_one_gpu_only = cubin.suffix == "a" or cubin.base in TEGRA
    if for_one_gpu_only or cubin.major != gpu.major or cubin > gpu:
        return False
    if gpu == _ORIN and driver_cuda is not None:
        return driver_cuda >= _ORIN_RUNS_AMPERE_SINCE
    return gpu not in TEGRA


def ptx_fits(ptx: Arch, gpu: Arch) -> bool:
    return cubin_runs(ptx, gpu) if ptx.suffix else ptx <= gpu


def target_runs(target: Target, gpu: Arch) -> bool:
    return cubin_runs(target.arch, gpu) or (target.ptx and ptx_fits(target.arch, gpu))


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


def _is_special(container: Container, code: DeviceCode) -> bool:
    """Only a suffix, or a rare exception to a wide list, tells intent from a stale object."""
    held = container.cubins | {ptx.arch for ptx in container.ptx}
    if all(arch.suffix for arch in held):
        return True
    for_one_arch = len({arch.base for arch in held}) == 1
    with_one_cubin = sum(count for part, count in code.containers.items() if len(part.cubins) == 1)
    is_rare = 10 * with_one_cubin <= code.containers.total()
    return for_one_arch and is_rare


def _only_speeds_up(container: Container, code: DeviceCode) -> bool:
    """As gridkit's wgmma kernels do: it is for one GPU alone, for which the rest is built too."""
    others = {arch.base for other in code.containers if other != container for arch in other.cubins}
    return not container.ptx and all(a.suffix == "a" and a.base in others for a in container.cubins)


def routes(code: DeviceCode, gpu: Gpu, machine: Machine) -> dict[Route, list[Container]]:
    taken = {c: route(c, gpu.capability, machine.cuda) for c in code.containers}
    any_fits = any(way is not Route.MISSING for way in taken.values())
    grouped: dict[Route, list[Container]] = {}
    for container, way in taken.items():
        special = way is Route.MISSING and any_fits and _is_special(container, code)
        grouped.setdefault(Route.SPECIAL if special else way, []).append(container)
    return grouped


def summary(code: DeviceCode, gpu: Gpu, machine: Machine) -> Runs:
    by_route = routes(code, gpu, machine)
    if not by_route:
        return Runs.CPU_ONLY
    some_run = Route.NATIVE in by_route or Route.PTX in by_route
    some_fail = Route.MISSING in by_route or Route.PTX_TOO_NEW in by_route
    if some_fail:
        return Runs.PARTLY if some_run else Runs.NO
    return Runs.PTX if Route.PTX in by_route else Runs.NATIVE


def judge(
    subject: str,
    code: DeviceCode,
    gpu: Gpu,
    machine: Machine,
    rebuild: str,
    names_gpus: bool = False,
) -> list[Finding]:
    """Whether every container runs on the GPU. `rebuild` is the command that builds it again.

    Unless that `names_gpus` already, the architectures are set in front of it.
    """
    by_route = routes(code, gpu, machine)
    needed_here = format_list(sorted({each.capability for each in (gpu, *machine.gpus)}))
    fix = rebuild if names_gpus else f"TORCH_CUDA_ARCH_LIST={shlex.quote(needed_here)} {rebuild}"

    def holds(way: Route) -> str:
        part = DeviceCode(Counter({c: code.containers[c] for c in by_route[way]}))
        count, total = part.containers.total(), code.containers.total()
        owner = "the binary holds" if count == total else f"{count} of its {total} parts hold only"
        return f"{gpu} needs code for {gpu.capability}, and {owner} {part}."

    findings = []
    if Route.MISSING in by_route:
        since = releases.first_cuda_for(gpu.capability)
        toolkit = f" with CUDA {since} or later" if since > releases.OLDEST_SUPPORTED else ""
        advice = f"Rebuild{toolkit}: {fix}"
        findings.append(Finding.error(Code.ARCH_MISSING, subject, holds(Route.MISSING), advice))
    if Route.PTX_TOO_NEW in by_route:
        versions = [_cuda_for_ptx(part, gpu.capability) for part in by_route[Route.PTX_TOO_NEW]]
        needed = max(version for version in versions if version is not None)
        message = (
            f"{holds(Route.PTX_TOO_NEW)} That PTX is from CUDA {needed}, "
            f"too new for the {machine.driver_name}."
        )
        advice = (
            f"Upgrade the driver to {releases.driver_for_ptx(needed)} or later, or rebuild with "
            f"a toolkit no newer than the driver: {fix}"
        )
        findings.append(Finding.error(Code.PTX_TOO_NEW, subject, message, advice))
    if not findings and Route.PTX in by_route:
        message = f"runs on {gpu} through PTX, which the driver compiles at the first launch."
        findings.append(Finding.note(Code.ARCH_MISSING, subject, message, f"For a cubin: {fix}"))
    if not findings and not all(_only_speeds_up(c, code) for c in by_route.get(Route.SPECIAL, [])):
        message = f"{holds(Route.SPECIAL)} Those seem to be meant for other GPUs alone."
        findings.append(Finding.note(Code.ARCH_MISSING, subject, message))
    return findings


def judge_runtime(
    runtime: Version, machine: Machine, subject: str, otherwise: str
) -> list[Finding]:
    """Whether the driver can run a CUDA runtime. `otherwise` is the fix that keeps the driver."""
    if machine.cuda is None or machine.cuda.major >= runtime.major:
        return []
    message = f"uses CUDA {runtime}, and the {machine.driver_name} is too old for that."
    fix = f"Upgrade the driver to {releases.driver_for_runtime(runtime)} or later, or {otherwise}"
    return [Finding.error(Code.DRIVER, subject, message, fix)]
