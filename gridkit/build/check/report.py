"""The verdict of a self-test. Text and JSON both come from here."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import gridkit
from gridkit.base.findings import Code, Finding, Severity
from gridkit.build import loader
from gridkit.build.check.checks import Check
from gridkit.build.record import CudaStatus, Record
from gridkit.build.store import Build, without_wgmma
from gridkit.system.machine.gpus import Gpu, Machine


@dataclass
class SelfTestReport:
    machine: Machine
    build: Record | None = None
    torch: dict[str, str | None] | None = None
    require_gpu: bool = False
    cpu_checks: list[Check] = field(default_factory=list)
    gpu_checks: list[Check] = field(default_factory=list)
    obstacles: list[Finding] = field(default_factory=list)  # Between the build and the GPUs.
    problems: list[Finding] = field(default_factory=list)  # With the installation itself.
    local_rank: int | None = None  # Given if other ranks test the node's other GPUs.
    cut_short: Finding | None = None  # Why the process that was filling this in did not finish.
    used: dict[Gpu, Build] = field(default_factory=dict)  # For each GPU that a binary can run on.

    @property
    def checks(self) -> list[Check]:
        return self.cpu_checks + self.gpu_checks

    @property
    def own_gpus(self) -> tuple[Gpu, ...]:
        """A rank that was given one GPU sees only that one."""
        visible = self.machine.visible
        if self.local_rank is None or not visible:
            return visible
        return (visible[self.local_rank % len(visible)],)

    @property
    def built_for_cuda(self) -> bool:
        return self.build is not None and self.build.plan.toolkit is not None

    def _judge(self, gpu: Gpu) -> None:
        build, found = loader.build_for(gpu, self.machine)
        self.obstacles += found
        if build and not _errors(found):
            self.used[gpu] = build

    def usable_gpus(self) -> list[Gpu]:
        """Notes every obstacle that shows before a launch, and returns the GPUs that have none."""
        known = loader.cuda_builds()
        if not known:
            for gpu in self.own_gpus:  # Not an error: the user may have asked for such a build.
                _, found = loader.build_for(gpu, self.machine)
                self.obstacles += [replace(each, severity=Severity.WARNING) for each in found]
            return []
        self.build = known[-1].record
        if problem := self.machine.problem:
            # A broken driver is an error only where there is a GPU to drive.
            if self.machine.gpus:
                problem = replace(problem, severity=Severity.ERROR)
            self.obstacles.append(problem)
            for gpu in self.machine.gpus:
                self.obstacles += loader.build_for(gpu, self.machine)[1]
            return []
        for gpu in self.own_gpus:
            self._judge(gpu)
        if self.used:
            self.build = next(iter(self.used.values())).record
        return list(self.used)

    @property
    def cuda(self) -> CudaStatus:
        if self.cut_short:
            return CudaStatus.FAILED
        if not self.built_for_cuda:
            return CudaStatus.NOT_BUILT
        if _errors(self.obstacles) or any(check.failure for check in self.gpu_checks):
            return CudaStatus.FAILED
        if any(check.backend == "cuda" for check in self.gpu_checks):
            return CudaStatus.VERIFIED
        if self.machine.visible and self.problems:
            return CudaStatus.FAILED
        return CudaStatus.NO_GPU

    @property
    def findings(self) -> list[Finding]:
        """Of the failed checks, the first of each kind on each device: one cause fails many."""
        first: dict[tuple[str, Code], Finding] = {}
        for check in self.checks:
            if check.failure:
                first.setdefault(
                    (check.device, check.failure.code), self._advised(check, check.failure)
                )
        findings = [self.cut_short] if self.cut_short else []
        findings += [*self.problems, *self.obstacles, *first.values()]
        if self.require_gpu and self.cuda in (CudaStatus.NO_GPU, CudaStatus.NOT_BUILT):
            findings.append(self._gpu_required())
        return list(dict.fromkeys(findings))

    def _advised(self, check: Check, failure: Finding) -> Finding:
        if "conv" not in check.name.lower() or not check.dtype.endswith("16"):
            return failure
        gpus = [gpu for gpu in self.used if str(gpu) == check.device]
        return without_wgmma(failure, gpus, loader.is_installing())

    def _gpu_required(self) -> Finding:
        if self.cuda == CudaStatus.NOT_BUILT:
            fix = f"Rebuild: {loader.rebuild_command(self.machine.gpus)}"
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
        return f"{self._about_cpu()}. {self._about_cuda()}."

    def _about_cpu(self) -> str:
        if not self.cpu_checks:
            return "No CPU kernel ran"
        if any(check.failure for check in self.cpu_checks):
            return "The CPU kernels are wrong"
        return "The CPU kernels pass"

    def _about_cuda(self) -> str:
        if self.cuda == CudaStatus.VERIFIED:
            return f"CUDA agrees with the CPU on {', '.join(map(str, self.own_gpus))}"
        if self.cuda == CudaStatus.FAILED:
            return "CUDA failed"
        if self.cuda == CudaStatus.NOT_BUILT:
            return "CUDA was not built"
        return f"CUDA is untested, because {self._why_untested()}"

    def _why_untested(self) -> str:
        if self.machine.gpus and not self.machine.visible:
            return f"CUDA_VISIBLE_DEVICES hides {', '.join(map(str, self.machine.gpus))}"
        if self.machine.problem:
            return "the driver does not work"
        if self.machine.visible:
            return "no kernel ran on a real GPU"
        return "no GPU was found"

    def to_json(self) -> dict[str, Any]:
        return {
            "ok": not self.errors,
            "cuda": self.cuda,
            "message": self.message,
            "gridkit": gridkit.__version__,
            "torch": self.torch,
            **self.machine.to_json(),
            "build": asdict(self.build) if self.build else None,
            "binaries": [
                {"gpu": gpu.index, "path": str(build.binary), "rebuilt": build.rebuilt}
                for gpu, build in self.used.items()
            ],
            "checks": [check.to_json() for check in self.checks],
            "findings": [asdict(finding) for finding in self.findings],
        }


def _errors(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.is_error]
