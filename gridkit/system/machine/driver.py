"""Detects this machine's GPUs and driver, and says what is wrong with a broken driver."""

import json
import os
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from gridkit.base import environment, process
from gridkit.base.findings import Code, Finding
from gridkit.system.machine import probe
from gridkit.system.machine.arch import Arch
from gridkit.system.machine.gpus import Gpu, Machine
from gridkit.system.machine.releases import Version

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
    return Finding.warning(Code.DRIVER, library or "libcuda.so.1", message, fix)


def _same(one: Gpu, other: Gpu) -> bool:
    # The two libraries number GPUs differently, and NVML lists whole GPUs where CUDA has slices.
    if one.physical_uuid and other.physical_uuid:
        return one.physical_uuid == other.physical_uuid
    return one.capability == other.capability


def detect(env: Mapping[str, str] = os.environ) -> Machine:
    """NVML adds the GPUs that CUDA_VISIBLE_DEVICES hides, or that a broken libcuda cannot show."""
    with ThreadPoolExecutor() as pool:
        cuda, nvml = pool.map(lambda library: _ask(library, env), ("cuda", "nvml"))
    hidden = [gpu for gpu in nvml.gpus if not any(_same(gpu, seen) for seen in cuda.gpus)]
    version = cuda.facts.get("cuda") or nvml.facts.get("cuda")
    return Machine(
        gpus=(*cuda.gpus, *hidden),
        cuda=Version.from_cuda(version) if version else None,
        driver_version=nvml.facts.get("release"),
        driver_library=cuda.facts.get("library"),
        problem=_problem(cuda, nvml),
        safe_to_load=cuda.outcome.ok,
    )
