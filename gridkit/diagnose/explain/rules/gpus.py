"""Kernels that exist only for other GPUs than this one."""

from gridkit.base.findings import Code
from gridkit.diagnose.causes import Cause
from gridkit.diagnose.explain.rule import Rule, Says

GPU_TOO_OLD = Cause(
    Code.GPU_UNSUPPORTED,
    "the library needs a newer GPU for this, so no rebuild helps.",
    "Turn that feature off: take torch's own attention (sdpa), or float16 in place of "
    "bfloat16 or fp8. Else use an older release of the library, or a newer GPU.",
)
OTHER_GPU = Cause(
    Code.GPU_UNSUPPORTED,
    "this kernel or format is made for other GPUs than this one. A newer GPU does not have "
    "everything that an older one has.",
    "Choose the back end, weights or data type that the message or the project names for this "
    "GPU, or upgrade the library. If its check only overlooks a GPU of the same family, such as "
    "12.1 beside 12.0, widen it in the source and build again.",
)

RULES = (
    Rule(
        [
            r"not supported on \.target 'sm_\d+[af]'",
            r"tcgen05.* not supported on \.target 'sm_12\d",
            r"Cannot select: intrinsic %llvm\.nvvm\.(?:tcgen05|wgmma)",
        ],
        [
            Cause(
                Code.GPU_UNSUPPORTED,
                "the kernel uses an instruction that this architecture does not have.",
                "If it is your GPU's, choose another back end or a release that supports the GPU: "
                "no compiler or flag adds the instruction. Else take it off the build's list.",
            )
        ],
        examples=[
            "ptxas error: Feature '.tile::scatter4' not supported on .target 'sm_121a'",
            "error : Instruction 'tcgen05.alloc' not supported on .target 'sm_120'",
            "LLVM ERROR: Cannot select: intrinsic %llvm.nvvm.tcgen05.wait.st",
        ],
    ),
    Rule(
        [
            r"kernel only supports sm_?\d",
            r"No supported CUDA architectures found for major",
            r"your GPU has capability .*\(too new\)",
            r"without CUTE_ARCH_\w+_ENABLED",
            r"Assertion error.*Unsupported architecture",
            r"Unsupported (?:CUDA architecture|GPU): sm_?\d{3}",
            r"No compiled \w+ for (?:a compute capability|CUDA device capability)",
        ],
        [OTHER_GPU],
        examples=[
            "This kernel only supports sm120.\ncudaErrorLaunchFailure: unspecified launch failure",
            "RuntimeError: No supported CUDA architectures found for major versions [10].",
            "requires capability <= (9, 0) but your GPU has capability (12, 0) (too new)",
            "Attempting to use SM80_16x8x16_F32F16F16F32_TN without CUTE_ARCH_MMA_SM80_ENABLED",
            "RuntimeError: Assertion error (csrc/gemm.hpp:9): Unsupported architecture",
            "ValueError: Unsupported CUDA architecture: sm120",
            "NotImplementedError: No compiled scaled_mm for CUDA device capability: 120.",
        ],
    ),
    Rule(
        [r"out of resource: shared memory", r"Failed to set the allowed dynamic shared memory"],
        [
            Cause(
                Code.GPU_UNSUPPORTED,
                "the kernel asks for more shared memory than this GPU has.",
                "Lower its block sizes or num_stages, or take 16-bit inputs or a smaller head "
                "size. Else upgrade the library, or choose another back end.",
            )
        ],
        examples=[
            "OutOfResources: out of resource: shared memory, Required: 98304",
            "InternalError: Failed to set the allowed dynamic shared memory size to 147456",
        ],
    ),
    Rule(
        [r"CUBLAS_STATUS_NOT_SUPPORTED.*CUDA_R_16BF", r"no kernel found to launch"],
        [GPU_TOO_OLD],
        examples=[
            "CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasGemmEx(a, CUDA_R_16BF, lda)`",
            "RuntimeError: cutlassF: no kernel found to launch!",
        ],
        says=Says.SYMPTOM,
    ),
    Rule(
        [
            r"supports? (?:only )?(?:Ampere|Turing|Hopper|Volta)\b.*\bGPUs",
            r"Expected (?:\w+ \|\| )*is_sm\d",
            r"\bis_sm\d\w*(?: \|\| \w+)* to be true",
            r"(?:Error|Exception).*compute capabilit\w+ (?:of )?(?:at least|>=?|[\d.]+ or "
            r"(?:higher|above|newer|greater)|below|less than)",
            r"(?:Error|Exception).*requires (?:an? |at least )?(?:sm_?\d\d|Ampere|Hopper|compute "
            r"capability)",
            r"CUBLAS_STATUS_ARCH_MISMATCH",
            r"Minimum capability: \d",
            r"(?:Error|Exception).*only supported on (?:GPUs|CUDA devices|devices|sm_?\d|Ampere"
            r"|Hopper)",
            r"which is too old to be supported by",
            r"requires device with capability >.*too old",
            r"(?:Error|Exception).*does not support (?:bfloat16|bf16)",
            r"not supported (?:in this architecture|on CUDA arch <)",
            r"Unsupported (?:CUDA architecture|GPU): sm_?\d\d\b",
        ],
        [GPU_TOO_OLD],
        examples=[
            "RuntimeError: FlashAttention only supports Ampere GPUs or newer.",
            "RuntimeError: Expected is_sm8x || is_sm75 to be true, but got false.",
            "RuntimeError: GPUs with compute capability below 7.0 are not supported.",
            "AssertionError: this kernel requires sm_80",
            "RuntimeError: CUDA error: CUBLAS_STATUS_ARCH_MISMATCH",
            "The method awq is not supported for the current GPU. Minimum capability: 75.",
            "ValueError: Bfloat16 is only supported on GPUs that are newer",
            "Found GeForce GTX 1080 which is too old to be supported by the triton GPU compiler",
            "requires device with capability > (8, 0) but your GPU has capability (7, 5) (too old)",
            "RuntimeError: Current CUDA Device does not support bfloat16.",
            'ValueError("type fp8e4nv not supported in this architecture.',
            "ValueError: Unsupported CUDA architecture: sm75",
        ],
    ),
)
