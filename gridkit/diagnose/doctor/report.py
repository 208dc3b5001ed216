"""The doctor's verdict. Text and JSON both come from here."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from gridkit.diagnose.doctor.binaries import Binary
from gridkit.diagnose.doctor.judge_binary import judge_binary
from gridkit.diagnose.doctor.judge_machine import judge_locks, judge_machine
from gridkit.diagnose.doctor.observe import Observed
from gridkit.errors import Code, Finding, Severity
from gridkit.toolchain import coverage
from gridkit.toolchain.record import PACKAGE, REINSTALL

_SEVERITIES = tuple(Severity)  # The worst first.
_OF_ONE_GPU = ("arch_missing", "ptx_too_new")


@dataclass(frozen=True)
class Extension:
    path: str
    package: str | None
    cubins: list[str]
    ptx: list[str]
    runs: dict[str, str]  # For each capability: native, ptx, partly, no or cpu-only.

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
            "schema": 1,
            "ok": self.ok,
            "python": str(self.seen.python.executable),
            "torch": torch and {"version": torch.version, "cuda": torch.cuda and str(torch.cuda)},
            **self.seen.machine.to_json(),
            "toolkits": tools and [toolkit.to_json() for toolkit in tools.toolkits],
            "compilers": tools and list(map(str, tools.compilers)),
            "extensions": list(map(asdict, self.extensions)),
            "findings": list(map(asdict, self.findings)),
        }


def _extension(binary: Binary, findings: list[Finding], seen: Observed) -> Extension:
    broken = any(f.is_error and f.code not in _OF_ONE_GPU for f in findings)
    runs = {
        str(gpu.capability): "no" if broken else coverage.summary(binary.code, gpu, seen.machine)
        for gpu in seen.machine.kinds
    }
    return Extension(binary.source.shown, binary.source.package, **binary.code.to_json(), runs=runs)


def _scope(seen: Observed) -> Iterator[Finding]:
    """What was not judged."""
    if not seen.machine.gpus:
        message = "no GPU was found, so no architecture was judged."
        fix = "Name the GPUs that you will run on, as in --gpu 9.0."
        yield Finding.note(Code.DRIVER, "this machine", message, fix)
    elif seen.machine.cuda is None:
        fix = "Name it, as in --driver 550.54.14."
        yield Finding.note(Code.DRIVER, "the driver", "none was judged.", fix)


def _without_device_code(seen: Observed, judged: list[Finding]) -> Iterator[Finding]:
    binaries = {binary.source: binary for binary in seen.extensions}
    covered = {
        finding.subject for finding in judged if finding.code in ("cpu_only_build", "unreadable")
    }
    own = [
        source for source in seen.found.candidates.values() if source.path.parent.name == PACKAGE
    ]
    wanted = Severity.ERROR if seen.machine.gpus else Severity.NOTE
    if own and all(source.path.name != "cuda.so" for source in own):
        fix = f"Rebuild: GRIDKIT_CUDA=1 {REINSTALL}"
        yield Finding(Code.CPU_ONLY_BUILD, wanted, "gridkit", "was built for the CPU only.", fix)
        covered |= {source.shown for source in own}
    for argument, paths in seen.found.named.items():
        sources = [seen.found.candidates[path] for path in paths]
        has_code = any(s in binaries and binaries[s].code.containers for s in sources)
        if (
            has_code
            or any(s.shown in covered for s in sources)
            or any(os.path.abspath(argument) in c for c in covered)
        ):
            continue
        if seen.python.torch and any(source.package == "torch" for source in sources):
            yield from seen.python.torch.judge(seen.machine)
        else:
            fix = "If it should have some, rebuild it with nvcc on PATH and FORCE_CUDA=1."
            severity = Severity.WARNING if sources and seen.machine.gpus else Severity.NOTE
            yield Finding(
                Code.CPU_ONLY_BUILD,
                severity,
                argument,
                "holds no Linux binary with device code.",
                fix,
            )


def judge(seen: Observed) -> Diagnosis:
    findings = [*(judge_machine(seen, seen.tools) if seen.tools else ()), *seen.found.findings]
    extensions = []
    for binary in seen.extensions:
        own = judge_binary(binary, seen)
        extensions.append(_extension(binary, own, seen))
        findings += (
            own if binary.source.in_use else (replace(f, severity=Severity.NOTE) for f in own)
        )
    findings += [*_without_device_code(seen, findings), *judge_locks(seen), *_scope(seen)]
    ordered = sorted(dict.fromkeys(findings), key=lambda f: _SEVERITIES.index(f.severity))
    return Diagnosis(seen, extensions, ordered)
