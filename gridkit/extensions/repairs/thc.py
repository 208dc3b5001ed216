"""TH and THC, the C libraries that torch dropped in 1.11."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from gridkit.extensions.repairs.installed import Installed
from gridkit.extensions.repairs.rule import OURS, Action, Include, Rewrite, Rule, Supply
from gridkit.extensions.repairs.source import Tree


def _is_gone(installed: Installed) -> bool:
    return installed.has("ATen/ATen.h") and not installed.has("THC/THC.h")


@dataclass(frozen=True)
class _ExternState(Rule):
    """torch used to define the variable. Without it the build succeeds and the import fails."""

    def foresee(self, tree: Tree, installed: Installed) -> Iterator[Action]:
        declared = re.compile(r"\bextern\s+THCState\s*\*\s*state\s*;")
        defined = re.compile(r"^THCState\s*\*\s*state\s*[=;]", re.M)
        if not _is_gone(installed) or tree.defines("THCState"):
            return
        declaring = [source for source in tree.built if declared.search(source.live_code)]
        for unit in tree.units if declaring else []:
            together = tree.with_includes(unit)
            if any(defined.search(source.code) for source in together):
                declaring = [source for source in declaring if source not in together]
        for source in declaring:
            yield Include(source, f"{OURS}/thc_state.h")


_STATE_WHY = "torch no longer has a THCState. The stand-ins for THC's functions need none."
_HELPERS_WHY = "THC's helpers are gone. A compatibility header has them, on top of ATen."

RULES: list[Rule] = [
    _ExternState("thc_state", _STATE_WHY),
    Rewrite(
        "thc_state",
        _STATE_WHY,
        # As a statement of its own, lazyInitCUDA() is still valid.
        old=r"([=(,]\s*|\breturn\s+)(?:::)?(?:(?:at|torch)::)?globalContext\(\)\s*\.\s*"
        r"(?:lazyInitCUDA\(\)|getTHCState\(\)|thc_state\b(?:\.get\(\))?)",
        new=r"\1gridkit_compat::thc_state()",
        error="THCState|thc_state|void value not ignored",
        is_gone=_is_gone,
        needs=f"{OURS}/thc.h",
    ),
    # These came with headers that still exist, such as THCDeviceUtils.cuh and CUDAContext.h.
    Supply("thc_helpers", _HELPERS_WHY, "thc_math.h", "THCCeilDiv|THCRoundUp", _is_gone),
    Supply(
        "thc_helpers",
        _HELPERS_WHY,
        "thc.h",
        r"THCState|THCState_get\w+|THCuda(?:Check|CheckWarn|Malloc|Free)|THCublasCheck"
        r"|THCudaBlas_[SDH]\w+",
        _is_gone,
    ),
    Supply("thc_helpers", _HELPERS_WHY, "th_errors.h", "THError|THArgCheck|THAssert(?:Msg)?"),
]
