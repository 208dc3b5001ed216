"""Kernels that refuse their input or the GPU, or that crash."""

from gridkit.base.findings import Code
from gridkit.diagnose.causes import Cause, Values
from gridkit.diagnose.explain.rule import Rule

_FIND_THE_OPERATOR = (
    "The traceback points at a later call, as kernels run in the background. Run again with "
    "CUDA_LAUNCH_BLOCKING=1, and it names the operator"
)
DTYPES_DIFFER = Cause(
    Code.DTYPE,
    "a tensor has another dtype than the operator expects.",
    "Convert the input to the dtype that the weights or the message ask for: .long() for indices. "
    "Double usually comes from NumPy or a transform: use .float(). Float in a half model comes "
    "from a layer that ignores autocast, often only in eval.",
)
GPU_TOO_OLD = Cause(
    Code.GPU_UNSUPPORTED,
    "the library needs a newer GPU for this, so no rebuild helps.",
    "Turn that feature off: take torch's own attention (sdpa), or float16 in place of "
    "bfloat16 or fp8. Else use an older release of the library, or a newer GPU.",
)


def _types_differ(values: Values) -> bool:
    """The same message also reports a tensor on the wrong device."""
    return values["one"].replace("cuda.", "") != values["other"].replace("cuda.", "")


RULES = (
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
            r"Unsupported (?:CUDA architecture|GPU): sm_?\d",
            r"out of resource: shared memory",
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
            "OutOfResources: out of resource: shared memory, Required: 98304, Hardware limit: "
            "65536",
        ],
    ),
    Rule(
        [r"device.side assert triggered", r"cudaErrorAssert", r"thread: \[[\d,\s]+\] Assertion"],
        [
            Cause(
                Code.ILLEGAL_ACCESS,
                "a kernel's own check failed, most often on an index or a label out of range.",
                f"{_FIND_THE_OPERATOR}. Check its indices and labels against the sizes, and for "
                "NaN. The same call on the CPU gives a clear message.",
            )
        ],
        examples=[
            ("RuntimeError: CUDA error: device-side assert triggered", "CUDA_LAUNCH_BLOCKING=1"),
            "cudaErrorAssert",
            "Loss.cu:250: block: [0,0,0], thread: [1,0,0] Assertion `t >= 0 && t < n` failed.",
        ],
        harmless=["Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."],
    ),
    Rule(
        [
            r"illegal memory access",
            r"ERROR_?ILLEGAL_?(?:ADDRESS|INSTRUCTION)",
            r"misaligned address",
            r"unspecified launch failure",
            r"an illegal instruction was encountered",
            r"cuda (?:execution failed with )?error:? \(?700\b",
        ],
        [
            Cause(
                Code.ILLEGAL_ACCESS,
                "a kernel read or wrote outside its memory.",
                f"{_FIND_THE_OPERATOR}; compute-sanitizer names the line. Check that its tensors "
                "are contiguous, not empty and on the current GPU (torch.cuda.set_device), that "
                "indices are in range, and that sizes fit in 32 bits.",
            )
        ],
        examples=[
            ("RuntimeError: CUDA error: an illegal memory access was encountered", "sanitizer"),
            "CUDA_ERROR_ILLEGAL_ADDRESS",
            "RuntimeError: CUDA error: misaligned address",
            "RuntimeError: CUDA error: unspecified launch failure",
            "RuntimeError: CUDA error: an illegal instruction was encountered",
            "cuda execution failed with error 700",
        ],
    ),
    Rule(
        [r"Input type \((?P<one>[\w.:]+)\) and \w+ type \((?P<other>[\w.:]+)\) should"],
        [DTYPES_DIFFER],
        examples=[
            (
                "RuntimeError: Input type (torch.cuda.DoubleTensor) and weight type "
                "(torch.cuda.FloatTensor) should be the same",
                "NumPy",
            )
        ],
        harmless=[
            "Input type (torch.HalfTensor) and weight type (torch.cuda.HalfTensor) should be the "
            "same"
        ],
        accept=_types_differ,
    ),
    Rule(
        [
            r"expected (?:object of )?scalar type \w+ but (?:found|got)",
            r"Found dtype \w+ but expected",
            r"have the same (?:dtype|type as tensor)",
            r"Error: .*must be an? (?:int|float|long|half|double)\w* tensor",
            r"Error: .*must have dtype ",
            r"Expected .*(?:scalar_type|dtype)\(\) == .* to be true",
            r"Error: .*is incorrect datatype",
        ],
        [DTYPES_DIFFER],
        examples=[
            ("RuntimeError: expected scalar type Half but found Float", "autocast"),
            "RuntimeError: Found dtype Double but expected Float",
            ("RuntimeError: mat1 and mat2 must have the same dtype, but got Double", ".float()"),
            "RuntimeError: idx must be an int tensor",
            "RuntimeError: cu_seqlens_q must have dtype int32",
            "RuntimeError: Expected D.scalar_type() == at::ScalarType::Float to be true, but got",
            "RuntimeError: x is incorrect datatype, must be kHalf",
        ],
    ),
    Rule(
        [
            r"only supports? (?:torch\.)?(?:fp16|float16|half|bf16|bfloat16)\b",
            r"dtype=torch\.float32 \(supported: ",
            r"Error: .*must be in dtype of torch\.b?float16",
        ],
        [
            Cause(
                Code.DTYPE,
                "the kernel takes only 16-bit floats.",
                "Load the model in float16 or bfloat16. If a layer before it returns float32, "
                "cast the "
                "kernel's inputs with .to(torch.bfloat16).",
            )
        ],
        examples=[
            "RuntimeError: FlashAttention only support fp16 and bf16 data type",
            "dtype=torch.float32 (supported: {torch.float16, torch.bfloat16})",
            "AssertionError: Input tensors must be in dtype of torch.float16 or torch.bfloat16",
        ],
    ),
    Rule(
        [
            r"not implemented for (?:input type )?'(?:torch\.\w*\.?)?(?P<type>Half|BFloat16"
            r"|Double|Long"
            r"|Int|Bool|Byte|Char|Short|Complex\w+|Float8\w+)",
            r"Error: .*unsupported (?:ScalarType|dtype|data type):? (?P<type>[\w.]+)",
        ],
        [
            Cause(
                Code.DTYPE,
                "the operator has no kernel for {type}.",
                "Convert its inputs with .float(), outside autocast, and convert the result back. "
                "If the operator is the CPU's, check that the model is on the GPU.",
            )
        ],
        examples=[
            ("\"mish\" not implemented for 'Half'", "no kernel for Half"),
            "TypeError: Got unsupported ScalarType BFloat16",
        ],
    ),
)
