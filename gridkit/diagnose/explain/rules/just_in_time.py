"""Compilers besides Triton that run inside the program: NVRTC, Numba's, Inductor's, DeepSpeed's."""

from gridkit.base.findings import Code
from gridkit.diagnose.causes import Cause
from gridkit.diagnose.explain.rule import Rule, Says
from gridkit.diagnose.explain.rules.common import CUDAS

RULES = (
    Rule(
        [
            r"invalid value for --gpu-architecture",
            r"libnvvm : error: -arch=compute_\d+ is an unsupp",
        ],
        [
            Cause(
                Code.TOOLKIT_CANNOT_TARGET,
                "the NVRTC or NVVM library that compiles at run time does not know this GPU.",
                "It comes with the package that compiles, and not with nvcc. Install the build of "
                "torch, CuPy or Numba for a CUDA that supports the GPU: 11.8 or later for an RTX "
                "40, and 12.8 for an RTX 50.",
                ("torch", "torch_cuda"),
            )
        ],
        examples=[
            "nvrtc: error: invalid value for --gpu-architecture (-arch)",
            "libnvvm : error: -arch=compute_89 is an unsupported option",
        ],
    ),
    Rule(
        [r"\[(?:222|218)\] Call to cuLink", r"ptx input, line \d+; fatal : Unsupported \.version"],
        [
            Cause(
                Code.PTX_TOO_NEW,
                "the toolkit that compiles at run time is newer than the driver, which cannot "
                "read its PTX.",
                "Upgrade the driver, or install the toolkit of the CUDA version that nvidia-smi "
                "prints. Numba takes conda's toolkit first, and then that in CUDA_HOME.",
                ("nvcc", "driver"),
            )
        ],
        examples=[
            "CudaAPIError: [222] Call to cuLinkAddData results in UNKNOWN_CUDA_ERROR",
            "ptxas application ptx input, line 9; fatal   : Unsupported .version 7.3",
        ],
    ),
    Rule(
        [
            r"libNVVM cannot be found",
            r"(?:find module '|open |: lib)nvvm\.(?:dll|so)",
            r"(?:Missing|Cannot find) libdevice",
        ],
        [
            Cause(
                Code.SYSTEM_LIBRARY,
                "Numba does not find NVVM, a part of the toolkit that torch's wheels lack.",
                "Point CUDA_HOME at a whole toolkit that is no newer than the driver. In conda: "
                "conda install -c conda-forge cuda-nvcc cuda-nvrtc",
            )
        ],
        examples=[
            "NvvmSupportError: libNVVM cannot be found. Do `conda install cudatoolkit`:",
            "OSError: libnvvm.so: cannot open shared object file",
            "RuntimeError: Missing libdevice file",
        ],
    ),
    Rule(
        [r"nvrtc: error: failed to (?:load builtins|open nvrtc-builtins)"],
        [
            Cause(
                Code.SYSTEM_LIBRARY,
                "NVRTC does not find its library nvrtc-builtins.",
                "Put the folder that has it, in NVRTC's own version, on LD_LIBRARY_PATH.",
                on_windows="Put the folder that has it, in NVRTC's own version, on PATH.",
            )
        ],
        examples=["CompileException: nvrtc: error: failed to load builtins"],
    ),
    Rule(
        [r"may need newer version of nvJitLink", r"nvJitLinkError: ERROR_\w*(?:PTX|NVVM|INTERNAL)"],
        [
            Cause(
                Code.CUDA_VERSION_MISMATCH,
                "nvJitLink is older than the library that compiled the kernel.",
                "Install NVVM, NVRTC and nvJitLink of one CUDA version, that of torch. `pip list` "
                "shows them as nvidia-*.",
                CUDAS,
            )
        ],
        examples=[
            "ERROR 4 in nvvmAddNVVMContainerToProgram, may need newer version of nvJitLink library",
            "nvJitLinkError: ERROR_PTX_COMPILE (4)",
        ],
    ),
    Rule(
        [r"NvvmError: Failed to (?:verify|compile)", r"NvvmSupportError: No supported GPU"],
        [
            Cause(
                Code.PACKAGE_MISMATCH,
                "this Numba does not go with the toolkit that it found.",
                "Upgrade numba, or point CUDA_HOME at a toolkit of its time.",
            )
        ],
        examples=[
            "numba.cuda.cudadrv.error.NvvmError: Failed to verify",
            "NvvmSupportError: No supported GPU compute capabilities found.",
        ],
        says=Says.SYMPTOM,
    ),
    Rule(
        [r"CuPy is not correctly installed", r"Error: Failed to import CuPy"],
        [
            Cause(
                Code.CUDA_VERSION_MISMATCH,
                "CuPy does not load. Most often its wheel is for another CUDA.",
                "Uninstall every cupy package, and install the one for your toolkit's major "
                "version, such as cupy-cuda12x.",
            )
        ],
        examples=[
            "ImportError: CuPy is not correctly installed.",
            "ImportError: Failed to import CuPy",
        ],
        says=Says.SYMPTOM,
    ),
    Rule(
        [r"Unable to (?:JIT load|pre-compile) (?:the )?async_io"],
        [
            Cause(
                Code.SYSTEM_LIBRARY,
                "DeepSpeed's async_io needs libaio, with its header.",
                "Run `apt install libaio-dev`. To install without it, set DS_BUILD_AIO=0.",
            )
        ],
        examples=[
            "RuntimeError: Unable to JIT load the async_io op due to it not being compatible"
        ],
    ),
    Rule(
        [r"Unable to (?:JIT load the|pre-compile) (?!ops\b)(?P<op>\w+)"],
        [
            Cause(
                Code.EXTENSION_MISSING,
                "DeepSpeed cannot build its operator {op} here.",
                "`ds_report` says what it lacks: evoformer_attn, for one, needs a checkout of "
                "CUTLASS in CUTLASS_PATH. Else turn off the feature that uses it, or install with "
                "its variable DS_BUILD_... set to 0.",
            )
        ],
        examples=[("AssertionError: Unable to pre-compile sparse_attn", "sparse_attn")],
        says=Says.SYMPTOM,
    ),
    Rule(
        [r"object has no attribute 'ds_opt_\w+'"],
        [
            Cause(
                Code.EXTENSION_MISSING,
                "DeepSpeed did not build its optimizer. This line only follows from that.",
                "Read the first error above it. Most often nvcc is missing, or of another CUDA "
                "than torch: point CUDA_HOME at a toolkit of the version in torch.version.cuda.",
                CUDAS,
            )
        ],
        examples=["AttributeError: 'DeepSpeedCPUAdam' object has no attribute 'ds_opt_adam'"],
        says=Says.SYMPTOM,
    ),
    Rule(
        [r"NVRTC_ERROR_COMPILATION", r"CppCompileError: C\+\+ compile error"],
        [
            Cause(
                Code.SOURCE_OR_HEADERS,
                "code that the program generated does not compile. The log lacks the compiler's "
                "own message.",
                "Explain the whole output, where that message follows. Upgrading the package that "
                "generates the code, or the compiler, often helps.",
            )
        ],
        examples=["NVRTCError: NVRTC_ERROR_COMPILATION (6)", "CppCompileError: C++ compile error"],
        says=Says.SYMPTOM,
    ),
)
