"""The self-test of an installed gridkit, through torch: twin against CPU against each GPU."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gridkit.base.findings import Code, Finding, FindingError, UsageError
from gridkit.build import first_use, loader
from gridkit.build.check.checks import FLOATS, Check, Step, cpu_name
from gridkit.build.check.kernels import check_binary
from gridkit.build.check.report import SelfTestReport
from gridkit.native import binaries
from gridkit.system.machine import driver
from gridkit.system.machine.gpus import Gpu, Machine
from gridkit.system.machine.releases import Version
from gridkit.system.python import interpreter, torch_fit
from gridkit.system.python.torch_build import TorchBuild

if TYPE_CHECKING:
    import torch

Progress = Callable[[str, int, int], object]


def _describe_torch(machine: Machine) -> dict[str, str | None]:
    try:
        import torch
    except (ImportError, OSError) as error:
        message, fix = f"it cannot be imported: {error}.", "Run: pip install torch"
        if machine.gpus:
            fix = torch_fit.fix(interpreter.examine(), torch_fit.in_use(machine))
        raise FindingError(Finding.error(Code.NOT_INSTALLED, "torch", message, fix)) from None
    return {"version": str(torch.__version__), "cuda": torch.version.cuda}


def _torch_obstacles(machine: Machine) -> list[Finding]:
    import torch

    cuda = Version.parse(torch.version.cuda) if torch.version.cuda else None
    build = TorchBuild(str(torch.__version__), cuda, Path(torch.__file__).parent)
    name = str(build)
    environment = replace(interpreter.examine(), torch=build)
    findings = torch_fit.judge(environment, torch_fit.in_use(machine))
    if errors := [finding for finding in findings if finding.is_error]:
        return errors
    if machine.problem:
        return []
    try:
        torch.cuda.init()
    except RuntimeError as error:
        message = f"cannot start CUDA on {', '.join(map(str, machine.gpus))}: {error}"
        return [Finding.error(Code.DRIVER, name, message, "Check the driver with nvidia-smi.")]
    return []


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
        report.build = loader.record()
        if first_use.may_rebuild() and not report.machine.problem:
            try:
                first_use.rebuild_uncovered(report.own_gpus, report.machine)
            except FindingError as error:
                report.problems += error.findings
        gpus = report.usable_gpus()
        report.torch = _describe_torch(report.machine)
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
