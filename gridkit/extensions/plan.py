"""What to build other people's code with, and for which GPUs. Pure functions of the facts."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from gridkit.base import cache
from gridkit.base.findings import Code, Finding, FindingError, Severity
from gridkit.extensions.hook.request import Request
from gridkit.system.machine.arch import Target, format_list
from gridkit.system.machine.gpus import Gpu, Machine
from gridkit.system.python import torch_fit
from gridkit.system.python.interpreter import Python
from gridkit.toolchain.choice import Need, choose
from gridkit.toolchain.facts import Facts
from gridkit.toolchain.toolkits import Toolkit

# A file that includes torch's headers takes this much to compile.
_MEMORY_PER_JOB = 3 * 2**30


@dataclass(frozen=True)
class Setup:
    python: Python
    facts: Facts
    jobs: int
    targets: tuple[Target, ...] = ()  # Empty: torch is a CPU build.
    toolkit: Toolkit | None = None
    fetch: tuple[Need, ...] = ()  # What a dry run has not fetched.
    notices: tuple[Finding, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)  # Those that make torch follow this.
    work: Path = field(default_factory=cache.folder)  # For logs, objects and links.

    @property
    def machine(self) -> Machine:
        """The GPUs that the result must run on: those found, or else one for each entry."""
        if _is_for_the_gpus_found(self.facts):
            return self.facts.machine
        return Machine(tuple(Gpu("", target.arch.base) for target in self.targets))

    @property
    def cuda_homes(self) -> list[str]:
        """The folders that hold the toolkit's `include`."""
        if self.toolkit is None:
            return []
        runtime = Path(self.toolkit.cudart or self.toolkit.nvcc)
        return [self.toolkit.home, str(runtime.parent.parent)]

    def request(self, repair: bool) -> Request:
        """The part of this that the hook needs."""
        buildable = format_list(sorted(self.toolkit.archs)) if self.toolkit else ""
        targets, homes = format_list(self.targets), self.cuda_homes
        return Request(targets, repair, buildable=buildable, cuda_homes=homes, jobs=self.jobs)


def _is_for_the_gpus_found(facts: Facts) -> bool:
    """With the self-test turned off, a build is taken to be for another machine."""
    return bool(facts.machine.gpus) and facts.settings.selftest


def _wanted_machine(facts: Facts) -> Machine:
    """What torch will have to run on, as far as that is known before there is a plan."""
    request = facts.settings.request
    if request and not _is_for_the_gpus_found(facts):
        return Machine(tuple(Gpu("", target.arch.base) for target in request.targets))
    return torch_fit.in_use(facts.machine)


def _check_torch(facts: Facts, python: Python) -> list[Finding]:
    """Raises what stops torch on the GPUs found. For other GPUs, it returns warnings."""
    findings = torch_fit.judge(python, _wanted_machine(facts))
    errors = [finding for finding in findings if finding.is_error]
    if errors and _is_for_the_gpus_found(facts):
        raise FindingError(*errors)
    return [replace(error, severity=Severity.WARNING) for error in errors]


def plan_for_torch(facts: Facts, python: Python) -> Setup:
    """Raises FindingError where no toolkit can serve."""
    torch = python.torch
    if torch is None:
        message = "has no torch to build against."
        fix = torch_fit.fix(python, _wanted_machine(facts))
        raise FindingError(Finding.error(Code.NOT_INSTALLED, str(python.executable), message, fix))
    jobs = facts.jobs(_MEMORY_PER_JOB)
    if torch.cuda is None:
        message = "is a CPU build, so no CUDA extension can be built against it."
        fix = torch_fit.fix(python, _wanted_machine(facts))
        notice = Finding.warning(Code.CPU_ONLY_BUILD, str(torch), message, fix)
        return Setup(python, facts, jobs, notices=(notice,))
    of_torch = _check_torch(facts, python)
    choice = choose(replace(facts, runtime=torch.cuda))
    if choice.problems:
        raise FindingError(*of_torch, *choice.problems)
    notices = (*of_torch, *choice.notices)
    if facts.machine.problem:
        notices = (facts.machine.problem, *notices)
    return Setup(python, facts, jobs, tuple(choice.reasons), choice.toolkit, choice.fetch, notices)
