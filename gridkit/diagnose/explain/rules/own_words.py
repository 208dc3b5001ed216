"""Exceptions in a project's own words, of which only the subject can be recognised."""

from dataclasses import replace
from typing import Any

from gridkit.base.findings import Code
from gridkit.diagnose.causes import Cause, Values
from gridkit.diagnose.explain.names import KERNEL_PACKAGES
from gridkit.diagnose.explain.rule import Rule, Says
from gridkit.diagnose.explain.rules import compilers, gpus, kernels, loading, missing, process
from gridkit.diagnose.explain.rules.common import CUDAS, FINDS_TOOLS, REBUILD

_RAISED = r"(?:Error|Exception): .*"
_COMPILED = r"(?:CUDA|C\+\+|compiled|custom|native|fused)"
_SEEKING = ("load", "import", "find", "locate")
_THERE = ("loaded", "imported", "found", "built", "compiled", "available")
_FAILED = r"(?:not|n't|failed to|unable to)"
_BINARY = rf"(?:{_COMPILED} (?:back.?end|module|op(?:s|erator|\b)|librar|binding|binar)|\.so\b)"
_LACKING = r"(?:install|required|needed|compile|buil[dt]|missing|not (?:be )?(?:found|avail|load))"
_OTHER_VERSION = Cause(
    Code.PACKAGE_MISMATCH,
    "the code was written for another version of a package that it uses.",
    "Install the versions and forks that the project's requirements name, and build its own "
    "extensions again.",
)


def _guess(patterns: list[str], cause: Cause, examples: list[str], **options: Any) -> Rule:
    likely = replace(cause, message=f"probably {cause.message}")
    raised = [_RAISED + pattern for pattern in patterns]
    return Rule(raised, [likely], examples, says=Says.GUESS, **options)


def _in_kernel_package(values: Values) -> bool:
    return "kernel_package" in values or "calls_compiled" in values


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
            r"Blackwell",
            r"support.*\bsm_?(?:90|1\d\d)",
            r"require.*\bsm_?(?:90|1\d\d)",
            r"unsupported (?:GPU|CUDA|device|compute|SM)? ?arch",
        ],
        gpus.OTHER_GPU,
        [
            'ValueError: Please use "fp4" quantization for Blackwell GPUs.',
            "RuntimeError: this operator supports only sm_100 and sm_103",
            "RuntimeError: this path is required to run on SM100",
            "RuntimeError: Unsupported GPU architecture",
        ],
    ),
    _guess(
        [
            r"\bcapability\b",
            r"support.*(?:\bsm_?\d\d|Ampere|Hopper|Turing|Volta|(?:this|your|current) (?:GPU"
            r"|device|hardware))",
            r"GPU (?:architecture )?is not supported",
            r"require.*(?:\bsm_?\d\d|Ampere|Ada\b|Hopper|Turing|Volta)",
        ],
        gpus.GPU_TOO_OLD,
        [
            "RuntimeError: the device's capability is 6.1, and 7.5 is needed",
            "AssertionError: fp8 is not supported on your GPU",
            "RuntimeError: this GPU is not supported",
            "RuntimeError: this library requires GPUs with sm75 or higher",
        ],
    ),
    _guess(
        [
            rf"{_COMPILED} extension.*{_LACKING}",
            rf"kernels? .*{_LACKING}",
            rf"{_LACKING}.*{_COMPILED} extension",
            rf"{_LACKING}.*kernel",
            *(rf"{_FAILED} {verb}.*{_BINARY}" for verb in _SEEKING),
            *(rf"{_BINARY}.*{_FAILED} (?:be |been )?{state}" for state in _THERE),
            rf"\b(?:{KERNEL_PACKAGES})\b.*not (?:be )?installed",
            rf"\b(?:{KERNEL_PACKAGES})\b.*not available",
            rf"install `?(?:{KERNEL_PACKAGES})\b(?!.*\d\.\d)",
            r"cannot import name .*\(unknown location\)",
        ],
        missing.DID_NOT_LOAD,
        [
            "AssertionError: CUDA extension is currently required for accelerate",
            "ValueError: auto-awq kernels is needed to be installed",
            *(f"ImportError: unable to {verb} the compiled backend" for verb in _SEEKING),
            *(f"OSError: the native library has not been {state}" for state in _THERE),
            "ImportError: please compile the C++ extension first",
            "RuntimeError: please install the fast kernels",
            "ImportError: the package flash_attn seems to be not installed.",
            "RuntimeError: spconv is not available",
            "ImportError: Please install apex from its repository",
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
        [
            "ninja: error: stat(/src/op.cpp): Permission denied\nError building extension 'op'",
            "running build_ext\nPermissionError: Access is denied",
        ],
        harmless=["PermissionError: [Errno 13] Permission denied: '/data'"],
        applies=lambda values: (
            not {"build_failed", "package_build", "extension_build"}.isdisjoint(values)
        ),
    ),
    _guess(
        [
            rf"cannot import name .* from '(?:{KERNEL_PACKAGES})\b",
            r"Settings\.__new__\(\) (?:got an unexpected|missing)",
            r"\(\) expected at most \d+ argument",
            r"\(\) is missing value for argument",
            r"(?:incompatible with|not compatible with|requires).* version",
            rf"\b(?:{KERNEL_PACKAGES}|torch)\b.* version.*(?:required|least|too old|>=|mismatch)",
            rf"module '(?:{KERNEL_PACKAGES})\b[\w.]*' has no attribute",
        ],
        _OTHER_VERSION,
        [
            "ImportError: cannot import name 'unpadded' from 'flash_attn.interface'",
            "RuntimeError: the torchao version must be at least 0.16",
            "AttributeError: module 'natten.functional' has no attribute 'natten2dav'",
            "TypeError: RasterizationSettings.__new__() got an unexpected keyword argument 'depth'",
            "RuntimeError: _C::rms_norm() expected at most 3 argument(s) but received 4",
            "RuntimeError: _C::rms_norm() is missing value for argument 'eps'",
            "ImportError: ops is not compatible with this version of timm",
        ],
    ),
    _guess(
        [
            r"cannot import name .* from ",
            r"\(\) got an unexpected keyword",
            r"\(\) (?:takes|missing) .*positional argument",
            r"values to unpack",
        ],
        _OTHER_VERSION,
        [
            f'File "/env/site-packages/flash_attn/ops.py", line 9, in forward\n{error}'
            for error in (
                "ImportError: cannot import name 'cached' from 'hub' (/env/site-packages/hub.py)",
                "TypeError: attend() got an unexpected keyword argument 'window'",
                "TypeError: attend() takes 4 positional arguments but 5 were given",
                "ValueError: too many values to unpack (expected 4)",
            )
        ],
        harmless=[
            "ImportError: cannot import name 'cached' from 'hub' (/env/site-packages/hub.py)"
        ],
        applies=_in_kernel_package,
    ),
)
