"""Code for the wrong GPUs: asked for at the build, or lacking at the launch."""

from gridkit.base.findings import Code
from gridkit.diagnose.causes import Cause, Values
from gridkit.diagnose.explain.rule import InWarnings, Rule
from gridkit.diagnose.explain.rules.common import (
    BUILD_AGAIN,
    CUDAS,
    GET_TORCH_ON_WINDOWS,
    INSTALL,
    REBUILD,
    TORCH_FOR_GPUS,
    WITHOUT_A_GPU,
)
from gridkit.system.machine import releases
from gridkit.system.machine.arch import Arch
from gridkit.system.machine.releases import Version, same_runtime
from gridkit.system.python.torch_fit import GET_TORCH

_OVERRULES = f"{INSTALL} builds for your GPUs, even where setup.py fixes the architectures."
_CURE_THE_BINARY = f"If the binary is an extension's: {BUILD_AGAIN}"
_FOR_THIS_GPU = (
    f"`gridkit doctor` on the GPU's machine names the binary. It may be torch's. {TORCH_FOR_GPUS} "
    'For an extension, set TORCH_CUDA_ARCH_LIST="$(gridkit arch)" with every kind of GPU that it '
    "must run on, correct any list or -gencode flags in its setup.py, and see that nvcc is recent "
    f"enough for the GPU. Then {REBUILD}"
)
_SET_LIST_ON_WINDOWS = (
    "Set TORCH_CUDA_ARCH_LIST to what `nvidia-smi --query-gpu=compute_cap --format=csv` prints"
)
_FOR_THIS_GPU_ON_WINDOWS = (
    f"If torch.ones(1).cuda() + 1 fails too, torch lacks the code. {GET_TORCH_ON_WINDOWS} "
    f"Else it is the extension. {_SET_LIST_ON_WINDOWS}, correct any list in its setup.py, {REBUILD}"
)
_FIRST_WHEEL_FOR_12 = 128  # As in +cu128.
_BYTES_IN = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40, "P": 2**50, "E": 2**60}


def _from_extension_build(values: Values) -> bool:
    """Any program can raise this. Without a traceback, there is nothing to say otherwise."""
    return "extension_build" in values or "traceback" not in values


def _toolkit_advice(values: Values) -> str:
    return releases.advice_for(Arch.from_number(int(values["number"]), values["suffix"]))


def _runtimes_differ(values: Values) -> int:
    if "nvcc" not in values or "torch_cuda" not in values:
        return 0
    nvcc, torch_cuda = Version.parse(values["nvcc"]), Version.parse(values["torch_cuda"])
    return -1 if same_runtime(nvcc, torch_cuda) else 1


def _torch_lacks_code(values: Values) -> bool:
    """torch also warns of a GPU such as 12.1, although it runs the cubins for 12.0."""
    if "capability" not in values:
        return True
    gpu = Version.parse(values["capability"])
    if "newest_capability" in values:
        return gpu.major != Version.parse(values["newest_capability"]).major
    return not (gpu.major == 12 and int(values.get("cuda", 0)) >= _FIRST_WHEEL_FOR_12)


def _beyond_any_gpu(values: Values) -> bool:
    size = float(values["size"]) * _BYTES_IN[values["unit"].upper()]
    return size >= _BYTES_IN["T"]


_ARCH = r"'(?:compute|sm)_(?P<number>[1-9]\d\d?)(?P<suffix>[af]?)'"

