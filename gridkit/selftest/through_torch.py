"""The self-test of an installed gridkit, through torch: twin against CPU against each GPU."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from gridkit.errors import Code, Finding, FindingError, UsageError
from gridkit.native import binaries
from gridkit.selftest.checks import FLOATS, Check, Step, cpu_name
from gridkit.selftest.kernels import check_binary
from gridkit.selftest.report import SelfTestReport
from gridkit.toolchain import coverage, driver
from gridkit.toolchain.arch import Arch, format_list, parse_list
from gridkit.toolchain.machine import Gpu, Machine
from gridkit.toolchain.releases import Version
from gridkit.toolchain.torch_build import TORCH_BUILDS, TorchBuild

if TYPE_CHECKING:
    import torch

Progress = Callable[[str, int, int], object]


def _describe_torch() -> dict[str, str | None]:
    try:
        import torch
    except (ImportError, OSError) as error:
        message, fix = f"it cannot be imported: {error}.", "Run: pip install torch"
        raise FindingError(Finding.error(Code.NOT_INSTALLED, "torch", message, fix)) from None
    return {"version": str(torch.__version__), "cuda": torch.version.cuda}


def _torch_obstacles(machine: Machine) -> list[Finding]:
    import torch

    cuda = Version.parse(torch.version.cuda) if torch.version.cuda else None
    build = TorchBuild(str(torch.__version__), cuda)
    name = str(build)
    if findings := build.judge(machine):
        return findings
    if machine.problem:
        return []
    try:
        torch.cuda.init()
    except RuntimeError as error:
        message = f"cannot start CUDA on {', '.join(map(str, machine.gpus))}: {error}"
        return [Finding.error(Code.DRIVER, name, message, "Check the driver with nvidia-smi.")]
    return lacking_in_torch(name, torch.cuda.get_arch_list(), machine)


def lacking_in_torch(name: str, arch_list: list[str], machine: Machine) -> list[Finding]:
    """The GPUs that torch's own kernels, listed as sm_80 or compute_80, cannot run on."""

    def listed(prefix: str) -> list[Arch]:
        numbers = [entry.removeprefix(prefix) for entry in arch_list if prefix in entry]
        request = parse_list(" ".join(numbers))
        return [target.arch for target in request.targets] if request else []

    cubins, ptx = listed("sm_"), listed("compute_")
    findings = []
    for gpu in machine.visible:
        native = any(coverage.cubin_runs(arch, gpu.capability, machine.cuda) for arch in cubins)
        from_ptx = any(coverage.ptx_fits(arch, gpu.capability) for arch in ptx)
        if arch_list and not native and not from_ptx:
            message = f"has no code for {gpu}: it holds cubins for {format_list(cubins)}."
            fix = f"Install a build of torch that supports {gpu.capability}, from {TORCH_BUILDS}"
            findings.append(Finding.error(Code.ARCH_MISSING, name, message, fix))
    return findings


def check_device(
    gpu: Gpu | None, device: "torch.device", thorough: bool, progress: Progress
) -> Iterator[Check]:
    """A GPU is compared with the CPU, and the CPU with the twins."""
    import torch

    from gridkit.native.launch import binary_for
    from gridkit.selftest import grid_samples, operators, sparse_samples

    measure = functools.partial(operators.measure, gpu=device if gpu else None)
    backend = binary_for(device).BACKEND
    device_name = str(gpu) if gpu else cpu_name(backend)
    steps = list(itertools.product(grid_samples.OPERATORS + sparse_samples.OPERATORS, FLOATS))
    for done, (samples, dtype) in enumerate(steps):
        step = Step(samples.__name__, dtype, device_name, backend)
        progress(str(step), done, len(steps))
        torch.default_generator.manual_seed(done)
        try:
            # The samples and their twins belong on the CPU, whatever the caller's default is.
            with torch.device("cpu"):
                drawn = samples(getattr(torch, dtype), thorough)
                found = [difference for sample in drawn for difference in measure(sample)]
            yield step.compared(found)
        except Exception as error:  # A wrong index from one kernel can raise anything later.
            yield step.raised(error)
            if gpu:
                return


def run(thorough: bool, require_gpu: bool, progress: Progress) -> SelfTestReport:
    return fill(SelfTestReport(driver.detect(), require_gpu=require_gpu), thorough, progress)


def fill(report: SelfTestReport, thorough: bool, progress: Progress) -> SelfTestReport:
    try:
        report.build = binaries.record()
        gpus = report.usable_gpus()
        report.torch = _describe_torch()
        import torch

        machine = report.machine
        expects_gpu = machine.visible or (machine.problem and machine.gpus)
        if report.built_for_cuda and expects_gpu:
            in_torch = _torch_obstacles(machine)
            report.obstacles += in_torch
            if in_torch:
                gpus = []
        if machine.safe_to_load or torch.version.cuda is None:
            report.cpu_checks += check_device(None, torch.device("cpu"), thorough, progress)
        else:  # Autograd starts CUDA even for CPU tensors, so these kernels run without torch.
            cpu = binaries.cpu()
            report.cpu_checks += check_binary(cpu, 0, cpu_name(cpu.BACKEND))
        for gpu in gpus:
            device = torch.device(f"cuda:{gpu.index}")
            report.gpu_checks += check_device(gpu, device, thorough, progress)
    except UsageError:
        raise
    except FindingError as error:
        report.problems += error.findings
    return report
