"""Repair: an extension that fixes its architectures is built for the plan's GPUs too.

That must not change what it computes. docs/extensions.md has the rules and their reasons.
"""

import operator
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gridkit.base.findings import Code, Finding, FindingError
from gridkit.extensions.hook.arch_flags import OPTIONS, Output, outputs_for
from gridkit.extensions.install.repair import Repair
from gridkit.system.machine.arch import VARIABLE, Arch, Target, format_list

REPAIR = Repair(
    "architectures",
    "the project fixes its own architectures, and is built for the plan's GPUs.",
    ("setup.py",),
)
SIGN = re.compile(rf"""{VARIABLE}['"]\]\s*=[^=]|['"](?:{OPTIONS})\b""")

_PASCAL, _VOLTA = Arch(6, 0), Arch(7, 0)
_GUARD = re.compile(r"__CUDA_ARCH__\s*\)?\s*([<>]=?|[=!]=)\s*(\d+)")
# Each tells on which side of its number an architecture lies.
_SIDES = {"<": operator.lt, ">=": operator.lt, ">": operator.gt, "<=": operator.gt}


@dataclass(frozen=True)
class Guard:
    """A comparison of __CUDA_ARCH__ in the sources."""

    sign: str
    number: int

    def may_hide_code(self, own: Arch, gpu: Arch) -> bool:
        """A newer GPU may take a newer path, which the author wrote for it."""
        if gpu > own and self.sign in _SIDES:
            return False
        side = _SIDES.get(self.sign, operator.eq)
        return len({side(100 * a.major + 10 * a.minor, self.number) for a in (own, gpu)}) > 1


def guards_in(sources: Iterable[str]) -> set[Guard]:
    """In the CUDA files and the headers beside them. Libraries elsewhere mind their own."""
    units = [Path(source) for source in sources if source.endswith(".cu")]
    beside = (path for folder in {unit.parent for unit in units} for path in folder.glob("*.*h*"))
    files = {*units, *(path for path in beside if path.suffix in (".h", ".hpp", ".cuh"))}
    texts = (path.read_text(errors="replace") for path in files if path.is_file())
    return {Guard(sign, int(number)) for text in texts for sign, number in _GUARD.findall(text)}


def can_build(output: Output, buildable: Collection[Arch]) -> bool:
    return output.virtual.base in buildable and output.arch.base in buildable


def _virtual_for(gpu: Arch, own: Sequence[Output], buildable: Collection[Arch]) -> Arch:
    """Code for an architecture before Volta keeps a warp's threads in step, on any GPU."""
    old = [output for output in own if output.virtual < _VOLTA]
    on_purpose = [output for output in old if output.arch >= _VOLTA]
    through_ptx = [output for output in old if output.cubin is None]
    knows_volta = any(_VOLTA <= output.virtual <= gpu for output in own)
    if gpu < _VOLTA or knows_volta or not (on_purpose or through_ptx):
        return gpu
    virtual = max(_PASCAL, *(output.virtual for output in on_purpose or through_ptx))
    if virtual in buildable:
        return virtual
    if not on_purpose:
        return gpu
    message = (
        f"it asks for {on_purpose[0].flag}, so that a warp's threads stay in step. This toolkit "
        "cannot build that, and without it the results may be wrong."
    )
    fix = (
        "Use a torch for CUDA 12, or add __syncwarp() where its kernels need it and drop the flag."
    )
    raise FindingError(Finding.error(Code.TOOLKIT_CANNOT_TARGET, "setup.py", message, fix))


def _for_target(
    target: Target, own: Sequence[Output], buildable: Collection[Arch], guards: Collection[Guard]
) -> list[Output]:
    gpu = target.arch
    if gpu.suffix or not own:
        return outputs_for(target)
    running = [output for output in own if output.runs_on(gpu) and can_build(output, buildable)]
    if specific := [output for output in running if output.arch.suffix]:
        return specific
    general = [output for output in own if not output.arch.suffix]
    if all(any(g.may_hide_code(output.virtual, gpu) for g in guards) for output in general):
        return running
    return outputs_for(target, _virtual_for(gpu, general, buildable))


def choose(
    own: Sequence[Output],
    targets: Sequence[Target],
    buildable: Collection[Arch],
    guards: Collection[Guard] = (),
) -> list[Output]:
    """What to build of an extension. Raises FindingError where that would be a guess."""
    chosen = [o for target in targets for o in _for_target(target, own, buildable, guards)]
    chosen = chosen or [output for output in own if can_build(output, buildable)]
    return list(dict.fromkeys(chosen or (o for target in targets for o in outputs_for(target))))


def repair_for(own: Sequence[Output], chosen: Sequence[Output]) -> Repair | None:
    theirs, ours = (sorted({output.arch for output in each}) for each in (own, chosen))
    if not own or theirs == ours:
        return None
    cubins = sorted({output.cubin for output in chosen if output.cubin}) or ours
    listed = ", ".join(f"sm_{arch.number}" for arch in theirs)
    why = f"the project fixes its architectures as {listed}. It gets {format_list(cubins)}."
    return replace(REPAIR, why=why)
