"""A build of torch, as far as it can be judged without running it."""

from dataclasses import dataclass

from gridkit.errors import Code, Finding
from gridkit.toolchain import coverage
from gridkit.toolchain.machine import Machine
from gridkit.toolchain.releases import Version

TORCH_BUILDS = "https://pytorch.org/get-started/locally"
GET_TORCH = f"install a build of torch for your driver, from {TORCH_BUILDS}"


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: Version | None

    def __str__(self) -> str:
        return f"torch {self.version}"

    def judge(self, machine: Machine) -> list[Finding]:
        if self.cuda is not None:
            return coverage.judge_runtime(self.cuda, machine, str(self), GET_TORCH)
        if not machine.gpus:
            return [Finding.note(Code.CPU_ONLY_BUILD, str(self), "is a CPU build.")]
        message = f"is a CPU build, and cannot use {', '.join(map(str, machine.kinds))}."
        return [
            Finding.error(
                Code.CPU_ONLY_BUILD,
                str(self),
                message,
                f"Uninstall it and {GET_TORCH}",
            )
        ]
