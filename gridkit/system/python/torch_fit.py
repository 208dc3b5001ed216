"""Whether an environment's torch can run on a machine, and how to get one that can."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from gridkit.base.findings import Code, Finding
from gridkit.system.binary import coverage
from gridkit.system.binary.coverage import Runs
from gridkit.system.binary.fatbin import Container, DeviceCode
from gridkit.system.machine import releases
from gridkit.system.machine.gpus import Gpu, Machine
from gridkit.system.python import commands, torch_wheels
from gridkit.system.python.interpreter import Python
from gridkit.system.python.torch_build import TorchBuild
from gridkit.system.python.torch_wheels import Wheel

TORCH_BUILDS = "https://pytorch.org/get-started/locally"
# For where neither the GPU nor the driver is known.
GET_TORCH = (
    "install a torch that fits the GPU and its driver. `gridkit doctor` prints the command, on "
    "the GPU's machine or with --gpu"
)


def in_use(machine: Machine) -> Machine:
    """Without the GPUs that CUDA_VISIBLE_DEVICES hides, unless it hides them all."""
    return replace(machine, gpus=machine.visible or machine.gpus)


def _names(gpus: list[Gpu]) -> str:
    return " and ".join(map(str, gpus))


def _command(wheel: Wheel, python: Python) -> str:
    # Without the tag after the +, pip takes another build of the same release to be enough.
    words = [f"torch=={wheel.version}"]
    companions = [f"{n}=={v}" for n, v in wheel.companions.items() if n in python.packages]
    # NVIDIA's wheels for CUDA 12 and 13 share file names, so one may have overwritten the other.
    must_force = {"nvidia_cudnn_cu12", "nvidia_cudnn_cu13"} <= python.packages
    if python.processor == "x86_64":
        words += [f"{companion}+{wheel.tag}" for companion in companions]
    elif companions:  # Not all of their builds for aarch64 have the tag.
        words += companions
        must_force = True
    if must_force:
        words.insert(0, "--force-reinstall")
    return commands.pip(python, "install", *words, "--index-url", wheel.index)


def _code_of(torch: TorchBuild, python: Python) -> DeviceCode | None:
    """What its library holds, or else what the published build of that version does."""
    if torch.code:
        return torch.code
    for wheel in torch_wheels.published(python.version, python.processor):
        if wheel.version == torch.version:
            return DeviceCode(Counter([Container(wheel.cubins)]))
    return None


def _best(python: Python, machine: Machine) -> Wheel | None:
    installed = python.torch.version if python.torch else ""
    return torch_wheels.best(machine, python.version, python.processor, installed)


def _installed_runs_on(python: Python, gpu: Gpu, machine: Machine) -> bool:
    torch = python.torch
    if torch is None or torch.cuda is None:
        return False
    code = _code_of(torch, python)
    has_code = code is not None and coverage.summary(code, gpu, machine) in (Runs.NATIVE, Runs.PTX)
    return has_code and not coverage.judge_runtime(torch.cuda, machine, str(torch), "")


def _advice_for_one_kind(python: Python, machine: Machine) -> str | None:
    """Where no build serves all the GPUs: keep the torch if it serves some, or serve the newest."""
    why = "through CUDA_VISIBLE_DEVICES, as no published torch runs on all these GPUs."
    if served := [gpu for gpu in machine.kinds if _installed_runs_on(python, gpu, machine)]:
        return f"use only {_names(served)}, {why}"
    for gpu in reversed(machine.kinds):
        alone = replace(machine, gpus=(gpu,))
        if _best(python, alone):
            return f"use only {gpu}, {why} For it, {advice(python, alone)}"
    return None


def advice(python: Python, machine: Machine) -> str:
    """How to get a torch that fits. It starts in lower case, and ends with the command if any."""
    if not machine.gpus and machine.cuda is None:
        return GET_TORCH
    if wheel := _best(python, machine):
        driver = releases.driver_for_runtime(wheel.cuda)
        needs = "" if machine.cuda else f", with driver {driver} or later"
        return f"install a torch that fits{needs}: {_command(wheel, python)}"
    if wheel := _best(python, replace(machine, cuda=None)):
        # Where the driver's major version is right, it is too old in its minor version.
        driver = releases.driver_for_ptx(wheel.cuda)
        return f"get driver {driver} or later, and a torch that fits: {_command(wheel, python)}"
    if len(machine.kinds) > 1 and (for_one_kind := _advice_for_one_kind(python, machine)):
        return for_one_kind
    return (
        f"build torch from source, or look at {TORCH_BUILDS}: gridkit knows no build for "
        f"{_names(machine.kinds) or machine.driver_name}, Python {python.version} and "
        f"{python.processor}."
    )


def fix(python: Python, machine: Machine) -> str:
    """The advice as a sentence of its own."""
    text = advice(python, machine)
    return text[0].upper() + text[1:]


def _judge_code(name: str, code: DeviceCode, machine: Machine, cure: str) -> Iterator[Finding]:
    """One finding for each cause, with all the GPUs that it concerns."""
    lacking: list[Gpu] = []
    ptx_too_new: list[Gpu] = []
    through_ptx: list[Gpu] = []
    for gpu in machine.kinds:
        runs = coverage.summary(code, gpu, machine)
        with_any_driver = coverage.summary(code, gpu, replace(machine, cuda=None))
        if runs is Runs.PTX:
            through_ptx.append(gpu)
        elif with_any_driver is Runs.PTX:
            ptx_too_new.append(gpu)
        elif runs is not Runs.NATIVE:
            lacking.append(gpu)
    if lacking:
        message = f"cannot run on {_names(lacking)}: it holds {code}."
        yield Finding.error(Code.ARCH_MISSING, name, message, cure)
    if ptx_too_new:
        message = f"has only PTX for {_names(ptx_too_new)}, too new for the {machine.driver_name}."
        yield Finding.error(Code.PTX_TOO_NEW, name, message, cure)
    if through_ptx:
        message = f"runs on {_names(through_ptx)} through PTX, which is slow to start."
        yield Finding.note(Code.ARCH_MISSING, name, message, cure)


def judge(python: Python, machine: Machine) -> list[Finding]:
    """What keeps the environment's torch, if it has one, from running on the machine's GPUs."""
    torch = python.torch
    if torch is None:
        return []
    name, cure = str(torch), fix(python, machine)
    if torch.cuda is None:
        if not machine.gpus:
            return [Finding.note(Code.CPU_ONLY_BUILD, name, "is a CPU build.")]
        message = f"is a CPU build, and cannot use {_names(machine.kinds)}."
        return [Finding.error(Code.CPU_ONLY_BUILD, name, message, cure)]

    code = _code_of(torch, python) if machine.gpus else None
    of_code = list(_judge_code(name, code, machine, cure)) if code else []
    of_driver = coverage.judge_runtime(torch.cuda, machine, name, advice(python, machine))
    if any(finding.code is Code.ARCH_MISSING and finding.is_error for finding in of_code):
        # A newer driver alone would not help.
        of_driver = [replace(finding, fix=cure) for finding in of_driver]
    elif of_driver:
        return of_driver  # PTX that is too new is the same fault.
    return of_code + of_driver