BUILDING = (
    Rule(
        [
            r"Un(?:known|supported) CUDA arch \((?P<entry>[^){}]*)\)",
            r"Unknown CUDA Architecture Name (?P<entry>\S+) in",
        ],
        [
            Cause(
                Code.ARCH_REQUEST,
                "the builder does not know the entry {entry!r}. It comes from "
                "TORCH_CUDA_ARCH_LIST, set in the shell, by conda or in setup.py, or else from a "
                "GPU newer than this torch.",
                'unset TORCH_CUDA_ARCH_LIST && export TORCH_CUDA_ARCH_LIST="$(gridkit arch)". If '
                "that is your GPU's own number, upgrade torch, or name an older one with +PTX.",
                ("torch",),
                cure=_OVERRULES,
                on_windows=f"{_SET_LIST_ON_WINDOWS}, without quotes. If that is the entry, upgrade "
                "torch, or name an older one with +PTX.",
            )
        ],
        examples=[
            ("ValueError: Unknown CUDA arch (10.1) or GPU not supported", "'10.1'"),
            "Unknown CUDA Architecture Name 9.0a in CUDA_SELECT_NVCC_ARCH_FLAGS",
        ],
    ),
    Rule(
        [r"IndexError: list index out of range", r"arch_list\[-1\] \+="],
        [
            Cause(
                Code.ARCH_REQUEST,
                "torch's builder raises this when it sees no GPU and has no list of architectures.",
                'export TORCH_CUDA_ARCH_LIST="$(gridkit arch)", which gives a portable list where '
                "there is no GPU. The result is untested until it has run on one.",
                cure=WITHOUT_A_GPU,
                on_windows=f"{_SET_LIST_ON_WINDOWS}.",
            )
        ],
        examples=[("IndexError: list index out of range", "untested"), "arch_list[-1] += '+PTX'"],
        harmless=['File "train.py", line 3, in <module>\nIndexError: list index out of range'],
        applies=_from_extension_build,
    ),
    Rule(
        [
            r"(?:Unknown|Cannot determine|No) (?:target )?compute capability",
            r"Unsupported gpu architecture '(?:compute_(?:\D[^']*)?|native)?'",
            r"CUDA_ARCHITECTURES (?:is empty|must be non-empty|is set to .native., but no)",
            r"No supported CUDA architectures found",
            r"Option '--generate-code arch=[^']*', missing code",
            r"(?:Error|Exception): .*(?:detect|determine|infer).*(?:CUDA|GPU|SM) architecture",
            r"Failed to detect a default CUDA architecture",
            r"No GPUs found.*(?:ARCH|GPU architecture)",
            r"(?:Error|Exception): .*\b(?:set|specify|provide)\b.*\w_CUDA_ARCH",
        ],
        [
            Cause(
                Code.ARCH_REQUEST,
                "the build has no valid list of architectures, and found no GPU to ask.",
                "Name your GPU's capability, such as TORCH_CUDA_ARCH_LIST=8.6, or CUDAARCHS=86 for "
                "CMake, or in the variable that the message names.",
                cure=WITHOUT_A_GPU,
            )
        ],
        examples=[
            "OSError: Unknown compute capability. Specify the target compute capabilities in the",
            "nvcc fatal   : Unsupported gpu architecture 'compute_'",
            'CUDA_ARCHITECTURES is empty for target "ops".',
            "RuntimeError: No supported CUDA architectures found",
            "nvcc fatal   : Option '--generate-code arch=compute_', missing code",
            "RuntimeError: could not detect the GPU architecture",
            "Failed to detect a default CUDA architecture.",
            ("ValueError: no GPU. Please set OPS_CUDA_ARCH_LIST", "own for the list: OPS_CUDA"),
            "RuntimeError: No GPUs found. Please specify the target GPU architectures",
        ],
    ),
    Rule(
        [r"Unsupported gpu architecture '(?P<kind>compute|sm)_(?P<major>\d+)\.(?P<minor>\d)"],
        [
            Cause(
                Code.ARCH_REQUEST,
                "nvcc writes an architecture without its dot.",
                "Write {kind}_{major}{minor}, or {major}{minor} in a variable that ends up there.",
            )
        ],
        examples=[("nvcc fatal   : Unsupported gpu architecture 'sm_8.6'", "sm_86")],
    ),
    Rule(
        [rf"Unsupported gpu architecture {_ARCH}", rf"Value {_ARCH} is not defined for option"],
        [
            Cause(
                Code.TOOLKIT_CANNOT_TARGET,
                "this nvcc cannot build for sm_{number}{suffix}.",
                "{advice} `nvcc --list-gpu-code` shows what it can build.",
                ("nvcc",),
                cure=_OVERRULES,
            )
        ],
        examples=[
            (
                "nvcc fatal : Unsupported gpu architecture 'compute_89'",
                "11.8 or later, or build for 8.6",
            ),
            ("nvcc fatal: Unsupported gpu architecture 'compute_70'", "CUDA 12.9 or older"),
            ("nvcc fatal : Value 'sm_90a' is not defined for option 'gpu-architecture'", "12.0 or"),
            ("ptxas fatal : Value 'sm_30' is not defined for option 'gpu-name'", "off the list"),
        ],
        derive={"advice": _toolkit_advice},
    ),
    Rule(
        [
            r"not supported on \.target 'sm_(?:9|1\d)\d'",
            r"Arch conditional MMA instruction used without targeting",
        ],
        [
            Cause(
                Code.ARCH_REQUEST,
                "the source uses an instruction that only a target with the suffix a has.",
                "Build for your GPU alone and with that suffix, as in TORCH_CUDA_ARCH_LIST=9.0a, "
                "or CUDAARCHS=90a for CMake.",
            )
        ],
        examples=[
            "ptxas k.ptx, line 5; error : Instruction 'wgmma' not supported on .target 'sm_90'",
            "ERROR : Arch conditional MMA instruction used without targeting appropriate compute",
        ],
    ),
    Rule(
        [r"requires \.target sm_(?P<number>\d+)"],
        [
            Cause(
                Code.ARCH_REQUEST,
                "the list has an architecture that lacks an instruction which the source uses.",
                "Take everything before sm_{number} off TORCH_CUDA_ARCH_LIST and setup.py's flags, "
                "or better, leave only your GPU. If that is too old, it cannot run this kernel.",
                cure=_OVERRULES,
            )
        ],
        examples=[
            (
                "k.ptx, line 3; error   : Feature 'cp.async' requires .target sm_80 or higher",
                "before sm_80",
            )
        ],
    ),
    Rule(
        [
            r"no instance of overloaded function \"atomicAdd\"",
            r"identifier \"__(?-i:h(?:add|sub|mul|fma|div|neg|max|min|gt|lt)2?|dp4a|ldg|nanosleep"
            r"|match_any_sync|reduce_\w+_sync|\w*bfloat16\w*)\" is undefined",
            r"not supported on \.target 'sm_",
            r"error.*static assert.*__CUDA_ARCH__",
            r"only supported for sm_\d+ and up",
        ],
        [
            Cause(
                Code.ARCH_REQUEST,
                "the source uses a function that one of the architectures in the list lacks. "
                "atomicAdd on double or half2 needs 6.0, on half 7.0, and bfloat16 needs 8.0.",
                "Set TORCH_CUDA_ARCH_LIST to your GPU alone, and take other -gencode flags out of "
                "setup.py. If the GPU itself is too old, the source needs a fallback.",
                cure=_OVERRULES,
            )
        ],
        examples=[
            'k.cu(327): error: no instance of overloaded function "atomicAdd" matches',
            'k.cu(9): error: identifier "__hfma2" is undefined',
            "ptxas k.ptx, line 5; error : Instruction 'mma' not supported on .target 'sm_61'",
            'k.h(9): error: static assertion failed with "860 must bound __CUDA_ARCH__=520"',
            '#error "CUDA synchronization primitives are only supported for sm_70 and up."',
        ],
    ),
)

