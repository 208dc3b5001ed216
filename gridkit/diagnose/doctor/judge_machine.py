"""Judges the driver, torch, the tools and the settings. Pure functions of the observed facts.

What would only stop a future build is a warning.
"""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace

from packaging.version import InvalidVersion, Version

from gridkit.base.findings import Code, Finding, Severity, UsageError
from gridkit.diagnose import causes
from gridkit.diagnose.doctor.judge_binary import judge_closure
from gridkit.diagnose.doctor.observe import Observed, Tools
from gridkit.system.binary import coverage
from gridkit.system.machine import arch, releases, torch_archs
from gridkit.system.machine.arch import VARIABLE, format_list
from gridkit.system.python import torch_fit
from gridkit.system.python.torch_build import TorchBuild
from gridkit.toolchain import parts
from gridkit.toolchain.toolkits import Toolkit

_SET_UP = 'eval "$(gridkit env)"'
_FETCHES = f"`gridkit install` fetches one that fits. For other builds: {_SET_UP}"


def _driver(seen: Observed) -> Iterator[Finding]:
    machine = seen.machine
    if machine.problem:
        yield replace(machine.problem, severity=Severity.ERROR)
    elif seen.local and machine.gpus and not machine.visible:
        message = f"CUDA_VISIBLE_DEVICES hides {', '.join(map(str, machine.kinds))}."
        yield Finding.note(Code.DRIVER, "this machine", message)
    for folder in seen.env.get("LD_LIBRARY_PATH", "").split(":"):
        if re.search(r"/stubs/?$", folder):
            message = f"has {folder}, whose libraries only stand in for the driver when linking."
            fix = "Take it out, and put it on LIBRARY_PATH if a link needs it."
            yield Finding.warning(Code.DRIVER, "LD_LIBRARY_PATH", message, fix)


def _torch(seen: Observed) -> Iterator[Finding]:
    torch = seen.python.torch
    if torch is None:
        fix = torch_fit.fix(seen.python, seen.machine) if seen.machine.gpus else ""
        yield Finding.note(Code.SYSTEM_LIBRARY, str(seen.python.executable), "has no torch.", fix)
    else:
        yield from torch_fit.judge(seen.python, seen.machine)
        yield from judge_closure(str(torch), seen.torch_imports)


def _toolkit(seen: Observed, tools: Tools) -> Iterator[Finding]:
    yield from (replace(problem, severity=Severity.WARNING) for problem in tools.problems)
    if not tools.compilers and not tools.problems:
        message = "no compiler was found, which builds need."
        yield Finding.note(Code.HOST_TOOLCHAIN, "C++", message, _FETCHES)
    if not tools.toolkits:
        message = "none was found, which CUDA builds need."
        yield Finding.note(Code.HOST_TOOLCHAIN, "nvcc", message, _FETCHES)
        return
    default = tools.toolkits[0]
    yield from _host_compiler(seen, tools, default)
    if default.archs:
        yield from _toolkit_fits(seen, tools, default)


def _host_compiler(seen: Observed, tools: Tools, default: Toolkit) -> Iterator[Finding]:
    if default.problem:
        fix = (
            f"Install g++ {default.newest_gcc} or older, or repair the toolkit. {_FETCHES}"
            if default.newest_gcc
            else "Repair the toolkit."
        )
        yield Finding.warning(Code.HOST_TOOLCHAIN, str(default), f"{default.problem}.", fix)
    elif default.host and default.host != tools.compilers[0] and not seen.env.get("CUDAHOSTCXX"):
        message = f"does not work with {tools.compilers[0]}, but does with {default.host}."
        flags = shlex.quote(f"-ccbin {default.host.executable}")
        yield Finding.warning(
            Code.HOST_TOOLCHAIN,
            str(default),
            message,
            f"export NVCC_APPEND_FLAGS={flags}",
        )


def _toolkit_fits(seen: Observed, tools: Tools, default: Toolkit) -> Iterator[Finding]:
    torch = seen.python.torch
    if torch and torch.cuda and not releases.same_runtime(default.version, torch.cuda):
        message = f"is the default toolkit, and {torch} was built with CUDA {torch.cuda}."
        fitting = [t for t in tools.toolkits if releases.same_runtime(t.version, torch.cuda)]
        if fitting:
            get = f"export CUDA_HOME={shlex.quote(fitting[0].home)}"
        elif torch.cuda.major < parts.CUDA_ON_CONDA_FORGE[0].major:
            get = releases.how_to_get(torch.cuda)
        elif seen.env.get("CUDA_HOME"):
            get = f"unset CUDA_HOME && {_SET_UP}"
        else:
            get = _SET_UP
        yield Finding.warning(
            Code.CUDA_VERSION_MISMATCH,
            str(default),
            message,
            f"To build extensions: {get}",
        )
    for gpu in seen.machine.kinds:
        if gpu.capability not in default.archs:
            able = [r.version for r in releases.RELEASES if gpu.capability in r.archs]
            advice = releases.advice_for(gpu.capability)
            if able and able[-1] < default.version:
                advice = f"Use CUDA {able[-1]} or older."
            if able and able[-1].major >= 12:
                advice += f" {_FETCHES}"
            yield Finding.warning(
                Code.TOOLKIT_CANNOT_TARGET,
                str(default),
                f"cannot build for {gpu}.",
                advice,
            )


def _arch_list(seen: Observed) -> Iterator[Finding]:
    typed = seen.env.get(VARIABLE, "")
    try:
        request = arch.parse_list(typed)
    except UsageError as error:
        yield from error.findings
        return
    if request is None:
        return
    builder = torch_archs.read(seen.python.torch_folder)
    if not arch.torch_reads(typed, builder):
        message = f'torch.utils.cpp_extension rejects {typed!r} with "Unknown CUDA arch".'
        fine = [target for target in request.targets if arch.torch_accepts(target.arch, builder)]
        fix = f"export {VARIABLE}={shlex.quote(format_list(fine))}" if fine else f"unset {VARIABLE}"
        yield Finding.warning(Code.ARCH_REQUEST, VARIABLE, message, fix)
    if request.everything:
        return
    for gpu in seen.machine.kinds:
        if not any(coverage.target_runs(target, gpu.capability) for target in request.targets):
            message = f"is {format_list(request.targets)}, so new builds will not run on {gpu}."
            yield Finding.warning(
                Code.ARCH_REQUEST,
                VARIABLE,
                message,
                f"Add {gpu.capability} to it.",
            )


def judge_machine(seen: Observed, tools: Tools) -> list[Finding]:
    return [*_driver(seen), *_torch(seen), *_toolkit(seen, tools), *_arch_list(seen)]


def _ignores_stale_locks(torch: TorchBuild | None) -> bool:
    """From 2.14 the system releases the lock, and the file that stays behind is harmless."""
    if torch is None:
        return False
    try:
        return Version(torch.version).release >= (2, 14)
    except InvalidVersion:
        return False


def judge_locks(seen: Observed) -> Iterator[Finding]:
    harmless = _ignores_stale_locks(seen.python.torch)
    for lock in seen.found.locks:
        severity = Severity.NOTE if harmless else Severity.WARNING
        yield causes.STALE_LOCK.finding(str(lock), {"lock": shlex.quote(str(lock))}, severity)
