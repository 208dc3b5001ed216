"""Triton, which torch.compile also uses. It brings its own ptxas, and needs only a C compiler."""

from dataclasses import replace

from gridkit.base.findings import Code
from gridkit.diagnose.causes import Cause, Values
from gridkit.diagnose.explain.rule import Rule, Says
from gridkit.diagnose.explain.rules.common import COPY_PYTHON_FOLDERS
from gridkit.diagnose.explain.rules.gpus import GPU_TOO_OLD
from gridkit.system.machine import releases
from gridkit.system.machine.arch import Arch

_ITS_PTXAS = "TRITON_PTXAS_PATH and TRITON_PTXAS_BLACKWELL_PATH"
_TORCHS_TRITON = (
    "Uninstall triton and pytorch-triton, and run the command that installed torch again, which "
    "brings the Triton that goes with it."
)
_TORCHS_TRITON_ON_WINDOWS = (
    "With the program's own python.exe, uninstall triton and install the triton-windows that goes "
    "with torch: 3.2 for torch 2.6, 3.3 for 2.7, 3.4 for 2.8, and so on."
)
_OTHER_TRITON = Cause(
    Code.PACKAGE_MISMATCH,
    "Triton is of another version than torch or the package that uses it was written for.",
    f"{_TORCHS_TRITON} If another package makes the call, take its release for that Triton.",
    ("torch",),
    on_windows=_TORCHS_TRITON_ON_WINDOWS,
)
_LAUNCHER = r"(?:cuda_utils|triton_)\w*\."
_FIRST_RECENT_GPU = 89


def in_triton(values: Values) -> bool:
    return "triton" in values and "nvcc_ran" not in values


def _is_tritons_ptxas(values: Values) -> bool:
    """nvcc refuses an architecture that is new to it before it starts ptxas."""
    is_recent = int(values["number"]) >= _FIRST_RECENT_GPU
    return "triton" in values or (is_recent and "nvcc_ran" not in values)


def _cuda_for_gpu(values: Values) -> str:
    arch = Arch.from_number(int(values["number"]))
    if arch not in releases.KNOWN_ARCHS:
        return "a CUDA that knows this GPU"
    return f"CUDA {releases.first_cuda_for(arch)} or later"


