"""Errors that are understood, but whose cure would be a guess at what the code means."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gridkit.base.findings import Code, Finding
from gridkit.extensions.repairs.log import Error
from gridkit.extensions.repairs.lookup.rivals import PREFIX
from gridkit.extensions.repairs.lookup.std_names import FUNCTIONS


@dataclass(frozen=True)
class _Obstacle:
    error: str  # Found in the compiler's message.
    message: str
    fix: str


_OBSTACLES = [
    _Obstacle(
        r"\btexture'? (is not a template|does not name)|'texture'|cuda(Unb|B)ind(Texture|Surface)",
        "uses texture references, which CUDA 12 removed.",
        "Port it to texture objects (cudaCreateTextureObject), or use a torch built for CUDA 11.",
    ),
    _Obstacle(
        r"\bTH(Cuda|C|Float|Double|Long|Int|Byte)\w*(Tensor|Storage)(_\w+)?\b",
        "uses TH's tensors, as in the days of torch.utils.ffi. torch has none of them left.",
        "Port it to at::Tensor, and bind it with torch.utils.cpp_extension.",
    ),
    _Obstacle(
        r"'__(shfl(_up|_down|_xor)?|ballot|any|all)'|Instruction '(shfl|vote)' without '.sync'",
        "uses warp functions without _sync, which sm_70 and later lack. Which threads take part "
        "cannot be told from the call.",
        "Call __shfl_sync and its kin, with the mask of the threads that take part.",
    ),
    _Obstacle(
        r"'cusparse[SDCZ](csr|coo|hyb|gthr|axpyi|dense2|gemmi)\w*'",
        "uses cuSPARSE calls that were removed. Their successors need descriptors and buffers.",
        "Port it to the generic interface, such as cusparseSpMM and cusparseSpGEMM.",
    ),
    _Obstacle(
        r"'(i?rfft|symeig|eig|solve|gesv|lstsq)'.*'(at|torch)(::Tensor)?'"
        r"|'(at|torch)(::Tensor)?' has no member.* '(i?rfft|symeig|eig|solve|gesv|lstsq)'",
        "calls a function that torch removed. Its successor has other arguments and results.",
        "Port it to the at::linalg_ or at::fft_ function.",
    ),
    _Obstacle(
        r"'(cudnn_convolution\w*_backward\w*|thnn_\w+)'",
        "calls one of torch's internal convolution functions, which is gone.",
        "Port it to at::convolution and at::convolution_backward.",
    ),
    _Obstacle(
        r"atomicAdd\(double.*already been (defined|declared)"
        r"|(redefinition|redecl).*atomicAdd\(double",
        "defines atomicAdd for double, which CUDA has too. Expected the usual loop that adds and "
        "returns the old value, found other code, so CUDA's may give other results.",
        "Rename it and its calls, or delete it if CUDA's does the same.",
    ),
    _Obstacle(
        rf"(no matching function|no instance of).*'(\w+::)*{PREFIX}({'|'.join(FUNCTIONS)})[(<']",
        "has a call that none of the project's functions of that name takes, once they are "
        "renamed to keep them apart from the standard library's.",
        "If the call means the standard library's function, write std:: before it.",
    ),
    _Obstacle(
        r"'CUDA_tensor_apply[134]'",
        "uses a CUDA_tensor_apply that torch removed.",
        "Port it to at::TensorIterator and at::native::gpu_kernel.",
    ),
]


def findings(errors: Iterable[Error], project: Path) -> list[Finding]:
    """One for each kind, at its first place."""
    found: dict[_Obstacle, Finding] = {}
    for error in errors:
        for obstacle in _OBSTACLES:
            if obstacle not in found and re.search(obstacle.error, error.message):
                place = os.path.relpath(error.source.path, project)
                code = Code.SOURCE_OR_HEADERS
                found[obstacle] = Finding.error(code, place, obstacle.message, obstacle.fix)
    return list(found.values())
