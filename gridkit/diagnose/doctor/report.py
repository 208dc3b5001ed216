"""The doctor's verdict. Text and JSON both come from here."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from gridkit.base.findings import Code, Finding, Severity
from gridkit.build import store
from gridkit.diagnose.doctor import companions, relevance
from gridkit.diagnose.doctor.binaries import Binary
from gridkit.diagnose.doctor.cures import rebuild_command
from gridkit.diagnose.doctor.faults import Fault, as_one, merge
from gridkit.diagnose.doctor.judge_absent import judge_absence
from gridkit.diagnose.doctor.judge_binary import judge_binary, judge_wheel
from gridkit.diagnose.doctor.judge_machine import judge_locks, judge_machine
from gridkit.diagnose.doctor.observe import Observed
from gridkit.diagnose.doctor.own import served_by
from gridkit.diagnose.doctor.search import Candidate, as_path
from gridkit.system.binary import loading
from gridkit.system.binary.coverage import Runs
from gridkit.system.python import torch_fit

_SEVERITIES = tuple(Severity)  # The worst first.
_OF_ONE_GPU = (Code.ARCH_MISSING, Code.PTX_TOO_NEW)  # Any other error holds on every GPU.
_OF_ANOTHER_PLATFORM = (Code.EXTENSION_MISSING, Code.PACKAGE_MISMATCH)


@dataclass(frozen=True)
class Extension:
    path: str
    package: str | None
    cubins: list[str]
    ptx: list[str]
    runs: dict[str, Runs]  # For each capability.

    @property
    def holds(self) -> str:
        return " ".join([*self.cubins, *(f"PTX {entry}" for entry in self.ptx)]) or "no device code"


@dataclass(frozen=True)
class Diagnosis:
    seen: Observed
    extensions: list[Extension]
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return all(not finding.is_error for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        torch, tools = self.seen.python.torch, self.seen.tools
        return {
            "ok": self.ok,
            "python": str(self.seen.python.executable),
            "torch": torch and {"version": torch.version, "cuda": torch.cuda and str(torch.cuda)},
            **self.seen.machine.to_json(),
            "toolkits": tools and [toolkit.to_json() for toolkit in tools.toolkits],
            "compilers": tools and list(map(str, tools.compilers)),
            "extensions": list(map(asdict, self.extensions)),
            "findings": list(map(asdict, self.findings)),
        }


def _extension(binary: Binary, faults: list[Fault], seen: Observed) -> Extension:
    broken = any(f.finding.is_error and f.finding.code not in _OF_ONE_GPU for f in faults)
    runs = {}
    for gpu in seen.machine.kinds:
        answer = seen.loaded.of.get((binary.source.path, gpu.capability))
        summary = loading.summary(answer, binary.code, gpu, seen.machine)
        runs[str(gpu.capability)] = Runs.NO if broken else summary
    return Extension(binary.source.shown, binary.source.package, **binary.code.to_json(), runs=runs)


def _scope(seen: Observed) -> Iterator[Finding]:
    """What was not judged."""
    if seen.loaded.gap:
        yield seen.loaded.gap
    if not seen.machine.gpus:
        message = "no GPU was found, so no architecture was judged."
        fix = "Name the GPUs that you will run on, as in --gpu 9.0."
        yield Finding.note(Code.DRIVER, "this machine", message, fix)
    elif seen.machine.cuda is None:
        fix = "Name it, as in --driver 550.54.14."
        yield Finding.note(Code.DRIVER, "the driver", "none was judged.", fix)


def _own_cpu_binaries(seen: Observed) -> list[Candidate]:
    """gridkit's binaries, if they were built without CUDA."""
    own = [s for s in seen.found.candidates.values() if s.is_gridkits]
    has_cuda = any(source.path.name == "cuda.so" for source in own)
    return [] if has_cuda else own


def _own_build_lacks_cuda(seen: Observed) -> Finding:
    severity = Severity.ERROR if seen.machine.gpus else Severity.NOTE
    fix = f"Rebuild: {store.command(seen.machine.gpus, seen.python.executable)}"
    return Finding(Code.CPU_ONLY_BUILD, severity, "gridkit", "was built for the CPU only.", fix)


def _where_it_is_used(binary: Binary, seen: Observed) -> list[Fault]:
    """One of gridkit's binaries need not run on a GPU that gets another."""
    gpus = tuple(served_by(binary.source.path, seen.own_builds, seen.extensions, seen.machine))
    if not gpus:
        return []
    return judge_binary(binary, replace(seen, machine=replace(seen.machine, gpus=gpus)))


