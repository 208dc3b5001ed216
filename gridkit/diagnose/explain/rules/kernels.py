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


def _types_differ(values: Values) -> bool:
    """The same message also reports a tensor on the wrong device."""
    return values["one"].replace("cuda.", "") != values["other"].replace("cuda.", "")


RULES = (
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
    Rule(
        [r"too many resources requested for launch", r"LAUNCH_?OUT_?OF_?RESOURCES"],
        [
            Cause(
                Code.LAUNCH_FAILED,
                "a kernel's block has more threads than this GPU has registers for.",
                "Lower the threads for each block in the source, as from 1024 to 512, and rebuild. "
                "Double precision needs more registers than float.",
            )
        ],
        examples=[
            "error in col2im_cuda: too many resources requested for launch",
            "cudaErrorLaunchOutOfResources",
        ],
    ),
    Rule(
        [r"invalid configuration argument"],
        [
            Cause(
                Code.LAUNCH_FAILED,
                "a kernel was launched with no blocks, or with more than the GPU allows.",
                f"{_FIND_THE_OPERATOR}. See that its input is not empty, and try a smaller batch: "
                "a grid's second and third sizes end at 65535.",
            )
        ],
        examples=["RuntimeError: CUDA error: invalid configuration argument"],
    ),
)
