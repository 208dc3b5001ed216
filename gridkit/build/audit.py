"""Checks that a finished binary holds exactly what was planned."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gridkit.base.findings import Code, Finding, FindingError
from gridkit.build.plan import WGMMA
from gridkit.system.binary.fatbin import Container, DeviceCode
from gridkit.system.machine.arch import Target, format_list


def audit(code: DeviceCode, targets: Sequence[Target], wgmma: bool = False) -> DeviceCode:
    """Returns the code without the wgmma kernels, which make no other GPU able to run it."""
    extra = Counter([Container(frozenset([WGMMA.arch]))] * wgmma)
    is_complete = extra <= code.containers
    code = replace(code, containers=code.containers - extra)
    planned = {t.arch for t in targets}, {t.arch for t in targets if t.ptx}
    wrong = [c for c in code.containers if (set(c.cubins), {p.arch for p in c.ptx}) != planned]
    if code.containers and is_complete and not wrong:
        return code
    found = DeviceCode(Counter(wrong))
    holds = found if is_complete else f"no part for {WGMMA} alone"
    message = f"the plan was {format_list(targets)}, but the compiled code holds {holds}."
    fix = "Remove architecture flags from NVCC_PREPEND_FLAGS, NVCC_APPEND_FLAGS or nvcc's wrapper."
    raise FindingError(Finding.error(Code.ARCH_REQUEST, "audit", message, fix))
