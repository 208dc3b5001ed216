"""The self-test of an installed gridkit, through torch: twin against CPU against each GPU."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from gridkit.errors import Finding, FindingError, UsageError
from gridkit.native import binaries
from gridkit.selftest.checks import CPU, FLOATS, Check, Subject
from gridkit.selftest.report import Report
from gridkit.toolchain import coverage, driver
from gridkit.toolchain.driver import Driver, Gpu
from gridkit.toolchain.releases import Version

if TYPE_CHECKING:
    import torch

Progress = Callable[[str, int, int], object]

_GET_TORCH = (
    "install a build of torch for your driver, from https://pytorch.org/get-started/locally"
)


def _describe_torch() -> dict[str, str | None]:
    try:
        import torch
    except (ImportError, OSError) as error:
        message, fix = f"it cannot be imported: {error}.", "Run: pip install torch"
        raise FindingError(Finding("not_installed", "error", "torch", message, fix)) from None
    return {"version": str(torch.__version__), "cuda": torch.version.cuda}


def _torch_obstacles(machine: Driver) -> list[Finding]:
    import torch

    name = f"torch {torch.__version__}"
    if torch.version.cuda is None:
        message = f"is a CPU build, and cannot use {', '.join(map(str, machine.gpus))}."
        return [Finding("cpu_only_build", "error", name, message, f"Uninstall it and {_GET_TORCH}")]
    runtime = Version(*map(int, torch.version.cuda.split(".")[:2]))
    if too_old := coverage.judge_runtime(runtime, machine, name, _GET_TORCH):
        return too_old
    try:
        if not machine.problem:
            torch.cuda.init()
    except RuntimeError as error:
        message = f"cannot start CUDA on {', '.join(map(str, machine.gpus))}: {error}"
        return [Finding("driver", "error", name, message, "Check the driver with nvidia-smi.")]
    return []


def check_device(
    gpu: Gpu | None, device: "torch.device", thorough: bool, progress: Progress
) -> Iterator[Check]:
    """A GPU is compared with the CPU, and the CPU with the twins."""
    import torch

    from gridkit.native.launch import binary_for
    from gridkit.selftest import grid_samples, operators

    measure = (
        functools.partial(operators.against_cpu, device=device) if gpu else operators.against_twin
    )
    backend = binary_for(device).BACKEND
    steps = list(itertools.product(grid_samples.OPERATORS, FLOATS))
    for done, (samples, dtype) in enumerate(steps):
        subject = Subject(samples.__name__, dtype, str(gpu or f"{CPU} ({backend})"), backend)
        progress(str(subject), done, len(steps))
        torch.default_generator.manual_seed(done)
        try:
            found = [
                d for sample in samples(getattr(torch, dtype), thorough) for d in measure(sample)
            ]
            yield subject.compared(found)
        except (RuntimeError, ValueError) as error:
            yield subject.raised(error)
            if gpu:
                return


def run(thorough: bool, require_gpu: bool, progress: Progress) -> Report:
    report = Report(driver.detect(), require_gpu=require_gpu)
    try:
        report.build = binaries.record()
        gpus = report.usable_gpus()
        report.torch = _describe_torch()
        import torch

        shown = report.driver.visible or (report.driver.problem and report.driver.gpus)
        if report.built_for_cuda and shown and (found := _torch_obstacles(report.driver)):
            report.obstacles += found
            gpus = []
        report.checks += check_device(None, torch.device("cpu"), thorough, progress)
        for gpu in gpus:
            report.checks += check_device(
                gpu, torch.device(f"cuda:{gpu.index}"), thorough, progress
            )
    except UsageError:
        raise
    except FindingError as error:
        report.problems += error.findings
    return report