RUNNING = (
    Rule(
        [
            r"no kernel image (?:is )?available",
            r"cudaErrorNoKernelImageForDevice",
            r"Error:? named symbol not found",
            r"CUDA_ERROR_NO_BINARY_FOR_GPU",
            r"THCudaCheck FAIL.*error=48\b",
            r"cuda (?:execution failed with )?error:? \(?209\b",
            r"was built for sm\d+",
            r"(?:not find|no) compatible .* for compute capability",
            r"has no device code compatible with CUDA arch",
            r"Error: .*not compiled for (?:this GPU|your GPU|sm_?\d|.*(?:capability|architecture))",
        ],
        [
            Cause(
                Code.ARCH_MISSING,
                "a binary has no code that this GPU can run.",
                _FOR_THIS_GPU,
                ("torch",),
                cure=_CURE_THE_BINARY,
                on_windows=_FOR_THIS_GPU_ON_WINDOWS,
            )
        ],
        examples=[
            ("RuntimeError: CUDA error: no kernel image is available for exec", "gridkit arch"),
            ('"RuntimeError: CUDA error: no kernel image is available\\n",', "doctor"),
            ("C:\\Users\\a\\t.py: cudaErrorNoKernelImageForDevice", "compute_cap"),
            "Error named symbol not found at line 57 in file ops.cu",
            "cuModuleLoad: CUDA_ERROR_NO_BINARY_FOR_GPU",
            "THCudaCheck FAIL file=roi.cu line=140 error=48 : unrecognized error code",
            "cuda execution failed with error 209",
            "RuntimeError: the kernels were not compiled for sm_120",
            "OSError: Could not find compatible ops extension for compute capability 70.",
            "FATAL: kernel `fmha_f16` is for sm80-sm100, but was built for sm50",
            "ERROR: CUDA kernel mul_mat has no device code compatible with CUDA arch 610",
        ],
        harmless=['TORCH_CHECK(ok, "no kernel image is available");'],
    ),
    Rule(
        [
            r"is not compatible with (?:the current|this) PyTorch",
            r"with CUDA capability sm_\d+ is not compatible",
            r"cuda capabilit\w+ supported by this (?:version of PyTorch|library)",
            r"PyTorch no longer supports this GPU",
            r"torch==\S+?(?:\+cu(?P<cuda>\d+))? does not include kernels for this GPU",
        ],
        [
            Cause(
                Code.ARCH_MISSING,
                "torch itself has no code for this GPU.",
                f"Before rebuilding any extension, {GET_TORCH}. {TORCH_FOR_GPUS}",
                ("torch", "torch_cuda"),
                on_windows=GET_TORCH_ON_WINDOWS,
            )
        ],
        examples=[
            "UserWarning: RTX 5080 with CUDA capability sm_120 is not compatible with this PyTorch",
            (
                "Minimum and Maximum cuda capability supported by this version of PyTorch is",
                "itself",
            ),
            "PyTorch no longer supports this GPU because it is too old.",
            "Your installed torch==2.13.0+cu126 does not include kernels for this GPU.",
        ],
        harmless=[
            "Found GPU0 NVIDIA GB10 which is of cuda capability 12.1. Minimum and Maximum cuda "
            "capability supported by this version of PyTorch is (8.0) - (12.0)",
            "Found GPU0 NVIDIA GB10 which is of compute capability (CC) 12.1.\n"
            "Your installed torch==2.13.0+cu130 does not include kernels for this GPU.",
        ],
        applies=_torch_lacks_code,
        in_warnings=InWarnings.ERROR,
    ),
    Rule(
        [
            r"invalid device (?:function|symbol)",
            r"cudaErrorInvalidDeviceFunction",
            r"cuda error:? \(?98\b",
        ],
        [
            Cause(
                Code.ARCH_MISSING,
                "this message has two causes. One is a binary without code for this GPU. It is "
                "this one if `gridkit doctor` finds no cubin or PTX for the GPU in the extension.",
                _FOR_THIS_GPU,
                cure=_CURE_THE_BINARY,
                on_windows=_FOR_THIS_GPU_ON_WINDOWS,
            ),
            Cause(
                Code.CUDA_VERSION_MISMATCH,
                "this message has two causes. One is an extension built by another CUDA than "
                "torch's. It is this one if `nvcc --version` and torch.version.cuda differ, and "
                "then no architecture list helps.",
                f"Point CUDA_HOME at a toolkit of torch's CUDA version, {REBUILD}",
                CUDAS,
                _runtimes_differ,
                cure=BUILD_AGAIN,
            ),
        ],
        examples=[
            ("Error in gridding_cuda_forward: invalid device function", "two causes"),
            "parallel_for failed: cudaErrorInvalidDeviceFunction",
            "RuntimeError: CUDA error 98",
        ],
    ),
    Rule(
        [r"to allocate (?:more than )?(?P<size>\d{1,20}(?:\.\d+)?) (?P<unit>[KMGTPE])i?B"],
        [
            Cause(
                Code.ARCH_MISSING,
                "a size of {size} {unit}iB is usually the unwritten result of a kernel that did "
                "not run, for lack of code for this GPU. Otherwise a shape in the program is "
                "wrong.",
                f"Remove old wheels of the extension too. {_FOR_THIS_GPU}",
                on_windows=_FOR_THIS_GPU_ON_WINDOWS,
            )
        ],
        examples=[("CUDA out of memory, trying to allocate 133792483MiB", "old wheels")],
        harmless=["torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 GiB"],
        accept=_beyond_any_gpu,
    ),
    Rule(
        [r"launch blocks must be positive"],
        [
            Cause(
                Code.ARCH_MISSING,
                "a count is 0, because an earlier kernel did not run on this GPU or the input is "
                "empty.",
                "Check that the input has rows. Then install a build that covers the GPU: "
                f"{_FOR_THIS_GPU}",
            )
        ],
        examples=[("N > 0 assert faild. CUDA kernel launch blocks must be positive", "empty")],
    ),
    Rule(
        [
            r"compiled with an unsupported toolchain",
            r"ERROR_?UNSUPPORTED_?PTX_?VERSION",
            r"a PTX JIT compilation failed",
            r"cuda (?:execution failed with )?error:? \(?222\b",
        ],
        [
            Cause(
                Code.PTX_TOO_NEW,
                "only PTX fits this GPU, and it is from a newer CUDA than the driver reads.",
                "Upgrade the driver, build a cubin for the GPU, or build with the driver's CUDA "
                "version. `gridkit doctor` reads the PTX version, which torch.version.cuda does "
                "not tell.",
                ("nvcc", "driver"),
            )
        ],
        examples=[
            ("CUDA error: the provided PTX was compiled with an unsupported toolchain.", "cubin"),
            "[CUDA_ERROR_UNSUPPORTED_PTX_VERSION] Call to cuLinkAddData",
            "RuntimeError: CUDA error: a PTX JIT compilation failed",
            "CUDA error 222 at ggml-cuda.cu:100",
        ],
    ),
)
