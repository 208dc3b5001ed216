"""Checks that a finished binary holds exactly what was planned."""

from collections import Counter
from collections.abc import Sequence

from gridkit.errors import Code, Finding, FindingError
from gridkit.toolchain.arch import Target, format_list
from gridkit.toolchain.fatbin import DeviceCode


def audit(code: DeviceCode, targets: Sequence[Target]) -> None:
    planned = {t.arch for t in targets}, {t.arch for t in targets if t.ptx}
    wrong = [c for c in code.containers if (set(c.cubins), {p.arch for p in c.ptx}) != planned]
    if code.containers and not wrong:
        return
    found = DeviceCode(Counter(wrong))
    message = f"the plan was {format_list(targets)}, but the compiled code holds {found}."
    fix = "Remove architecture flags from NVCC_PREPEND_FLAGS, NVCC_APPEND_FLAGS or nvcc's wrapper."
    raise FindingError(Finding.error(Code.ARCH_REQUEST, "audit", message, fix))
