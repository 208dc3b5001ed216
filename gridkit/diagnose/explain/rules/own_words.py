"""Exceptions in a project's own words, of which only the subject can be recognised."""

from dataclasses import replace

from gridkit.base.findings import Code
from gridkit.diagnose.causes import Cause
from gridkit.diagnose.explain.rule import Rule, Says
from gridkit.diagnose.explain.rules import compilers, kernels, loading, missing, process
from gridkit.diagnose.explain.rules.common import CUDAS, FINDS_TOOLS, REBUILD

_RAISED = r"(?:Error|Exception): .*"
_COMPILED = r"(?:CUDA|C\+\+|compiled|custom|native|fused)"
_LACKING = r"(?:install|required|needed|compile|buil[dt]|missing|not (?:be )?(?:found|avail|load))"


def _guess(patterns: list[str], cause: Cause, examples: list[str]) -> Rule:
    likely = replace(cause, message=f"probably {cause.message}")
    return Rule([_RAISED + pattern for pattern in patterns], [likely], examples, says=Says.GUESS)


RULES = (
    _guess(
        [r"(?:built|compiled) (?:using|with|for|against) (?:Py)?Torch (?:version:? )?\d"],
        loading.OTHER_TORCH,
        ["ImportError: k2 was built using PyTorch 1.11.0+cu102"],
    ),
    _guess(
        [
            r"(?:built|compiled) (?:using|with|for|against) CUDA (?:version:? )?\d",
            r"CUDA versions? .*(?:mismatch|not match|differ|incompatible)",
            r"(?:mismatch\w*|different|incompatible|unsupported) CUDA (?:major |runtime )?version",
        ],
        Cause(
            Code.CUDA_VERSION_MISMATCH,
            "the toolkit, torch and the package are not of one CUDA version.",
            "Point CUDA_HOME and PATH at a toolkit of the version in torch.version.cuda, and "
            f"install the package's build for it, or {REBUILD}",
            CUDAS,
            cure=FINDS_TOOLS,
        ),
        [
            "AssertionError: PyTorch is built with CUDA version: 11.7.",
            "RuntimeError: the CUDA version of nvcc does not match",
            "ValueError: Unsupported CUDA version: 13.0",
        ],
    ),
    _guess(
        [
            r"\bcapability\b",
            r"support.*(?:\bsm_?\d\d|Ampere|Hopper|Turing|Volta|(?:this|your|current) (?:GPU"
            r"|device))",
            r"GPU (?:architecture )?is not supported",
        ],
        kernels.GPU_TOO_OLD,
        [
            "RuntimeError: the device's capability is 6.1, and 7.5 is needed",
            "AssertionError: fp8 is not supported on your GPU",
            "RuntimeError: this GPU is not supported",
        ],
    ),
    _guess(
        [
            rf"{_COMPILED} extension.*{_LACKING}",
            rf"kernels? .*{_LACKING}",
            rf"{_LACKING}.*{_COMPILED} extension",
            rf"{_LACKING}.*kernel",
            r"(?:flash.attn|apex|xformers).*not installed",
            r"cannot import name .*\(unknown location\)",
        ],
        missing.DID_NOT_LOAD,
        [
            "AssertionError: CUDA extension is currently required for accelerate",
            "ValueError: auto-awq kernels is needed to be installed",
            "ImportError: please compile the C++ extension first",
            "RuntimeError: please install the fast kernels",
            "ImportError: the package flash_attn seems to be not installed.",
            "ImportError: cannot import name 'nms' from 'ops' (unknown location)",
        ],
    ),
    _guess(
        [
            r"\bnvcc\b",
            r"CUDA_HOME",
            r"CUDA (?:toolkit|installation).*not (?:be )?(?:found|installed)",
        ],
        compilers.NO_NVCC,
        [
            "RuntimeError: nvcc is needed to build this",
            "KeyError: 'CUDA_HOME'",
            "RuntimeError: a CUDA toolkit could not be found",
        ],
    ),
    _guess(
        [
            r"(?:expect|must|should|support|mismatch).*dtype",
            r"(?:expect|must).*Tensor.*found .*Tensor",
        ],
        kernels.DTYPES_DIFFER,
        [
            "ValueError: expected the same dtype for q and k",
            "RuntimeError: Expected object of type torch.LongTensor but found type torch.IntTensor",
        ],
    ),
    _guess(
        [r"Permission denied", r"Access is denied"],
        process.CANNOT_WRITE,
        ["ninja: error: stat(/src/op.cpp): Permission denied", "PermissionError: Access is denied"],
    ),
    _guess(
        [
            r"cannot import name .* from .*-packages",
            r"Settings\.__new__\(\) (?:got an unexpected|missing)",
            r"\(\) expected at most \d+ argument",
            r"\(\) is missing value for argument",
            r"(?:incompatible with|not compatible with|requires).* version",
        ],
        Cause(
            Code.PACKAGE_MISMATCH,
            "the code was written for another version of a package that it uses.",
            "Install the versions and forks that the project's requirements name, and build its "
            "own extensions again.",
        ),
        [
            "ImportError: cannot import name 'cached_download' from 'hub' "
            "(/env/site-packages/hub.py)",
            "TypeError: RasterizationSettings.__new__() got an unexpected keyword argument 'depth'",
            "RuntimeError: _C::rms_norm() expected at most 3 argument(s) but received 4",
            "RuntimeError: _C::rms_norm() is missing value for argument 'eps'",
            "ImportError: ops is not compatible with this version of timm",
        ],
    ),
)