def _empty_targets(seen: Observed, explained: set[Candidate]) -> Iterator[Finding]:
    """Targets without device code. For the `explained` binaries, a finding says why already."""
    with_code = {binary.source for binary in seen.extensions if binary.code.containers}
    for argument, paths in seen.found.named.items():
        sources = [seen.found.candidates[path] for path in paths]
        if any(source in with_code or source in explained for source in sources):
            continue
        if seen.found.absences.get(argument):
            continue
        unjudged = (*seen.found.incomplete, *seen.found.misfits)
        if any(place.is_relative_to(as_path(argument)) for place in unjudged):
            continue
        if seen.python.torch and any(source.package == "torch" for source in sources):
            yield from torch_fit.judge(seen.python, seen.machine)
        elif relevance.is_unrelated(argument, sources, seen):
            message = "holds no Linux binary with device code, and shows no sign of needing any."
            yield Finding.note(Code.CPU_ONLY_BUILD, argument, message)
        else:
            message = "holds no Linux binary with device code."
            source = sources[0] if sources else Candidate(as_path(argument), argument)
            fix = f"If it should have some: {rebuild_command(source, seen)}"
            severity = Severity.WARNING if sources and seen.machine.gpus else Severity.NOTE
            yield Finding(Code.CPU_ONLY_BUILD, severity, argument, message, fix)


def _of_one_owner(source: Candidate, faults: list[Fault], seen: Observed) -> list[Finding]:
    """`source` is any of the owner's binaries."""
    errors = [fault for fault in faults if fault.finding.is_error]
    fits_here = not any(fault.finding.code in _OF_ANOTHER_PLATFORM for fault in errors)
    if companions.is_companion(source) and fits_here and source.archive not in seen.found.misfits:
        if mismatch := companions.mismatch(source, faults, seen):
            # Binaries that are replaced take their other faults with them.
            return [mismatch] if mismatch.is_error else [mismatch, *merge(faults)]
        faults = [companions.without_rebuild(fault, seen) for fault in faults]
    of_torch = [fault for fault in errors if fault.cause == "torch"]
    if of_abi := [fault for fault in of_torch if fault.finding.code is Code.TORCH_ABI]:
        # Its other binaries may show that other torch by its CUDA alone.
        signs = [fault for fault in of_torch if fault.finding.code is Code.CUDA_VERSION_MISMATCH]
        faults = [fault for fault in faults if fault not in (*of_abi, *signs)]
        return [as_one([*of_abi, *signs]), *merge(faults)]
    return list(merge(faults))


def judge(seen: Observed) -> Diagnosis:
    findings = judge_machine(seen, seen.tools) if seen.tools else []
    findings += seen.found.findings
    findings += (judge_wheel(path, misfit, seen) for path, misfit in seen.found.misfits.items())
    for absences in seen.found.absences.values():
        findings += (judge_absence(absence, seen) for absence in absences)

    extensions = []
    explained = set(seen.found.damaged)
    owners: dict[str, tuple[Candidate, list[Fault]]] = {}
    for binary in seen.extensions:
        source, faults = binary.source, judge_binary(binary, seen)
        extensions.append(_extension(binary, faults, seen))
        is_broken = source.in_use and any(fault.finding.is_error for fault in faults)
        if is_broken or any(fault.finding.code is Code.CPU_ONLY_BUILD for fault in faults):
            explained.add(source)
        if source.is_gridkits and seen.machine.gpus:
            faults = _where_it_is_used(binary, seen)
        if not source.in_use:
            faults = [
                replace(f, finding=replace(f.finding, severity=Severity.NOTE)) for f in faults
            ]
        owners.setdefault(source.owner, (source, []))[1].extend(faults)
    for source, faults in owners.values():
        findings += _of_one_owner(source, faults, seen)

    if own := _own_cpu_binaries(seen):
        findings.append(_own_build_lacks_cuda(seen))
        explained.update(own)
    findings += [*_empty_targets(seen, explained), *judge_locks(seen), *_scope(seen)]

    distinct = dict.fromkeys(findings)
    worst_first = sorted(distinct, key=lambda finding: _SEVERITIES.index(finding.severity))
    return Diagnosis(seen, extensions, worst_first)
