"""What to build. A pure function of the facts."""

from dataclasses import dataclass, field
from typing import Any

from gridkit.base.findings import Code, Finding, FindingError, Severity
from gridkit.build.record import REBUILD
from gridkit.system.machine.arch import Arch, Target, format_list
from gridkit.system.machine.releases import can_build
from gridkit.toolchain.choice import NO_COMPILER, Choice, choose, wants_cuda
from gridkit.toolchain.compilers import Compiler
from gridkit.toolchain.facts import Facts
from gridkit.toolchain.toolkits import Toolkit

_MEMORY_PER_JOB = 2**30
WGMMA = Target(Arch(9, 0, "a"))


@dataclass(frozen=True)
class Plan:
    compiler: Compiler
    instruction_sets: tuple[str, ...]
    jobs: int
    reasons: dict[Target, str] = field(default_factory=dict)  # Empty: CPU only.
    toolkit: Toolkit | None = None
    notices: tuple[Finding, ...] = ()
    wgmma: bool = False  # Whether it adds the kernels that only 9.0 has.

    @property
    def targets(self) -> tuple[Target, ...]:
        return tuple(self.reasons)

    def to_json(self) -> dict[str, Any]:
        return {
            "arch_list": format_list(self.targets),
            "reasons": {str(target): reason for target, reason in self.reasons.items()},
            "toolkit": self.toolkit and self.toolkit.to_json(),
            "compiler": str(self.compiler),
            "instruction_sets": list(self.instruction_sets),
            "jobs": self.jobs,
        }


def _cuda_choice(facts: Facts) -> Choice:
    settings = facts.settings
    if wants_cuda(facts):
        return choose(facts)
    if settings.cuda is False:
        why = "GRIDKIT_CUDA=0 was set"
    else:
        why = "no GPU and no CUDA toolkit were found"
        if settings.cuda_home:
            why += f" (CUDA_HOME={settings.cuda_home} has no bin/nvcc)"
    message = f"built for the CPU only, because {why}."
    fix = f"For CUDA: GRIDKIT_CUDA=1 {REBUILD}"
    severity = Severity.NOTE if settings.cuda is False else Severity.WARNING
    return Choice({}, notices=(Finding(Code.CPU_ONLY_BUILD, severity, "gridkit", message, fix),))


def _can_add_wgmma(choice: Choice) -> bool:
    toolkit = choice.toolkit
    is_wanted = any(target.arch.base == WGMMA.arch.base for target in choice.reasons)
    return (
        is_wanted and toolkit is not None and can_build(toolkit.version, toolkit.archs, WGMMA.arch)
    )


def make_plan(facts: Facts) -> Plan:
    """For facts that `fetching.equip` has completed.

    Raises FindingError, with the fix, where this machine cannot build what is wanted.
    """
    choice = _cuda_choice(facts)
    if choice.problems:
        raise FindingError(*choice.problems)
    if facts.compiler is None:
        fix = "Run `unset GRIDKIT_FETCH`, and gridkit fetches one. Or: sudo apt install g++"
        raise FindingError(Finding.error(Code.HOST_TOOLCHAIN, "C++", NO_COMPILER, fix))
    assert not choice.fetch, "equip leaves nothing to fetch"
    notices = [*filter(None, [facts.machine.problem]), *choice.notices]
    if choice.toolkit and choice.toolkit.host != facts.compiler:
        message = f"uses {choice.toolkit.host}, while the CPU kernels use {facts.compiler}."
        notices.append(Finding.note(Code.HOST_TOOLCHAIN, "nvcc", message))
    vector_sets = ("avx2", "avx512") if facts.cpu_kind == "x86_64" else ()
    return Plan(
        compiler=facts.compiler,
        instruction_sets=("portable", *vector_sets),
        jobs=facts.jobs(_MEMORY_PER_JOB),
        reasons=choice.reasons,
        toolkit=choice.toolkit,
        notices=tuple(notices),
        wgmma=facts.settings.wgmma and _can_add_wgmma(choice),
    )
