"""The verdict of a self-test. Text and JSON both come from here."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import gridkit
from gridkit.errors import Code, Finding, Severity
from gridkit.native import binaries
from gridkit.selftest.checks import CPU, Check
from gridkit.toolchain.machine import Gpu, Machine
from gridkit.toolchain.record import REINSTALL, Record

Status = Literal["verified", "failed", "no-gpu", "not-built"]


@dataclass
class Report:
    machine: Machine
    build: Record | None = None
    torch: dict[str, str | None] | None = None
    require_gpu: bool = False
    checks: list[Check] = field(default_factory=list)
    obstacles: list[Finding] = field(default_factory=list)  # Between the build and the GPUs.
    problems: list[Finding] = field(default_factory=list)  # With the installation itself.
    local_rank: int | None = None  # Given if other ranks test the node's other GPUs.
    cut_short: Finding | None = None  # Why the process that was filling this in did not finish.

    @property
    def own_gpus(self) -> tuple[Gpu, ...]:
        """A rank that was given one GPU sees only that one."""
        visible = self.machine.visible
        if self.local_rank is None or not visible:
            return visible
        return (visible[self.local_rank % len(visible)],)

    @property
    def built_for_cuda(self) -> bool:
        return self.build is not None and self.build.plan["toolkit"] is not None

    def usable_gpus(self) -> list[Gpu]:
        """Notes every obstacle that shows before a launch, and returns the GPUs that have none."""
        if not self.built_for_cuda:
            return []
        broken = self.machine.problem
        if broken:
            self.obstacles.append(
                replace(broken, severity=Severity.ERROR) if self.machine.gpus else broken
            )
        usable = []
        for gpu in self.machine.gpus if broken else self.own_gpus:
            found = binaries.obstacles(gpu, self.machine)
            self.obstacles += found
            if not broken and not _errors(found):
                usable.append(gpu)
        return usable

    @property
    def cuda(self) -> Status:
        if self.cut_short:
            return "failed"
        if not self.built_for_cuda:
            return "not-built"
        on_gpus = [check for check in self.checks if not check.device.startswith(CPU)]
        if _errors(self.obstacles) or any(check.failure for check in on_gpus):
            return "failed"
        if any(check.backend == "cuda" for check in on_gpus):
            return "verified"
        return "failed" if self.machine.visible and self.problems else "no-gpu"

    @property
    def findings(self) -> list[Finding]:
        """Of the failed checks, the first of each kind on each device: one cause fails many."""
        first: dict[tuple[str, str], Finding] = {}
        for failure in filter(None, (check.failure for check in self.checks)):
            first.setdefault((failure.subject, failure.code), failure)
        findings = [
            *filter(None, [self.cut_short]),
            *self.problems,
            *self.obstacles,
            *first.values(),
        ]
        if self.require_gpu and self.cuda in ("no-gpu", "not-built"):
            findings.append(self._gpu_required())
        return list(dict.fromkeys(findings))

    def _gpu_required(self) -> Finding:
        if self.cuda == "not-built":
            fix = f"Rebuild: GRIDKIT_CUDA=1 {REINSTALL}"
            return Finding.error(Code.CPU_ONLY_BUILD, "--require-gpu", "CUDA was not built.", fix)
        fix = "Start the container with `docker run --gpus all` or `apptainer run --nv`, ask Slurm "
        fix += "for --gpus or Kubernetes for nvidia.com/gpu, and check CUDA_VISIBLE_DEVICES."
        return Finding.error(Code.DRIVER, "--require-gpu", "no GPU is visible.", fix)

    @property
    def errors(self) -> list[Finding]:
        return _errors(self.findings)

    @property
    def message(self) -> str:
        if self.cut_short:
            return f"The self-test {self.cut_short.message}"
        on_cpu = [check for check in self.checks if check.device.startswith(CPU)]
        cpu = (
            "The CPU kernels are wrong"
            if any(c.failure for c in on_cpu)
            else "The CPU kernels pass"
        )
        unseen = "no GPU was found"
        if self.machine.gpus and not self.machine.visible:
            unseen = f"CUDA_VISIBLE_DEVICES hides {', '.join(map(str, self.machine.gpus))}"
        elif self.machine.problem:
            unseen = "the driver does not work"
        elif self.machine.visible:
            unseen = "no kernel ran on a real GPU"
        cuda = {
            "verified": f"CUDA agrees with the CPU on {', '.join(map(str, self.own_gpus))}",
            "failed": "CUDA failed",
            "no-gpu": f"CUDA is untested, because {unseen}",
            "not-built": "CUDA was not built",
        }[self.cuda]
        return f"{cpu if on_cpu else 'No CPU kernel ran'}. {cuda}."

    def to_json(self) -> dict[str, Any]:
        return {
            "schema": 1,
            "ok": not self.errors,
            "cuda": self.cuda,
            "message": self.message,
            "gridkit": gridkit.__version__,
            "torch": self.torch,
            **self.machine.to_json(),
            "build": self.build and asdict(self.build),
            "checks": [check.to_json() for check in self.checks],
            "findings": [asdict(finding) for finding in self.findings],
        }


def _errors(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.is_error]
