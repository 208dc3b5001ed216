"""The architectures that one toolkit would build on this machine, or why it cannot."""

from dataclasses import dataclass

from gridkit.base.findings import Code, Finding
from gridkit.system.binary import coverage
from gridkit.system.machine import releases
from gridkit.system.machine.arch import VARIABLE, Arch, Target, archs, format_list, merge
from gridkit.system.machine.arch import with_ptx_on_newest as _with_ptx
from gridkit.system.machine.releases import Release
from gridkit.toolchain.facts import Facts
from gridkit.toolchain.toolkits import Toolkit

# One cubin for each family of data-centre and desktop GPUs. 8.9 runs the 8.6 cubin.
_PORTABLE = archs(60, 70, 75, 80, 86, 90, 100, 120)


@dataclass(frozen=True)
class Fit:
    reasons: dict[Target, str]  # In numeric order.
    notices: tuple[Finding, ...] = ()  # One for each GPU that gets no cubin of its own.
    obstacles: tuple[Finding, ...] = ()

    @property
    def targets(self) -> tuple[Target, ...]:
        return tuple(self.reasons)


def wished_for(facts: Facts, buildable: frozenset[Arch]) -> dict[Target, str]:
    """The list before any stand-ins. `buildable` only shapes `All` and the portable list."""
    if facts.settings.request:
        return dict.fromkeys(facts.settings.request.expand(buildable), f"listed in {VARIABLE}")
    if gpus := facts.machine.gpus:
        return {
            target: ", ".join(str(gpu) for gpu in gpus if gpu.capability == target.arch)
            for target in _with_ptx(gpu.capability for gpu in gpus)
        }
    return dict.fromkeys(_with_ptx(_PORTABLE & buildable), "portable list, as no GPU was found")


def _stand_in(facts: Facts, cuda: Toolkit | Release, gpu: Arch) -> Target | None:
    """What runs on a GPU that is newer than the toolkit."""
    if cubins := [arch for arch in cuda.archs if coverage.cubin_runs(arch, gpu)]:
        return Target(max(cubins))
    older = [arch for arch in cuda.archs if arch < gpu]
    supported = facts.machine.cuda
    driver_reads_ptx = supported is None or supported >= cuda.version
    return Target(max(older), ptx=True) if older and driver_reads_ptx else None


def fit(facts: Facts, cuda: Toolkit | Release) -> Fit:
    name = str(cuda) if isinstance(cuda, Toolkit) else f"CUDA {cuda.version}"
    settings = facts.settings
    chosen: dict[Target, str] = {}
    notices, impossible = [], []
    for target, reason in wished_for(facts, cuda.archs).items():
        if releases.can_build(cuda.version, cuda.archs, target.arch):
            chosen[target] = reason
        elif not settings.request and (other := _stand_in(facts, cuda, target.arch)):
            chosen[Target(other.arch, other.ptx or target.ptx)] = f"the nearest to {reason}"
            how = f"PTX for {other.arch}" if other.ptx else f"the cubin for {other.arch}"
            message = f"is newer than {name}, and will run {how}."
            fix = "For a cubin of its own, build with a newer toolkit."
            notices.append(Finding.warning(Code.TOOLKIT_CANNOT_TARGET, reason, message, fix))
        else:
            impossible.append(target.arch)

    obstacles = []
    if facts.runtime and not releases.same_runtime(cuda.version, facts.runtime):
        message = f"does not go with torch, which was built with CUDA {facts.runtime}."
        obstacles.append(Finding.error(Code.CUDA_VERSION_MISMATCH, name, message))
    if impossible:
        span = f"{min(cuda.archs)} to {max(cuda.archs)}"
        message = f"cannot build for {format_list(impossible)}; its architectures go from {span}."
        obstacles.append(Finding.error(Code.TOOLKIT_CANNOT_TARGET, name, message))
    # A list with the self-test turned off is a build for another machine, with another driver.
    if facts.machine.gpus and (settings.selftest or not settings.request):
        obstacles += coverage.judge_runtime(cuda.version, facts.machine, name, "")
    return Fit({t: chosen[t] for t in merge(chosen)}, tuple(notices), tuple(obstacles))
