"""Judges one binary. Pure functions of the observed facts."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gridkit.base.findings import Code, Cure, Finding, Severity
from gridkit.diagnose import causes
from gridkit.diagnose.doctor import companions
from gridkit.diagnose.doctor.binaries import Binary
from gridkit.diagnose.doctor.cures import rebuild_command, replace_command
from gridkit.diagnose.doctor.faults import Fault, listed
from gridkit.diagnose.doctor.loader import Closure, Missing, TooOld
from gridkit.diagnose.doctor.observe import Observed
from gridkit.diagnose.doctor.platforms import Misfit
from gridkit.system.binary import coverage, loading
from gridkit.system.binary.symbols import TORCH_CUDA_LIBRARY, TORCH_LIBRARY
from gridkit.system.machine.releases import same_runtime
from gridkit.system.python import commands, torch_fit, torch_wheels

_CUDA_LIBRARY = re.compile(r"lib(cu(dart|blas\w*|sparse|solver|fft|rand)|nvrtc|nvjpeg)[.-]")
_PYTHON_SYMBOL = re.compile(rb"_?Py[A-Z_]")
_CUDA_SYMBOL = re.compile(rb"_*(cu(da|blas|dnn|fft|sparse|solver|rand)|nvrtc|nccl)[A-Z]")


def _numbers(version: str) -> list[int]:
    """Orders symbol versions such as GLIBC_2.17, which follow no rule of Python's packaging."""
    return [int(number) for number in re.findall(r"\d{1,9}", version)]


def _by_rebuild(finding: Finding) -> Finding:
    return replace(finding, cure=Cure.REBUILD) if finding.fix else finding


def _missing(
    subject: str, gaps: list[Missing], own_name: str = "", severity: Severity = Severity.ERROR
) -> Finding:
    """`gaps` have one cure. `own_name` is the subject's file, which may need them itself."""
    gap = gaps[0]
    through = [each.wanted_by.name for each in gaps]
    who = "" if own_name in through else f" (for {listed(through)})"
    library = listed(each.name for each in gaps) + who
    finding = causes.LIBRARY_MISSING.finding(subject, {"library": library}, severity)
    if not gap.copy:
        return finding
    path = f"{shlex.quote(str(gap.copy.parent))}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
    return replace(finding, fix=f"There is a copy: export LD_LIBRARY_PATH={path}")


def _by_cure(gaps: list[Missing]) -> Iterator[list[Missing]]:
    """Those with a copy in the same folder belong together, and so do those without any."""
    folders = [gap.copy.parent if gap.copy else None for gap in gaps]
    for folder in dict.fromkeys(folders):
        yield [gap for gap, its in zip(gaps, folders, strict=True) if its == folder]


def _too_old(subject: str, gaps: list[TooOld]) -> Iterator[Finding]:
    def project(gap: TooOld) -> object:
        return "glibc" if gap.version.startswith("GLIBC_") else gap.library  # It has several files.

    for each in dict.fromkeys(map(project, gaps)):
        of_project = [gap for gap in gaps if project(gap) == each]
        worst = max(of_project, key=lambda gap: _numbers(gap.version))
        library = worst.library
        family = worst.version.rpartition("_")[0] + "_"
        numbered = re.compile(re.escape(family) + r"\d")  # Leaves out GLIBC_PRIVATE.
        offered = [version for version in worst.offered if numbered.match(version)]
        has = f"goes up to {max(offered, key=_numbers)}" if offered else "lacks it"
        cause = causes.OLD_LIBSTDCXX if "stdc++" in library.name else causes.OLD_GLIBC
        yield cause.finding(subject, {"version": worst.version, "older": f"{library} {has}"})


