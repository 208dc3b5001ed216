"""The NVIDIA driver and its GPUs."""

import json
import os
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from gridkit.errors import Finding
from gridkit.toolchain import environment, probe, process
from gridkit.toolchain.arch import Arch
from gridkit.toolchain.releases import Version

_NO_DEVICE = 100

# CUDA errors that are the driver's fault: what each means, and what to do.
DRIVER_ERRORS = {
    34: (
        "the toolkit's stub library was loaded in place of the driver",
        "Remove the 'stubs' folder from LD_LIBRARY_PATH.",
    ),
    35: (
        "the driver is missing, or older than the CUDA runtime",
        "Upgrade the NVIDIA driver, or rebuild with an older toolkit through CUDA_HOME.",
    ),
    36: (
        "the driver library lacks functions that the CUDA runtime needs",
        "Check that libcuda.so.1 is the installed driver's own, or upgrade the driver.",
    ),
    46: (
        "the GPU is busy or in exclusive mode",
        "Wait for the process that holds it, or choose another GPU with CUDA_VISIBLE_DEVICES.",
    ),
    802: ("the system is not ready", "Start nvidia-fabricmanager, at the driver's version."),
    803: (
        "libcuda does not match the kernel module",
        "Reboot after a driver upgrade, and keep CUDA's 'compat' folder off LD_LIBRARY_PATH.",
    ),
    804: (
        "a forward-compatibility libcuda was loaded, which this GPU does not support",
        "Keep CUDA's 'compat' folder off the loader path, or upgrade the driver.",
    ),
}
_REPAIR = "Check the driver with nvidia-smi, and reinstall it or reboot if that fails too."


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: Arch
    index: int | None = None  # CUDA's number for it. None: CUDA does not show it.
    uuid: str | None = None
    parent: str | None = None  # For a MIG slice, the UUID of the GPU that it is cut from.

    @property
    def physical_uuid(self) -> str | None:
        """The same for all the MIG slices of one GPU."""
        return self.parent or self.uuid

    def __str__(self) -> str:
        if self.index is None and not self.name:
            return f"the {self.capability} GPU"
        number = "" if self.index is None else f" {self.index}"
        details = f"{self.name}, {self.capability}" if self.name else self.capability
        return f"GPU{number} ({details})"


@dataclass(frozen=True)
class Driver:
    gpus: tuple[Gpu, ...] = ()
    cuda: Version | None = None  # The newest CUDA that it supports.
    release: str | None = None
    library: str | None = None
    problem: Finding | None = None
    safe_to_load: bool = True  # False: it hung or crashed the process that asked it.

    @property
    def visible(self) -> tuple[Gpu, ...]:
        return tuple(gpu for gpu in self.gpus if gpu.index is not None)

    @property
    def kinds(self) -> list[Gpu]:
        """The first GPU of each capability."""
        return sorted(
            {g.capability: g for g in self.gpus[::-1]}.values(), key=lambda g: g.capability
        )

    def __str__(self) -> str:
        if self.cuda is None:
            return "driver of unknown version" if self.library else "no driver"
        return (
            f"driver {self.release} (CUDA {self.cuda})"
            if self.release
            else (f"driver for CUDA {self.cuda}")
        )

    def to_json(self) -> dict[str, Any]:
        """The `driver` and `gpus` fields of a report."""
        return {
            "driver": {
                "version": self.release,
                "cuda": self.cuda and str(self.cuda),
                "library": self.library,
            },
            "gpus": [
                {"name": g.name, "capability": str(g.capability), "index": g.index, "uuid": g.uuid}
                for g in self.gpus
            ],
        }


@dataclass(frozen=True)
class _Answer:
    facts: dict[str, Any]
    gpus: list[Gpu]
    outcome: process.Outcome


def _ask(library: str, env: Mapping[str, str]) -> _Answer:
    limit = environment.seconds(env, "GRIDKIT_DRIVER_TIMEOUT", 20)
    outcome = process.run([sys.executable, probe.__file__, library], limit, env)
    facts: dict[str, Any] = {}
    gpus: list[Gpu] = []
    for line in outcome.output.splitlines():
        said = json.loads(line.removeprefix(probe.PREFIX)) if line.startswith(probe.PREFIX) else {}
        if said.get("capability"):
            index = len(gpus) if library == "cuda" else None
            name, capability = said["name"] or "", Arch(*said["capability"])
            gpus.append(Gpu(name, capability, index, said["uuid"], said.get("parent")))
        else:
            facts |= said
    return _Answer(facts, gpus, outcome)


def _problem(cuda: _Answer, nvml: _Answer) -> Finding | None:
    library, error = cuda.facts.get("library"), cuda.facts.get("error")
    fix = _REPAIR
    if not cuda.outcome.ok:
        message = f"the driver {cuda.outcome.ending}."
        if cuda.outcome.status is None:
            fix += " If it is only slow, raise GRIDKIT_DRIVER_TIMEOUT."
    elif library is None and nvml.gpus:
        message = "the machine has a GPU, but libcuda.so.1 cannot be loaded."
        fix = "Install the driver's libraries. In a container, set NVIDIA_DRIVER_CAPABILITIES=all."
    elif error not in (None, _NO_DEVICE):
        meaning, fix = DRIVER_ERRORS.get(error, ("the driver did not start", _REPAIR))
        message = f"CUDA error {error}: {meaning}."
    else:
        return None
    return Finding("driver", "warning", library or "libcuda.so.1", message, fix)


def _same(one: Gpu, other: Gpu) -> bool:
    # The two libraries number GPUs differently, and NVML lists whole GPUs where CUDA has slices.
    if one.physical_uuid and other.physical_uuid:
        return one.physical_uuid == other.physical_uuid
    return one.capability == other.capability


def detect(env: Mapping[str, str] = os.environ) -> Driver:
    """NVML adds the GPUs that CUDA_VISIBLE_DEVICES hides, or that a broken libcuda cannot show."""
    with ThreadPoolExecutor() as pool:
        cuda, nvml = pool.map(lambda library: _ask(library, env), ("cuda", "nvml"))
    hidden = [gpu for gpu in nvml.gpus if not any(_same(gpu, seen) for seen in cuda.gpus)]
    version = cuda.facts.get("cuda") or nvml.facts.get("cuda")
    return Driver(
        gpus=(*cuda.gpus, *hidden),
        cuda=Version.from_cuda(version) if version else None,
        release=nvml.facts.get("release"),
        library=cuda.facts.get("library"),
        problem=_problem(cuda, nvml),
        safe_to_load=cuda.outcome.ok,
    )