RULES = (
    Rule(
        [r"Value 'sm_(?P<number>[1-9]\d\d?)[af]?' is not defined for option 'gpu-name'"],
        [
            Cause(
                Code.TOOLKIT_CANNOT_TARGET,
                "the ptxas that Triton brings does not know sm_{number}.",
                f"Set {_ITS_PTXAS} to the ptxas of {{cuda}}, such as /usr/local/cuda/bin/ptxas. "
                "Or upgrade torch, which brings a newer Triton.",
                ("torch",),
            )
        ],
        examples=[
            ("ptxas fatal: Value 'sm_121a' is not defined for option 'gpu-name'", "12.9 or later"),
            ("ptxas fatal: Value 'sm_990' is not defined for option 'gpu-name'", "knows this GPU"),
        ],
        applies=_is_tritons_ptxas,
        derive={"cuda": _cuda_for_gpu},
    ),
    Rule(
        [
            r"'sm_\d+[af]?' is not a recognized processor",
            r"computeCapability not supported",
            r"Triton only support CUDA 10\.0 or higher, but got",
        ],
        [
            Cause(
                Code.TOOLKIT_CANNOT_TARGET,
                "this Triton is older than the GPU or the toolkit.",
                "Upgrade torch, and with it Triton: an RTX 50 needs torch 2.7 and Triton 3.3. "
                "Uninstall any older Triton that was installed by hand.",
                ("torch",),
                on_windows=f"An RTX 50 needs torch 2.7 or later. {_TORCHS_TRITON_ON_WINDOWS}",
            )
        ],
        examples=[
            "'sm_120' is not a recognized processor for this target (ignoring processor)",
            'Assertion `false && "computeCapability not supported"\' failed.',
            "RuntimeError: Triton only support CUDA 10.0 or higher, but got CUDA version: 13.0",
        ],
    ),
    Rule(
        [r"Cannot select: intrinsic %llvm\.nvvm\.shfl"],
        [
            Cause(
                Code.TOOLKIT_CANNOT_TARGET,
                "this Triton cannot compile for the GPU, which is newer than it, or before 7.0.",
                "For a new GPU, upgrade torch and Triton, and uninstall any older Triton. On an "
                "old one, turn off torch.compile and the program's Triton kernels.",
            )
        ],
        examples=["LLVM ERROR: Cannot select: intrinsic %llvm.nvvm.shfl.sync.bfly.i32"],
        fallback=True,
    ),
    Rule(
        [r"requires \.target sm_\d+"],
        [GPU_TOO_OLD],
        examples=["PTXASError: k.ptx, line 9; error : Feature '.bf16' requires .target sm_80"],
        applies=in_triton,
    ),
    Rule(
        [r"Unsupported \.version"],
        [
            Cause(
                Code.HOST_TOOLCHAIN,
                "Triton wrote newer PTX than the ptxas that it found reads.",
                f"Upgrade Triton. Else set {_ITS_PTXAS} to the ptxas of a newer toolkit.",
            )
        ],
        examples=["PTXASError: k.ptx, line 5; fatal : Unsupported .version 8.6; current version"],
        applies=in_triton,
    ),
    Rule(
        [r"Triton Error \[CUDA\]: device kernel image is invalid"],
        [
            Cause(
                Code.DRIVER,
                "the driver is older than the ptxas that Triton brings, or the cached kernel is "
                "for another GPU.",
                "Upgrade the driver, or set TRITON_PTXAS_PATH to the ptxas of a toolkit that the "
                "driver supports. Then delete ~/.triton/cache.",
                ("driver",),
            )
        ],
        examples=["RuntimeError: Triton Error [CUDA]: device kernel image is invalid"],
    ),
    Rule(
        [r"libcuda\.so cannot found", rf"{_LAUNCHER}\S*so: undefined symbol: cu"],
        [
            Cause(
                Code.SYSTEM_LIBRARY,
                "Triton does not find the driver's libcuda.so to link with.",
                "If nvidia-smi works, run ldconfig, or set TRITON_LIBCUDA_PATH to a folder with "
                "libcuda.so.1 and a link libcuda.so to it. Then delete ~/.triton/cache. Else "
                "install the driver, or start the container with its GPUs.",
            )
        ],
        examples=[
            "AssertionError: libcuda.so cannot found!",
            "ImportError: /h/.triton/cache/A/cuda_utils.so: undefined symbol: cuModuleGetFunction",
        ],
    ),
    Rule(
        [r"Failed to find C compiler"],
        [
            Cause(
                Code.HOST_TOOLCHAIN,
                "Triton compiles a launcher in C as the program runs, and finds no compiler.",
                "Install one where the program runs, as with `apt install build-essential`, or "
                "name it in CC.",
                on_windows="Upgrade triton-windows, which now brings a compiler. Or put MSVC's "
                "cl.exe on PATH.",
            )
        ],
        examples=["RuntimeError: Failed to find C compiler. Please specify via CC environment"],
    ),
    Rule(
        [r"DLL load failed while importing (?:cuda_utils|_*triton_launcher)"],
        [
            Cause(
                Code.BUILD_PROCESS,
                "Triton's cache holds a launcher that was built for another Python or compiler.",
                "Delete %USERPROFILE%\\.triton\\cache and %TEMP%\\torchinductor_%USERNAME%. For an "
                "embedded Python, see that `include` and `libs` are of its own version.",
            )
        ],
        examples=["ImportError: DLL load failed while importing cuda_utils: The specified module"],
    ),
    Rule(
        [r"DLL load failed while importing libtriton"],
        [
            Cause(
                Code.SYSTEM_LIBRARY,
                "Triton needs a newer Visual C++ runtime than the one that was loaded.",
                "Install the latest Visual C++ Redistributable, and copy msvcp140.dll, "
                "vcruntime140.dll and vcruntime140_1.dll from System32 over those beside "
                "python.exe.",
            )
        ],
        examples=["ImportError: DLL load failed while importing libtriton: initialization failed"],
    ),
    Rule(
        [
            r"cannot import name '\w+' from 'triton[.']",
            r"Error: module 'triton(?:\.[\w.]+)?' has no attribute",
            r"Error: No module named 'triton\.\w",
            r"Error: '(?:CompiledKernel|JITFunction|Autotuner|KernelMetadata)' object has no",
            r"TypeError: (?:Autotuner|JITFunction|ASTSource)\.\w+\(\) (?:got|takes|missing)",
        ],
        [_OTHER_TRITON],
        examples=[
            "ImportError: cannot import name 'triton_key' from 'triton.compiler.compiler'",
            "AttributeError: module 'triton.language' has no attribute 'libdevice'",
            "ModuleNotFoundError: No module named 'triton.ops'",
            "AttributeError: 'CompiledKernel' object has no attribute 'launch_enter_hook'",
            "TypeError: Autotuner.__init__() takes 7 positional arguments but 9 were given",
        ],
    ),
    Rule(
        [r"Cannot find a working triton installation", r"Error: No module named 'triton'"],
        [
            Cause(
                Code.EXTENSION_MISSING,
                "Triton is not installed, or too old for this torch.",
                f"{_TORCHS_TRITON} Or turn off torch.compile and the program's Triton kernels.",
                on_windows=f"torch brings no Triton on Windows. {_TORCHS_TRITON_ON_WINDOWS}",
            )
        ],
        examples=[
            "RuntimeError: Cannot find a working triton installation.",
            ("C:\\Users\\a\\t.py\nModuleNotFoundError: No module named 'triton'", "triton-windows"),
        ],
        harmless=[
            "A matching Triton is not available, some optimizations will not be enabled\n"
            "ModuleNotFoundError: No module named 'triton'"
        ],
        applies=lambda values: "triton_is_optional" not in values,
        says=Says.SYMPTOM,
    ),
    Rule(
        [rf"Command '\['[^']*(?:mingw|msys|cygwin).*{_LAUNCHER}"],
        [
            Cause(
                Code.HOST_TOOLCHAIN,
                "Triton took MinGW's compiler for its launcher, and that failed.",
                "Upgrade triton-windows and unset CC, or set CC to MSVC's cl.",
            )
        ],
        examples=[r"Command '['C:\\msys64\\gcc.EXE', '-o', 'cuda_utils.pyd']' returned non-zero"],
        says=Says.SYMPTOM,
    ),
    Rule(
        # A long command is cut into rows, so only its start can be relied on.
        [r"Command '\[.*(?:cuda_utils|triton_launcher|[/\\]main)\.c', '[-/](?:O\d|LD|nologo)"],
        [
            Cause(
                Code.SOURCE_OR_HEADERS,
                "the C compiler failed on Triton's launcher. Most often Python's headers are "
                "missing, and else libcuda.so.",
                "Install python3-dev for this version of Python, and gcc. If the compiler says "
                "that it cannot find -lcuda, set LIBRARY_PATH=$CUDA_HOME/lib64/stubs. To see what "
                "it says, read the lines above the traceback.",
                on_windows=COPY_PYTHON_FOLDERS,
            )
        ],
        examples=["CalledProcessError: Command '['/usr/bin/gcc', '/tmp/t/main.c', '-O3', '-lcuda'"],
        says=Says.SYMPTOM,
    ),
    Rule(
        [r"triton\S*\.CompilationError", r"PassManager::run failed"],
        [
            replace(
                _OTHER_TRITON,
                message="Triton does not compile this kernel. Probably it was written for another "
                "version of Triton, or for a newer GPU.",
            )
        ],
        examples=[
            "triton.compiler.errors.CompilationError: at 11:4:",
            "RuntimeError: PassManager::run failed",
        ],
        says=Says.GUESS,
    ),
    Rule(
        [r"mma -> mma layout conversion"],
        [GPU_TOO_OLD],
        examples=['Assertion `!(src && dst) && "Unexpected mma -> mma layout conversion"\' failed'],
    ),
    Rule(
        [r"mlir::.*Assertion `", r"Failed to emit LLVM IR", r"Internal Triton PTX codegen error"],
        [
            replace(
                _OTHER_TRITON,
                message="Triton's own compiler failed on this kernel.",
                fix="Try the Triton that the project names, or the next or previous release of "
                "torch with its own. On a GPU before the RTX 30 series, use float16.",
                on_windows="",
            )
        ],
        examples=[
            "Layout.cpp:562: mlir::triton::LinearLayout f(): Assertion `size == n' failed.",
            "Failed to emit LLVM IR",
            "PTXASError: PTXAS error: Internal Triton PTX codegen error",
        ],
        says=Says.SYMPTOM,
    ),
    Rule(
        [r"Error: Cannot find (?P<tool>ptxas|cuobjdump|nvdisasm)", r"'/sbin/(?P<tool>ldconfig)'"],
        [
            Cause(
                Code.HOST_TOOLCHAIN,
                "Triton cannot run {tool}.",
                "Reinstall Triton, or name the toolkit's ptxas in TRITON_PTXAS_PATH. With "
                "TRITON_LIBCUDA_PATH set to the folder of libcuda.so.1, it needs no ldconfig.",
            )
        ],
        examples=[
            "RuntimeError: Cannot find ptxas",
            "FileNotFoundError: [Errno 2] No such file or directory: '/sbin/ldconfig'",
        ],
    ),
)
