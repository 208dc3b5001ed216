"""Judges one binary. Pure functions of the observed facts."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gridkit.diagnose.doctor.binaries import Binary
from gridkit.diagnose.doctor.cures import rebuild_command
from gridkit.diagnose.doctor.loader import Closure, Missing, TooOld
from gridkit.diagnose.doctor.observe import Observed
from gridkit.errors import Code, Finding, Severity
from gridkit.toolchain import coverage, torch_fit
from gridkit.toolchain.releases import same_runtime
from gridkit.toolchain.symbols import TORCH_CUDA_LIBRARY, TORCH_LIBRARY

_CUDA_LIBRARY = re.compile(r"lib(cu(dart|blas\w*|sparse|solver|fft|rand)|nvrtc|nvjpeg)[.-]")


def _numbers(version: str) -> list[int]:
    """Orders symbol versions such as GLIBC_2.17, which follow no rule of Python's packaging."""
    return [int(number) for number in re.findall(r"\d{1,9}", version)]


def _missing(
    subject: str, gap: Missing, *, direct: bool, severity: Severity = Severity.ERROR
) -> Finding:
    """`direct`: the subject needs the library itself, and not through another."""
    who = "" if direct else f" (for {gap.wanted_by.name})"
    message = f"needs {gap.name}{who}, which the loader does not find."
    fix = "Install the package that has it, or rebuild here against the libraries that exist."
    if gap.copy:
        folder = shlex.quote(str(gap.copy.parent))
        fix = (
            f"There is a copy: export "
            f"LD_LIBRARY_PATH={folder}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
        )
    return Finding(Code.SYSTEM_LIBRARY, severity, subject, message, fix)


def _too_old(subject: str, gaps: list[TooOld]) -> Iterator[Finding]:
    for library in dict.fromkeys(gap.library for gap in gaps):
        of_library = [gap for gap in gaps if gap.library == library]
        worst = max(of_library, key=lambda gap: _numbers(gap.version))
        family = worst.version.rpartition("_")[0] + "_"
        numbered = re.compile(re.escape(family) + r"\d")  # Leaves out GLIBC_PRIVATE.
        offered = [version for version in worst.offered if numbered.match(version)]
        has = f"goes up to {max(offered, key=_numbers)}" if offered else "lacks it"
        message = f"needs {worst.version}, and {library} {has}."
        fix = "Build it on this system, or use a container with a newer one."
        if family == "GLIBC_":
            fix = (
                "Build it on this system, take a wheel for an older manylinux, or use a container."
            )
        elif "stdc++" in library.name:
            fix = "Get a newer libstdc++ (conda install -c conda-forge libstdcxx), or rebuild here."
        yield Finding.error(Code.SYSTEM_LIBRARY, subject, message, fix)


def judge_closure(subject: str, closure: Closure) -> list[Finding]:
    return [
        *(_missing(subject, gap, direct=False) for gap in closure.missing),
        *_too_old(subject, closure.too_old),
    ]


def _against_torch(binary: Binary, seen: Observed) -> tuple[list[Finding], list[re.Pattern[str]]]:
    """The findings, and the missing libraries that they account for."""
    torch, subject = seen.python.torch, binary.source.shown
    rebuild = rebuild_command(binary.source, seen)
    if not binary.links_torch or binary.is_torch:
        return [], []
    if torch is None:
        message = f"links torch, which {seen.python.executable} does not have."
        fix = f"Give --python, or {torch_fit.advice(seen.python, seen.machine)}"
        finding = Finding.error(Code.SYSTEM_LIBRARY, subject, message, fix)
        return [finding], [TORCH_LIBRARY, _CUDA_LIBRARY]
    if torch.cuda is None and any(map(TORCH_CUDA_LIBRARY.fullmatch, binary.linkage.needed)):
        message = f"needs torch's CUDA libraries, and {torch} is a CPU build."
        fix = torch_fit.fix(seen.python, seen.machine)
        finding = Finding.error(Code.CPU_ONLY_BUILD, subject, message, fix)
        return [finding], [TORCH_CUDA_LIBRARY, _CUDA_LIBRARY]

    findings, explained = [], [TORCH_LIBRARY]
    runtime = binary.runtime
    if torch.cuda and runtime and not same_runtime(runtime, torch.cuda):
        message = f"was built with CUDA {runtime}, and {torch} with CUDA {torch.cuda}."
        fix = (
            f"Another architecture list does not help. Rebuild it with CUDA {torch.cuda}: {rebuild}"
        )
        findings.append(Finding.error(Code.CUDA_VERSION_MISMATCH, subject, message, fix))
        explained.append(_CUDA_LIBRARY)
    closure = binary.closure or Closure()
    lacks = [gap.name for gap in closure.missing if TORCH_LIBRARY.match(gap.name)]
    lacks += binary.missing_readable
    if lacks:
        more = len(binary.missing_symbols) - len(binary.missing_readable)
        message = f"was built against another torch or C++ ABI. {torch} lacks: {'; '.join(lacks)}"
        message += f"; and {more} more." if more else "."
        fix = f"Rebuild it against this torch: {rebuild}"
        findings.append(Finding.error(Code.TORCH_ABI, subject, message, fix))
    return findings, explained


