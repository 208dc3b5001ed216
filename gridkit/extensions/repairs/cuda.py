"""Calls, fields and parts of Thrust and CUB that newer CUDA toolkits have removed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from gridkit.extensions.repairs.installed import Installed
from gridkit.extensions.repairs.log import Error
from gridkit.extensions.repairs.rule import (
    OBJECT,
    OURS,
    Action,
    Replace,
    Rewrite,
    Rule,
    Supply,
    renaming,
)
from gridkit.extensions.repairs.source import Tree

THREAD_CALLS = {
    "cudaThreadSynchronize": "cudaDeviceSynchronize",
    "cudaThreadExit": "cudaDeviceReset",
    "cudaThreadSetLimit": "cudaDeviceSetLimit",
    "cudaThreadGetLimit": "cudaDeviceGetLimit",
    "cudaThreadSetCacheConfig": "cudaDeviceSetCacheConfig",
    "cudaThreadGetCacheConfig": "cudaDeviceGetCacheConfig",
}
_ATTRIBUTES = {
    "clockRate": "cudaDevAttrClockRate",
    "memoryClockRate": "cudaDevAttrMemoryClockRate",
    "computeMode": "cudaDevAttrComputeMode",
    "deviceOverlap": "cudaDevAttrGpuOverlap",
    "kernelExecTimeoutEnabled": "cudaDevAttrKernelExecTimeout",
    "maxTexture1DLinear": "cudaDevAttrMaxTexture1DLinearWidth",
    "singleToDoublePrecisionPerfRatio": "cudaDevAttrSingleToDoublePrecisionPerfRatio",
}


def lacks_call(installed: Installed, name: str) -> bool:
    return installed.lacks(rf"CUDARTAPI {name}\(", "cuda_runtime_api.h")


def _has_cccl_3(installed: Installed) -> bool:
    return installed.lacks(r"#\s*define THRUST_VERSION [12]\d{5}\b", "thrust/version.h")


def _only_adds(body: str) -> bool:
    """Whether it is the usual loop, which adds once and returns what was there before."""
    called = set(re.findall(r"(\w+)\s*\(", body)) - {"if", "while", "return"}
    is_usual = called == {"atomicCAS", "__double_as_longlong", "__longlong_as_double"}
    results = re.findall(r"\breturn\b([^;]*);", body)
    returns_the_old = all(
        re.fullmatch(r"\s*__longlong_as_double\s*\(\s*\w+\s*\)\s*", r) for r in results
    )
    without_pointers = re.sub(r"\b(?:long|int|auto|\w+_t)\s*\*|[=(]\s*\*", "", body)
    signs = re.findall(r"[-+*/?]|\s[<>]=?\s", without_pointers)
    return is_usual and returns_the_old and signs == ["+"]


@dataclass(frozen=True)
class _OwnAtomicAdd(Rule):
    def answer(self, error: Error, tree: Tree, installed: Installed) -> Iterator[Action]:
        is_twice = re.search("already been (defined|declared)|redefinition|redecl", error.message)
        if not (is_twice and "atomicAdd(double" in error.message):
            return
        source, newline = error.source, error.source.newline
        definition = re.compile(
            r"^[ \t]*(?:(?:static|inline|__\w+__)\s+)+double\s+atomicAdd\s*\(\s*double[^{;]*\{",
            re.M,
        )
        guard = f"#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 600{newline}"
        for found in definition.finditer(source.code):
            end = source.closing(found.end() - 1)
            is_guarded = source.text.endswith(guard, 0, found.start())
            if end and not is_guarded and _only_adds(source.code[found.end() : end]):
                yield Replace(source, found.start(), found.start(), guard)
                yield Replace(source, end + 1, end + 1, f"{newline}#endif{newline}")


RULES: list[Rule] = [
    *renaming(
        "cuda_thread_calls",
        "CUDA has removed the cudaThread calls, which were other names for the cudaDevice ones.",
        THREAD_CALLS,
        lacks_call,
    ),
    Rewrite(
        "device_properties",
        "cudaDeviceProp has lost fields such as clockRate. The same device is asked for them.",
        old=rf"({OBJECT})(\.|->)({'|'.join(_ATTRIBUTES)})\b",
        new=lambda found: "gridkit_compat::attribute({}\\1, {})".format(
            "*" if found[2] == "->" else "", _ATTRIBUTES[found[3]]
        ),
        error="cudaDeviceProp'.* has no member|no member named .* in 'cudaDeviceProp'",
        needs=f"{OURS}/cuda_calls.h",
        on_its_line=True,
    ),
    Supply(
        "memory_location",
        "cudaMemAdvise and cudaMemPrefetchAsync no longer take a device's number. Overloads do.",
        "cuda_calls.h",
        names="",
        error=r"'int' to 'cudaMemLocation'",
    ),
    Supply(
        "cufft_errors",
        "cuFFT has dropped three error codes. A compatibility header has their old values.",
        "cufft_errors.h",
        "CUFFT_(?:INCOMPLETE_PARAMETER_LIST|PARSE_ERROR|LICENSE_ERROR)",
    ),
    _OwnAtomicAdd(
        "own_atomic_add",
        "CUDA has atomicAdd for double from sm_60 on. The project's own is kept for older GPUs.",
    ),
    Supply(
        "cub_removed",
        "CUB 3 has dropped its operators and simple iterators. A compatibility header has them.",
        "cub.h",
        "cub::(?:Sum|Max|Min|Equality|Inequality|Difference|Division|LaneId|CTA_SYNC"
        "|DivideAndRoundUp|(?:Counting|Constant|Transform)InputIterator|DiscardOutputIterator)"
        "|CUB_MAX|CUB_MIN",
    ),
    Supply(
        "thrust_removed",
        "Thrust 3 has dropped unary_function and its kin. A compatibility header has them.",
        "thrust.h",
        "thrust::(?:unary_function|binary_function|identity)",
        _has_cccl_3,
    ),
]