def judge_closure(subject: str, closure: Closure) -> list[Finding]:
    return [
        *(_missing(subject, gaps) for gaps in _by_cure(closure.missing)),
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
        findings.append(
            _by_rebuild(Finding.error(Code.CUDA_VERSION_MISMATCH, subject, message, fix))
        )
        explained.append(_CUDA_LIBRARY)
    closure = binary.closure or Closure()
    lacks = [gap.name for gap in closure.missing if TORCH_LIBRARY.match(gap.name)]
    lacks += binary.missing_readable
    if lacks:
        more = len(binary.missing_symbols) - len(binary.missing_readable)
        detail = f"{torch} lacks: {'; '.join(lacks)}" + (f"; and {more} more." if more else ".")
        if findings:  # The other CUDA came with the other torch, and one rebuild cures both.
            detail += f" It {findings[0].message}"
        findings = [
            causes.OTHER_TORCH.finding(subject, {"torch_lacks": detail, "rebuild": rebuild})
        ]
        explained.append(_CUDA_LIBRARY)
    return findings, explained


def _libraries(binary: Binary, seen: Observed, explained: list[re.Pattern[str]]) -> Iterator[Fault]:
    closure, source, subject = binary.closure or Closure(), binary.source, binary.source.shown
    # What stops torch itself is reported once, under torch, unless only named things are judged.
    known = seen.torch_imports if seen.tools else Closure()
    missing = [gap for gap in closure.missing if not any(p.match(gap.name) for p in explained)]
    missing = [gap for gap in missing if all(gap.name != other.name for other in known.missing)]
    for gaps in _by_cure(missing):
        # A package without torch may load NVIDIA's wheels by itself before its extension.
        copy = gaps[0].copy
        in_wheel = copy and any(site in copy.parents for site in seen.python.sites)
        preloads = in_wheel and (seen.tools or not binary.is_extension) and not binary.links_torch
        severity = Severity.NOTE if preloads else Severity.ERROR
        finding = _missing(subject, gaps, source.path.name, severity)
        yield Fault(source, finding, finding.fix, tuple(gap.name for gap in gaps))
    reported = {(gap.version, gap.library) for gap in known.too_old}
    too_old = [gap for gap in closure.too_old if (gap.version, gap.library) not in reported]
    yield from (Fault(source, finding, finding.fix) for finding in _too_old(subject, too_old))
    driver = closure.loaded.get("libcuda.so.1", Path())
    if "stubs" in driver.parts and "libcuda.so.1" in binary.linkage.needed:
        message = f"would load the stub {driver} in place of the driver."
        fix = (
            "Remove that folder from LD_LIBRARY_PATH and from its run path. Stubs are for linking."
        )
        yield Fault(source, Finding.error(Code.DRIVER, subject, message, fix), "stub")


def _undefined(binary: Binary, seen: Observed) -> Iterator[Fault]:
    if not binary.undefined:
        return
    source = binary.source
    more = len(binary.undefined) - len(binary.undefined_readable)
    names = "; ".join(binary.undefined_readable) + (f"; and {more} more" if more else "")
    values = {"symbols": names, "rebuild": replace_command(source, seen)}
    cause = causes.UNDEFINED_SYMBOL
    if all(map(_PYTHON_SYMBOL.match, binary.undefined)):
        cause = causes.OTHER_PYTHON
        values["lacking"] = f" Python {seen.python.version} lacks: {names}."
    elif all(map(_CUDA_SYMBOL.match, binary.undefined)):
        cause = causes.OTHER_CUDA_LIBRARY
        values |= {"lacking": f" They lack: {names}.", "rebuild": rebuild_command(source, seen)}
    yield Fault(source, cause.finding(source.shown, values), "undefined")


def judge_wheel(wheel: Path, misfit: Misfit, seen: Observed) -> Finding:
    name, version = wheel.name.split("-")[:2]
    if name in torch_wheels.COMPANIONS and seen.python.torch:
        fix = companions.fix(name, seen)
    else:
        pip = commands.pip(seen.python, "install", f"{name}=={version.partition('+')[0]}")
        fix = f"Get its wheel for this Python and system, or build it. If it is from PyPI: {pip}"
    return Finding.error(misfit.code, str(wheel), str(misfit), fix)


def _misfit(binary: Binary, misfit: Misfit, seen: Observed) -> Finding:
    source = binary.source
    if source.archive and source.archive in seen.found.misfits:
        return judge_wheel(source.archive, misfit, seen)
    if not source.in_use:
        return Finding.error(misfit.code, source.shown, f"{misfit} It is not needed here.")
    fix = f"Get one that fits: {replace_command(source, seen)}"
    if companions.is_companion(source):
        fix = companions.fix(source.package or "", seen)
    # In a package that Python imports, the module that it asks for is then not there.
    is_imported = source in seen.found.imported or (source.package and not source.archive)
    code = Code.EXTENSION_MISSING if is_imported else misfit.code
    finding = Finding.error(code, source.shown, str(misfit), fix)
    return finding if companions.is_companion(source) else _by_rebuild(finding)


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


def _on_gpus(binary: Binary, seen: Observed) -> Iterator[Fault]:
    source = binary.source
    if binary.is_torch:
        yield from (Fault(source, f, f.message) for f in _torch_on_gpus(binary, seen))
        return
    subject, rebuild = source.shown, rebuild_command(source, seen)
    names_gpus = not source.is_jit_build
    for gpu in seen.machine.kinds:
        findings = coverage.judge(subject, binary.code, gpu, seen.machine, rebuild, names_gpus)
        answer = seen.loaded.of.get((source.path, gpu.capability))
        blank = Finding.error(Code.ARCH_MISSING, subject, "", f"Rebuild: {rebuild}")
        findings = loading.overrule(findings, answer, binary.code, gpu, seen.machine, blank)
        yield from (Fault(source, _by_rebuild(f), f"{gpu} {f.fix}") for f in findings)
    if binary.runtime and binary.code.containers:
        otherwise = f"rebuild with an older toolkit: {rebuild}"
        findings = coverage.judge_runtime(binary.runtime, seen.machine, subject, otherwise)
        yield from (Fault(source, _by_rebuild(finding)) for finding in findings)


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
        rebuild = rebuild_command(binary.source, seen)
        if binary.source.is_jit_build:
            rebuild = f"with nvcc on PATH, FORCE_CUDA=1 {rebuild}"
        severity = Severity.ERROR if seen.machine.gpus else Severity.NOTE
        yield causes.BUILT_WITHOUT_CUDA.finding(binary.source.shown, {"rebuild": rebuild}, severity)


def judge_binary(binary: Binary, seen: Observed) -> list[Fault]:
    source = binary.source
    if binary.misfit:  # Nothing else about it matters then.
        return [Fault(source, _misfit(binary, binary.misfit, seen), str(binary.misfit))]
    findings, explained = _against_torch(binary, seen)
    return [
        *_on_gpus(binary, seen),
        *(Fault(source, finding, "left out") for finding in _without_cuda(binary, seen)),
        *(Fault(source, finding, "torch") for finding in findings),
        *_libraries(binary, seen, explained),
        *([] if findings else _undefined(binary, seen)),
    ]