def _libraries(
    binary: Binary, seen: Observed, explained: list[re.Pattern[str]]
) -> Iterator[Finding]:
    closure, subject = binary.closure or Closure(), binary.source.shown
    # What stops torch itself is reported once, under torch, unless only named things are judged.
    known = seen.torch_imports if seen.tools else Closure()
    for gap in closure.missing:
        if any(pattern.match(gap.name) for pattern in explained):
            continue
        if any(gap.name == other.name for other in known.missing):
            continue
        # A package without torch may load NVIDIA's wheels by itself before its extension.
        in_wheel = gap.copy and any(site in gap.copy.parents for site in seen.python.sites)
        preloads = in_wheel and seen.tools and not binary.links_torch
        severity = Severity.NOTE if preloads else Severity.ERROR
        direct = gap.wanted_by.name == binary.source.path.name
        yield _missing(subject, gap, direct=direct, severity=severity)
    reported = {(gap.version, gap.library) for gap in known.too_old}
    yield from _too_old(
        subject, [g for g in closure.too_old if (g.version, g.library) not in reported]
    )
    driver = closure.loaded.get("libcuda.so.1", Path())
    if "stubs" in driver.parts and "libcuda.so.1" in binary.linkage.needed:
        message = f"would load the stub {driver} in place of the driver."
        fix = (
            "Remove that folder from LD_LIBRARY_PATH and from its run path. Stubs are for linking."
        )
        yield Finding.error(Code.DRIVER, subject, message, fix)


def _torch_on_gpus(binary: Binary, seen: Observed) -> Iterator[Finding]:
    """One of torch's own libraries, for which the cure is another torch and never a rebuild."""
    subject, machine, folder = binary.source.shown, seen.machine, seen.python.torch_folder
    is_installed = folder and binary.source.path.parent.resolve().is_relative_to(folder.resolve())
    of_torch = torch_fit.judge(seen.python, machine) if is_installed else []
    # These are the same for each library, so the report has them once.
    yield from of_torch
    said = {(finding.code, finding.severity) for finding in of_torch}

    fix = torch_fit.fix(seen.python, machine)
    if "linalg" in binary.source.path.name:
        fix = f"Only some torch.linalg operators use this library. {fix}"
    for gpu in machine.kinds:
        for finding in coverage.judge(subject, binary.code, gpu, machine, rebuild=""):
            if (finding.code, finding.severity) not in said:
                yield replace(finding, fix=fix) if finding.fix else finding
    if binary.runtime and binary.code.containers and not is_installed:
        otherwise = torch_fit.advice(seen.python, machine)
        yield from coverage.judge_runtime(binary.runtime, machine, subject, otherwise)


def _on_gpus(binary: Binary, seen: Observed) -> Iterator[Finding]:
    if binary.is_torch:
        yield from _torch_on_gpus(binary, seen)
        return
    subject, rebuild = binary.source.shown, rebuild_command(binary.source, seen)
    names_gpus = not binary.source.is_jit_build
    for gpu in seen.machine.kinds:
        yield from coverage.judge(subject, binary.code, gpu, seen.machine, rebuild, names_gpus)
    if binary.runtime and binary.code.containers:
        otherwise = f"rebuild with an older toolkit: {rebuild}"
        yield from coverage.judge_runtime(binary.runtime, seen.machine, subject, otherwise)


def _package_has_device_code(binary: Binary, seen: Observed) -> bool:
    """Some packages ship a binary for the CPU beside one for CUDA."""
    package = binary.source.package
    if package is None or binary.source.is_jit_build:
        return False
    return any(
        other.code.containers for other in seen.extensions if other.source.package == package
    )


def _without_cuda(binary: Binary, seen: Observed) -> Iterator[Finding]:
    if binary.says_cuda_is_left_out and not _package_has_device_code(binary, seen):
        message = "was built without CUDA: it has no device code, and an error for CUDA tensors."
        start = "With nvcc on PATH: FORCE_CUDA=1" if binary.source.is_jit_build else "Rebuild:"
        fix = f"{start} {rebuild_command(binary.source, seen)}"
        severity = Severity.ERROR if seen.machine.gpus else Severity.NOTE
        yield Finding(Code.CPU_ONLY_BUILD, severity, binary.source.shown, message, fix)


def judge_binary(binary: Binary, seen: Observed) -> list[Finding]:
    findings, explained = _against_torch(binary, seen)
    return [
        *_on_gpus(binary, seen),
        *_without_cuda(binary, seen),
        *findings,
        *_libraries(binary, seen, explained),
    ]
