"""The real driver's word on whether a binary's kernels load on this machine's GPUs."""

import json
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gridkit.base import environment, process
from gridkit.base.findings import Code, Finding, FindingError
from gridkit.system.binary import coverage, fatbin, load_probe
from gridkit.system.binary.coverage import Route, Runs
from gridkit.system.binary.fatbin import Container, DeviceCode
from gridkit.system.machine.arch import Arch
from gridkit.system.machine.gpus import Gpu, Machine

_NO_BINARY_FOR_GPU = 209
# The statuses that are about the code. Any other, such as a lack of memory, is about the machine.
_REFUSALS = {
    200: (Code.UNREADABLE, "CUDA_ERROR_INVALID_IMAGE"),
    _NO_BINARY_FOR_GPU: (Code.ARCH_MISSING, "CUDA_ERROR_NO_BINARY_FOR_GPU"),
    218: (Code.ARCH_MISSING, "CUDA_ERROR_INVALID_PTX"),
    221: (Code.ARCH_MISSING, "CUDA_ERROR_JIT_COMPILER_NOT_FOUND"),
    222: (Code.PTX_TOO_NEW, "CUDA_ERROR_UNSUPPORTED_PTX_VERSION"),
    223: (Code.ARCH_MISSING, "CUDA_ERROR_JIT_COMPILATION_DISABLED"),
    300: (Code.UNREADABLE, "CUDA_ERROR_INVALID_SOURCE"),
    302: (Code.UNREADABLE, "CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND"),
    500: (Code.UNREADABLE, "CUDA_ERROR_NOT_FOUND"),
}

Answer = tuple[tuple[Container, int], ...]  # The driver's status for each part of a binary.


@dataclass(frozen=True)
class Answers:
    of: Mapping[tuple[Path, Arch], Answer] = field(default_factory=dict)
    gap: Finding | None = None  # Why some are missing.


def ask(paths: Sequence[Path], machine: Machine, env: Mapping[str, str]) -> Answers:
    """On the first GPU of each kind that CUDA shows."""
    gpus = {gpu.index: gpu for gpu in replace(machine, gpus=machine.visible).kinds}
    if not (paths and gpus and machine.driver_library and machine.safe_to_load):
        return Answers()
    try:
        parts = {str(path): fatbin.places(path) for path in paths}
    except FindingError as error:  # It has changed since it was first read.
        return Answers(gap=error.findings[0])
    binaries = [(path, list(places)) for path, places in parts.items()]
    with tempfile.NamedTemporaryFile("w", prefix="gridkit-") as order:
        json.dump({"library": machine.driver_library, "gpus": [*gpus], "binaries": binaries}, order)
        order.flush()
        limit = environment.seconds(env, "GRIDKIT_DRIVER_TIMEOUT", 20)
        outcome = process.run([sys.executable, load_probe.__file__, order.name], limit, env)

    answers, why = {}, "" if outcome.ok else f"it {outcome.ending}"
    for line in outcome.output.splitlines():
        if line.startswith(load_probe.PREFIX):
            index, path, statuses = json.loads(line.removeprefix(load_probe.PREFIX))
            if others := set(statuses) - {0, *_REFUSALS}:
                why = f"CUDA error {min(others)}"
            else:
                answer = tuple(zip(parts[path].values(), statuses, strict=True))
                answers[Path(path), gpus[index].capability] = answer
        elif line.startswith("CUDA error"):
            why = line
    message = f"did not load every binary ({why}), so only their headers were judged."
    fix = "Try again on a GPU with free memory. For much PTX, raise GRIDKIT_DRIVER_TIMEOUT."
    return Answers(answers, Finding.note(Code.DRIVER, "the driver", message, fix) if why else None)


def _refusals(answer: Answer, code: DeviceCode, gpu: Gpu, machine: Machine) -> list[int]:
    """A part that is meant for other GPUs alone is no fault."""
    special = coverage.routes(code, gpu, machine).get(Route.SPECIAL, [])
    return [s for part, s in answer if s and not (s == _NO_BINARY_FOR_GPU and part in special)]


def summary(answer: Answer | None, code: DeviceCode, gpu: Gpu, machine: Machine) -> Runs:
    by_headers = coverage.summary(code, gpu, machine)
    if answer is None:
        return by_headers
    if _refusals(answer, code, gpu, machine):
        return Runs.NO if all(status for _, status in answer) else Runs.PARTLY
    return Runs.NATIVE if by_headers in (Runs.NO, Runs.PARTLY) else by_headers


def overrule(
    by_headers: list[Finding],
    answer: Answer | None,
    code: DeviceCode,
    gpu: Gpu,
    machine: Machine,
    blank: Finding,
) -> list[Finding]:
    """`blank` has the subject and the fix for a refusal that the headers do not explain."""
    if answer is None:
        return by_headers
    if not (refusals := _refusals(answer, code, gpu, machine)):
        return [finding for finding in by_headers if not finding.is_error]
    kind, name = _REFUSALS[refusals[0]]
    if errors := [finding for finding in by_headers if finding.is_error]:
        return [replace(f, message=f"{f.message} The driver confirms it: {name}.") for f in errors]
    message = f"the driver refuses {len(refusals)} of its {len(answer)} parts on {gpu}: {name}."
    return [replace(blank, code=kind, message=message)]
