"""The result of one comparison, and the finding that a failed one becomes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gridkit.base.difference import Difference
from gridkit.base.findings import Code, Finding
from gridkit.build import loader
from gridkit.build.check.compare import TOLERANCES
from gridkit.system.machine.driver import DRIVER_ERRORS

FLOATS = ("float32", "float64", "float16", "bfloat16")

_REPORT = "Try another GPU or machine to rule out the hardware, then report this output as a bug."


def _diagnose(number: int) -> tuple[Code, str]:
    """By the CUDA runtime's error number."""
    command = loader.rebuild_command(force=True)  # The file seemed to cover the GPU.
    rebuild = f"Rebuild on this machine, with TORCH_CUDA_ARCH_LIST unset: {command}"
    free_memory = "Free some GPU memory, or choose another GPU with CUDA_VISIBLE_DEVICES."
    known = {
        2: (Code.LAUNCH_FAILED, free_memory),
        98: (Code.ARCH_MISSING, rebuild),
        209: (Code.ARCH_MISSING, rebuild),
        222: (Code.PTX_TOO_NEW, f"Upgrade the driver, so that it reads this PTX. Or: {rebuild}"),
    } | {code: (Code.DRIVER, fix) for code, (_, fix) in DRIVER_ERRORS.items()}
    return known.get(number, (Code.LAUNCH_FAILED, _REPORT))


def cpu_name(instruction_set: str) -> str:
    return f"CPU ({instruction_set})"


@dataclass(frozen=True)
class Check:
    name: str
    dtype: str
    device: str
    backend: str  # As the binary names itself, so that the emulator cannot pass for a GPU.
    error: float
    tolerance: float
    failure: Finding | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "dtype": self.dtype,
            "device": self.device,
            "backend": self.backend,
            "error": self.error if math.isfinite(self.error) else None,
            "tolerance": self.tolerance,
            "ok": not self.failure,
        }


@dataclass(frozen=True)
class Step:
    """What is being checked, and where."""

    name: str
    dtype: str
    device: str
    backend: str

    def __str__(self) -> str:
        return f"{self.name} in {self.dtype} on {self.device}"

    def _check(self, error: float, failure: Finding | None) -> Check:
        tolerance = TOLERANCES[self.dtype]
        return Check(self.name, self.dtype, self.device, self.backend, error, tolerance, failure)

    def compared(self, differences: Iterable[Difference]) -> Check:
        found = list(differences)
        worst = max(found, key=lambda difference: difference.excess)
        if worst.ok:
            return self._check(max(difference.error for difference in found), None)
        message = f"{self.name} in {self.dtype} is wrong: {worst.worst} "
        message += f"(error {worst.error:.2g}, tolerance {worst.tolerance:.2g})."
        return self._check(
            worst.error, Finding.error(Code.WRONG_RESULT, self.device, message, _REPORT)
        )

    def raised(self, error: Exception) -> Check:
        code, fix = _diagnose(getattr(error, "code", 0))
        lines = str(error).splitlines()
        said = lines[0].rstrip(".") if lines else type(error).__name__
        message = f"{self.name} in {self.dtype} failed: {said}."
        return self._check(math.inf, Finding.error(code, self.device, message, fix))
