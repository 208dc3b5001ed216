"""A build of torch, as far as it can be judged without running it."""

from dataclasses import dataclass

from gridkit.errors import Finding
from gridkit.toolchain import coverage
from gridkit.toolchain.driver import Driver
from gridkit.toolchain.releases import Version

TORCH_BUILDS = "https://pytorch.org/get-started/locally"
GET_TORCH = f"install a build of torch for your driver, from {TORCH_BUILDS}"


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: Version | None

    def __str__(self) -> str:
        return f"torch {self.version}"

    def judge(self, driver: Driver) -> list[Finding]:
        if self.cuda is not None:
            return coverage.judge_runtime(self.cuda, driver, str(self), GET_TORCH)
        if not driver.gpus:
            return [Finding("cpu_only_build", "note", str(self), "is a CPU build.")]
        message = f"is a CPU build, and cannot use {', '.join(map(str, driver.kinds))}."
        return [
            Finding("cpu_only_build", "error", str(self), message, f"Uninstall it and {GET_TORCH}")
        ]
