"""Sets the flags and the variables under which torch's builder compiles."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gridkit.base.findings import UsageError
from gridkit.extensions.hook import arch_flags, architectures, standard
from gridkit.extensions.hook.arch_flags import Output
from gridkit.extensions.hook.request import Note, Request
from gridkit.system.machine import arch
from gridkit.system.machine.arch import Target

_OLD_CHECK = re.compile(
    r"#\s*define\s+(AT_(?:CHECK|WARN|INDEX_ERROR)|D?CHECK_(?:[ELGN][EQT]|NOTNULL))\b"
)


@dataclass
class Unit:
    """An extension, on either of torch's routes. Its lists of flags are changed in place."""

    name: str
    sources: list[str]
    include_dirs: list[str]
    flags: dict[str, list[str]]  # For "cxx", "nvcc" and perhaps "nvcc_dlink".

    @property
    def has_cuda(self) -> bool:
        return any(source.endswith(".cu") for source in self.sources)

    @property
    def arch_options(self) -> list[tuple[str, str]]:
        return arch_flags.split(self.flags["nvcc"])[0]


def _targets(text: str) -> tuple[Target, ...]:
    try:
        parsed = arch.parse_list(text)
    except UsageError:
        return ()
    return parsed.targets if parsed else ()


def _own_outputs(unit: Unit, own_list: str) -> list[Output]:
    """As for torch, flags overrule the list."""
    if options := unit.arch_options:
        return arch_flags.outputs_of(options)
    return [output for target in _targets(own_list) for output in arch_flags.outputs_for(target)]


def _set_architectures(request: Request, unit: Unit, own_list: str) -> None:
    own, targets = _own_outputs(unit, own_list), _targets(request.arch_list)
    buildable = {target.arch for target in _targets(request.buildable)}
    if own and (request.keep_architectures or not request.repair):
        request.note(Note.FOR_OTHER_GPUS, unit.name)
        if unit.arch_options:
            return
        chosen = own
    else:
        guards = architectures.guards_in(unit.sources)
        chosen = architectures.choose(own, targets, buildable, guards)
    if not all(any(output.runs_on(t.arch.base) for output in chosen) for t in targets):
        request.note(Note.FOR_OTHER_GPUS, unit.name)
    if repair := architectures.repair_for(own, chosen):
        request.tell(repair)
        if all(architectures.can_build(output, buildable) for output in own):
            request.note(Note.OVERRULED, unit.name)
    for tool, flags in unit.flags.items():
        ours = [output.flag for output in chosen] if tool.startswith("nvcc") else []
        flags[:] = [*arch_flags.split(flags)[1], *ours]


def _architecture_variables(
    request: Request, units: Sequence[Unit], planned: str
) -> dict[str, str]:
    """The variables hold the plan for all extensions alike. Where one differs, flags do."""
    now = os.environ.get(arch.VARIABLE, "")
    own_list = "" if now == planned else now
    with_cuda = [unit for unit in units if unit.has_cuda]
    if not own_list and not any(unit.arch_options for unit in with_cuda):
        return {arch.VARIABLE: planned}
    for unit in with_cuda:
        _set_architectures(request, unit, own_list)
    others = arch_flags.split(os.environ.get("NVCC_APPEND_FLAGS", "").split())[1]
    return {arch.VARIABLE: planned, "NVCC_APPEND_FLAGS": " ".join(others)}


def _spare_own_checks(unit: Unit, torch_folder: Path) -> None:
    """`gridkit env` defines CHECK_EQ and its kin early, which would win over an #ifndef."""
    from gridkit.extensions.repairs.lookup import units
    from gridkit.extensions.repairs.rule import OURS

    read = units.read(unit.sources, unit.include_dirs, unit.flags.values(), torch_folder)
    own = (file for files in read for file in files if OURS not in file.path.parts)
    names = {name for file in own for name in _OLD_CHECK.findall(file.code)}
    for flags in unit.flags.values():
        flags += [f"-DGRIDKIT_OWN_{name}" for name in sorted(names)]


def _jobs(request: Request) -> int:
    """By now a project has had its chance to set MAX_JOBS, as its guard against a lack of memory.

    Such guards miss the limits of a container or a batch job, so an install takes the lower.
    """
    given = os.environ.get("MAX_JOBS", "")
    wanted = int(given) if given.isdecimal() and int(given) else request.jobs
    return min(wanted, request.jobs) if request.objects else wanted


@contextlib.contextmanager
def prepared(
    request: Request, units: Sequence[Unit], torch_folder: Path, planned: str
) -> Iterator[None]:
    """`planned` is TORCH_CUDA_ARCH_LIST as it was before the project ran."""
    for unit in units if request.repair else ():
        lists = list(unit.flags.values())
        if repair := standard.raise_to_torchs(lists, torch_folder, unit.sources, unit.include_dirs):
            request.tell(repair)
        if request.overlay and not request.objects:
            _spare_own_checks(unit, torch_folder)
    for unit in units:
        flags = "\n".join(str(word) for words in unit.flags.values() for word in words)
        folders = [*unit.include_dirs, *re.findall(r"(?m)^-(?:I|isystem)[=\s]?(.+)", flags)]
        request.note(Note.SEARCHED, *map(os.path.abspath, folders))
    jobs = _jobs(request)
    request.note(Note.JOBS, jobs)
    variables = {"MAX_JOBS": str(jobs)}
    if request.arch_list:
        variables |= _architecture_variables(request, units, planned)
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
