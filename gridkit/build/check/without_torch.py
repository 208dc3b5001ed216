"""The self-test that ends an install or a rebuild. gridkit.build.check.verify runs it in a child.

It uses no torch, which pip installs only after it has built this wheel.
"""

from collections.abc import Callable

from gridkit.base.findings import Finding, FindingError
from gridkit.build import loader
from gridkit.build.check.checks import cpu_name
from gridkit.build.check.kernels import check_binary
from gridkit.build.check.report import SelfTestReport
from gridkit.build.record import SelfTestVerdict
from gridkit.build.store import Build
from gridkit.system.machine.gpus import Machine

Announce = Callable[[str, bool], None]  # The next step, and whether it runs on the CPU.


def _quiet(step: str, on_cpu: bool) -> None:
    pass


def run(machine: Machine, announce: Announce = _quiet) -> SelfTestReport:
    def on_cpu(step: str) -> None:
        announce(step, True)

    def on_gpu(step: str) -> None:
        announce(step, False)

    report = SelfTestReport(machine)
    try:
        report.build = loader.record()
        gpus = report.usable_gpus()
        for name in loader.instruction_sets():
            report.cpu_checks += check_binary(loader.load(name), 0, cpu_name(name), on_cpu)
        for gpu in gpus:
            cuda = loader.load_cuda(report.used[gpu].binary)
            report.gpu_checks += check_binary(cuda, gpu.index or 0, str(gpu), on_gpu)
    except FindingError as error:
        report.problems += error.findings
    return report


def verdict_and_errors(
    build: Build, machine: Machine, announce: Announce
) -> tuple[SelfTestVerdict, list[Finding]]:
    loader.put_on_trial(build)
    report = run(machine, announce)
    return SelfTestVerdict(report.cuda, report.message), report.errors
