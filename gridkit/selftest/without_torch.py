"""The self-test that ends an install or a rebuild. gridkit.build.verify runs it in a child.

It uses no torch, which pip installs only after it has built this wheel.
"""

from collections.abc import Callable

from gridkit.errors import Finding, FindingError
from gridkit.native import binaries
from gridkit.selftest.checks import cpu_name
from gridkit.selftest.kernels import check_binary
from gridkit.selftest.report import SelfTestReport
from gridkit.toolchain.builds import Build
from gridkit.toolchain.machine import Machine
from gridkit.toolchain.record import SelfTestVerdict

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
        report.build = binaries.record()
        gpus = report.usable_gpus()
        for name in binaries.instruction_sets():
            report.cpu_checks += check_binary(binaries.load(name), 0, cpu_name(name), on_cpu)
        for gpu in gpus:
            cuda = binaries.load_cuda(report.used[gpu].binary)
            report.gpu_checks += check_binary(cuda, gpu.index or 0, str(gpu), on_gpu)
    except FindingError as error:
        report.problems += error.findings
    return report


def verdict_and_errors(
    build: Build, machine: Machine, announce: Announce
) -> tuple[SelfTestVerdict, list[Finding]]:
    binaries.put_on_trial(build)
    report = run(machine, announce)
    return SelfTestVerdict(report.cuda, report.message), report.errors
