"""Parts that were built for different versions of CUDA, or for none."""

from gridkit.base.findings import Code
from gridkit.diagnose import causes
from gridkit.diagnose.causes import Cause
from gridkit.diagnose.explain.rule import InWarnings, Rule, Says
from gridkit.diagnose.explain.rules.common import (
    BUILD_AGAIN,
    CUDAS,
    FINDS_TOOLS,
    GET_TORCH_ON_WINDOWS,
    REBUILD,
    THEN_IT_FAILS,
    worded,
)
from gridkit.system.python.torch_fit import GET_TORCH

_EXTENSION_WITHOUT_CUDA = worded(
    causes.BUILT_WITHOUT_CUDA,
    cure=BUILD_AGAIN,
    rebuild="with a CUDA build of torch, set FORCE_CUDA=1, CUDA_HOME and "
    f"TORCH_CUDA_ARCH_LIST, {REBUILD}",
)
_TORCH_WITHOUT_CUDA = Cause(
    Code.CPU_ONLY_BUILD,
    "torch is a CPU build.",
    f"In its place, {GET_TORCH}. Without an NVIDIA GPU, have the program use the CPU.",
    ("torch",),
    on_windows=GET_TORCH_ON_WINDOWS,
)

RULES = (
    Rule(
        [r"with CUDA \d+ \(you have [\w.]+\+cpu"],
        [_TORCH_WITHOUT_CUDA],
        examples=[f"PyTorch 2.1.2+cu121 with CUDA 1201 (you have 2.1.2+cpu){THEN_IT_FAILS}"],
        in_warnings=InWarnings.ALWAYS,
    ),
    Rule(
        [
            # Recent torch leaves the placeholders in, and puts the versions after the text.
            r"detected CUDA version \((?:%s|[\d.]+)\) mismatches",
            r"mismatches the version that was used to",
            r"version of Cuda that does not match",
            r"does not match the version torch was compiled",
        ],
        [
            Cause(
                Code.CUDA_VERSION_MISMATCH,
                "nvcc is from another CUDA than torch. The CUDA version that nvidia-smi prints is "
                "the driver's, and has no part in this.",
                "Point CUDA_HOME at a toolkit of the version in torch.version.cuda, or install "
                "the torch that was built for your toolkit.",
                CUDAS,
                cure=FINDS_TOOLS,
            )
        ],
        examples=[
            (
                "RuntimeError: ('The detected CUDA version (%s) mismatches the version that was "
                "used to compilePyTorch (%s). Use the same CUDA versions.', '12.9', '13.0')",
                "nvcc 12.9, torch's CUDA 13.0",
            ),
            (
                "The detected CUDA version (10.1) mismatches the version that was used to compile\n"
                "PyTorch (11.7)",
                "nvcc 10.1, torch's CUDA 11.7",
            ),
            "Cuda extensions are being compiled with a version of Cuda that does not match the",
            "Installed CUDA version 12.0 does not match the version torch was compiled with 11.7",
        ],
        harmless=[
            "UserWarning: The detected CUDA version (12.1) has a minor version mismatch with the",
        ],
    ),
    Rule(
        [r"\band \w+ has CUDA version 0\.0"],
        [_EXTENSION_WITHOUT_CUDA],
        examples=["PyTorch has CUDA version 10.2 and torch_sparse has CUDA version 0.0."],
    ),
    Rule(
        [r"compiled with different CUDA"],
        [
            Cause(
                Code.CUDA_VERSION_MISMATCH,
                "the package was built for another CUDA than torch.",
                "Install its build for torch.version.cuda, from the same index as torch. Or build "
                "it with CUDA_HOME at that toolkit.",
                CUDAS,
            )
        ],
        examples=["PyTorch and torchvision were compiled with different CUDA major versions."],
    ),
    Rule(
        # Those of the driver's own library, such as cuTensorMapEncodeTiled.
        [r"undefined symbol: (?P<symbol>(?-i:cu[A-Z])\w+)"],
        [
            Cause(
                Code.DRIVER,
                "the driver's library lacks {symbol}, or the binary was linked without it.",
                "Upgrade the driver, and take stubs off LD_LIBRARY_PATH. If it is recent, add "
                "-lcuda to the link in setup.py and rebuild.",
                ("driver",),
            )
        ],
        examples=["ImportError: _C.so: undefined symbol: cuTensorMapEncodeTiled"],
    ),
    Rule(
        [
            r"undefined symbol: _*(?-i:(?:cu(?:da|blas|dnn|fft|sparse|solver|rand|pti)?|nv(?:rtc)?"
            r"|nccl)[A-Z])\w+",
            r"version libcu\w+\.so[.\d]* not defined",
            r"version libnv\w+\.so[.\d]* not defined",
            r"cuDNN version (?:incompatibility|mismatch)",
            r"CUDNN_STATUS_(?:SUBLIBRARY_)?(?:VERSION_MISMATCH|LOADING_FAILED)",
            r"Multiple libcudart libraries found",
        ],
        [worded(causes.OTHER_CUDA_LIBRARY, CUDAS)],
        examples=[
            "libcusparse.so.12: undefined symbol: __nvJitLinkAddData_12_1",
            "libcublas.so.11: symbol free_gemm_select version libcublasLt.so.11 not defined in "
            "file",
            "libcusparse.so.12: symbol f version libnvJitLink.so.12 not defined in file",
            "RuntimeError: cuDNN error: CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH",
            "RuntimeError: Multiple libcudart libraries found: libcudart.so.12 and libcudart.so.13",
            "RuntimeError: cuDNN version incompatibility: PyTorch was compiled against (8, 9, 2)",
        ],
    ),
    Rule(
        [
            r"(?:NVCC|CUDA|toolkit) version (?:should|must) be (?:>|at least)",
            r"(?:Error|Exception):.*only supported on CUDA \d",
            r"(?:Error|Exception):.*\bCUDA (?:version )?[\d.]+ or (?:higher|later|newer|above) is "
            r"required",
            r"(?:Error|Exception):.*\brequires (?:at least )?CUDA (?:version )?(?:>= )?\d",
        ],
        [
            Cause(
                Code.TOOLKIT_CANNOT_TARGET,
                "the toolkit is too old for this source, or for this GPU.",
                "Install a newer toolkit of torch's major CUDA version, and point CUDA_HOME and "
                "PATH at it. `nvcc --version` shows which one is found.",
                CUDAS,
            )
        ],
        examples=[
            '(major > 12) and "NVCC version should be >= 12.3" failed',
            "RuntimeError: FlashAttention is only supported on CUDA 11.7 and above.",
            "RuntimeError: CUDA 12.4 or higher is required for compute capability 8.9.",
            "RuntimeError: this package requires CUDA 11.6 or later",
        ],
    ),
    Rule(
        [
            r"Torch not compiled with CUDA",
            r"PyTorch is not linked with support for cuda",
            r"Cannot initialize CUDA without ATen_cuda",
            r"Could not run 'aten::empty[\w.]*' with arguments from the 'CUDA'",
            r"'torch\._C' has no attribute '_cuda_",
        ],
        [_TORCH_WITHOUT_CUDA],
        examples=[
            ("AssertionError: Torch not compiled with CUDA enabled", "torch is a CPU"),
            "RuntimeError: Cannot initialize CUDA without ATen_cuda library.",
            "RuntimeError: PyTorch is not linked with support for cuda devices",
            "Could not run 'aten::empty_strided' with arguments from the 'CUDA' backend.",
            "AttributeError: module 'torch._C' has no attribute '_cuda_setDevice'",
        ],
        harmless=['raise AssertionError("Torch not compiled with CUDA enabled")'],
    ),
    Rule(
        [
            r"(?<!torch\s)(?:not|n't) (?:be )?(?:compiled|built) with (?:GPU|CUDA)",
            r"Error.*compiled without (?:GPU|CUDA)",
            r"Could not run '(?!aten::)\w+::[\w.]+' with arguments from the 'CUDA'",
            r"not implemented for CPU ONLY build",
            r"_cpu\.so: undefined symbol: (?-i:c[a-z])",
            r"wasn't build with CUDA",
            r"implementation for device cuda(?::\d+)? not found",
            r"Error: .*\bnot implemented on (?:the )?CPU",
            r"Error: .*\bcompiled with CPU_ONLY",
            r"Error: \w+\.cuda is not available",
            r"module '[\w.]+' has no attribute '\w+_(?:cuda|gpu)'",
        ],
        [_EXTENSION_WITHOUT_CUDA],
        examples=[
            ("RuntimeError: Not compiled with GPU support", "FORCE_CUDA=1"),
            "RuntimeError: the operator was compiled without CUDA",
            "Could not run 'torchvision::nms' with arguments from the 'CUDA' backend.",
            "RuntimeError: not implemented for CPU ONLY build.",
            "AttributeError: libbitsandbytes_cpu.so: undefined symbol: cquantize_blockwise",
            "xFormers wasn't build with CUDA support",
            "RuntimeError: nms_impl: implementation for device cuda:0 not found.",
            "RuntimeError: attn_softmax_inplace_forward_ not implemented on CPU",
            "AssertionError: The MinkowskiEngine was compiled with CPU_ONLY flag.",
            "RuntimeError: splatting.cuda is not available",
            "AttributeError: module 'ops.backend' has no attribute 'hash_cuda'",
        ],
        harmless=['    9 |     AT_ERROR("Not compiled with GPU support");'],
    ),
    Rule(
        [r"compiled without (?:GPU|CUDA) support", r"Warning.*compiled with CPU_ONLY"],
        [_EXTENSION_WITHOUT_CUDA],
        examples=[
            "UserWarning: The installed version of bitsandbytes was compiled without GPU support.",
            "UserWarning: The MinkowskiEngine was compiled with CPU_ONLY flag.",
        ],
        says=Says.HINT,
    ),
)
