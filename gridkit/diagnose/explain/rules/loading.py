"""A binary that is there and does not load, on Linux and macOS."""

from dataclasses import replace

from gridkit.base.findings import Code
from gridkit.diagnose import causes
from gridkit.diagnose.causes import Cause, Values
from gridkit.diagnose.explain.rule import InWarnings, Rule, Says
from gridkit.diagnose.explain.rules.common import BUILD_AGAIN, REBUILD, THEN_IT_FAILS, worded
from gridkit.system.binary.demangle import demangle
from gridkit.system.binary.symbols import TORCH_SYMBOL
from gridkit.system.python.torch_fit import GET_TORCH

# macOS puts one more underscore before every name.
_SYMBOLS = [
    r"undefined symbol: (?P<symbol>[\w.$]+)",
    r"Symbol not found(?::| in flat namespace) ['(]?_(?P<symbol>[\w.$]+)",
]
_READABLE = {"readable": lambda values: demangle([values["symbol"]])[0]}
_CANNOT_OPEN = ": cannot open shared"
_FIND_IT = (
    "If there is a copy, put its folder on LD_LIBRARY_PATH: find / -name {library!q} 2>/dev/null"
)
_NO_FFMPEG = Cause(
    Code.SYSTEM_LIBRARY,
    "FFmpeg's shared libraries are missing, or of a version that the package lacks.",
    'Install a version that it names, as with: conda install -c conda-forge "ffmpeg<7"',
)
OTHER_TORCH = worded(causes.OTHER_TORCH, ("torch",), BUILD_AGAIN, torch_lacks="")


def _is_torchs(values: Values) -> bool:
    # Markdown takes the underscores of a pasted name for emphasis.
    return any(TORCH_SYMBOL.match(start + values["symbol"]) for start in ("", "_"))


RULES = (
    Rule(
        _SYMBOLS,
        [
            worded(
                causes.OTHER_TORCH,
                ("torch",),
                BUILD_AGAIN,
                torch_lacks="This torch lacks {readable}.",
            )
        ],
        examples=[
            (
                "ImportError: _C.so: undefined symbol: _ZN3c105ErrorC2ENS_14SourceLocationESs",
                "c10::Error::Error(c10::SourceLocation",
            ),
            "ImportError: dlopen(_C.so, 2): Symbol not found: __ZN3c1011CPUTensorIdEv",
        ],
        accept=_is_torchs,
        derive=_READABLE,
        in_warnings=InWarnings.CAUGHT,
    ),
    Rule(
        [
            rf"libtorch_cuda_c(?:u|pp)\.so{_CANNOT_OPEN}",
            r"compiled (?:with|for|against) a different (?:version of )?(?:Py)?Torch",
            r"PyTorch version mismatch!",
            r"referenced unknown base type \"(?:torch|c10|at)",
        ],
        [OTHER_TORCH],
        examples=[
            "ImportError: libtorch_cuda_cu.so: cannot open shared object file",
            "RuntimeError: PyTorch version mismatch! DeepSpeed ops were compiled and installed",
            'ImportError: generic_type: type "Group" referenced unknown base type "c10d::Backend"',
            "RuntimeError: the module was compiled with a different version of PyTorch",
        ],
    ),
    Rule(
        [r"PyTorch [\w.+]+ with CUDA \w+ \(you have (?![\w.]+\+cpu)"],
        [OTHER_TORCH],
        examples=[f"PyTorch 2.1.2+cu121 with CUDA 1201 (you have 2.3.1+cu121){THEN_IT_FAILS}"],
        in_warnings=InWarnings.ALWAYS,
    ),
    Rule(
        [r"undefined symbol: iJIT_"],
        [
            Cause(
                Code.PACKAGE_MISMATCH,
                "this torch from conda does not go with MKL 2024.1 or later.",
                'conda install "mkl<2024.1"',
            )
        ],
        examples=["ImportError: libtorch_cpu.so: undefined symbol: iJIT_NotifyEvent"],
    ),
    Rule(
        [
            r"version [`']?(?:GLIBCXX|CXXABI|GCC|GOMP)_[\d.]+['`]? not found",
            r"undefined symbol: (?-i:_ZN?K?St|_ZT[VIT]N?St|__cxa_)",
        ],
        [
            worded(
                causes.OLD_LIBSTDCXX,
                ("gcc",),
                version="a newer libstdc++",
                older="the one that was loaded is older than its compiler",
            )
        ],
        examples=[
            "ImportError: libstdc++.so.6: version `GLIBCXX_3.4.32' not found",
            "ImportError: _C.so: undefined symbol: "
            "_ZNSt15__exception_ptr13exception_ptr9_M_addrefEv",
        ],
        in_warnings=InWarnings.CAUGHT,
    ),
    Rule(
        [r"version [`']?(?P<version>GLIBC_[\d.]+)['`]? not found"],
        [worded(causes.OLD_GLIBC, ("libc",), BUILD_AGAIN, older="this system's glibc is older")],
        examples=[("ImportError: /lib64/libc.so.6: version `GLIBC_2.32' not found", "GLIBC_2.32")],
        in_warnings=InWarnings.CAUGHT,
    ),
    Rule(
        _SYMBOLS,
        [worded(causes.UNDEFINED_SYMBOL, symbols="{readable}")],
        examples=[
            ("ImportError: _C.so: undefined symbol: cuda_forward", "cuda_forward"),
            ("ImportError: _C.so: undefined symbol: _Z6launchN2at6TensorE", "launch(at::Tensor)"),
            "ImportError: dlopen(_C.so, 2): symbol not found in flat namespace '_omp_in_parallel'",
        ],
        derive=_READABLE,
        fallback=True,
    ),
    Rule(
        [rf"(?P<library>lib(?:torch|c10)_cuda\.so){_CANNOT_OPEN}"],
        [
            Cause(
                Code.CPU_ONLY_BUILD,
                "{library} is missing, because torch is a CPU build or was not imported first.",
                f"Import torch before the extension. If torch.version.cuda is None, {GET_TORCH}.",
                ("torch", "torch_cuda"),
            )
        ],
        examples=[
            ("ImportError: libtorch_cuda.so: cannot open shared object file", "Import torch")
        ],
        in_warnings=InWarnings.CAUGHT,
    ),
    Rule(
        [rf"(?P<library>lib(?:torch|c10|caffe2)\w*\.so){_CANNOT_OPEN}"],
        [
            Cause(
                Code.SYSTEM_LIBRARY,
                "the loader does not find {library}, which belongs to torch.",
                f"Import torch before the extension. If that does not help, {REBUILD}",
                ("torch",),
            )
        ],
        examples=[("ImportError: libc10.so: cannot open shared object file", "Import torch")],
    ),
    Rule(
        [
            rf"(?P<library>lib(?:cu(?!da\.so)|nv(?!idia-ml)|nccl|npp)[\w.-]+){_CANNOT_OPEN}",
            r"(?P<library>libcu[\w.]+) is not found or cannot be loaded",
            r"(?P<library>libcu\w+)\.so\S* not found in the system path",
            r"Failed to dlopen (?P<library>lib(?:cu(?!da\.)|nv)[\w.]+\w)",
            r"Failure finding \"(?P<library>lib[\w.]+)",
            r"Unable to load any of \{(?P<library>libcu[\w.]+)",
            r"failed to open (?P<library>libnvrtc[\w.-]+\d)",
        ],
        [
            Cause(
                Code.SYSTEM_LIBRARY,
                "the loader does not find CUDA's library {library}.",
                "If its number is not that of torch's CUDA, install the package's build for your "
                "torch, or rebuild it. Else reinstall torch, or put the library's folder on "
                "LD_LIBRARY_PATH: find / -name {library!q} 2>/dev/null",
                ("torch_cuda",),
                cure=f"If the binary is an extension's: {BUILD_AGAIN}",
            )
        ],
        examples=[
            (
                "ImportError: libcusparse.so.10.0: cannot open shared object",
                "-name libcusparse.so.10.0",
            ),
            "RuntimeError: Library libcublas.so.12 is not found or cannot be loaded",
            "ValueError: libcublas.so.*[0-9] not found in the system path",
            "RuntimeError: Failed to dlopen libcudart.so.12",
            'DynamicLibNotFoundError: Failure finding "libnvrtc.so"',
            "Unable to load any of {libcudnn_ops.so.9.1.0, libcudnn_ops.so.9}",
            "nvrtc: error: failed to open libnvrtc-builtins.so.11.8.",
        ],
        in_warnings=InWarnings.CAUGHT,
    ),
    Rule(
        [
            rf"(?P<library>(?<![^\s:'\"/])lib(?!cuda\.so|torch|c10"
            rf"|av[a-z]+\.)[^\s:/]+){_CANNOT_OPEN}",
            r"Library not loaded: \S*?(?P<library>[^\s/]+\.dylib)",
        ],
        [replace(causes.LIBRARY_MISSING, fix=f"{causes.LIBRARY_MISSING.fix} {_FIND_IT}")],
        examples=[
            ("ImportError: libGL.so.1: cannot open shared object file", "-name libGL.so.1"),
            "Library not loaded: @rpath/libomp.dylib",
        ],
    ),
    Rule(
        [
            r"CUDA Setup failed despite",
            r"Configured CUDA binary not found",
            r"Required library version not found",
            r"CUDA is not linked properly",
        ],
        [
            Cause(
                Code.SYSTEM_LIBRARY,
                "the package did not find CUDA's libraries, or has no binary for this CUDA.",
                "Upgrade it. Else put the folder of libcudart.so on LD_LIBRARY_PATH, or install a "
                "torch for a CUDA version that it supports.",
                on_windows="Upgrade it: older releases have no binary for Windows.",
            )
        ],
        examples=[
            "CUDA Setup failed despite GPU being available.",
            "ImportError: CUDA is not linked properly.",
            "CUDA SETUP: Required library version not found: libbitsandbytes_cuda128.dll",
            "RuntimeError: Configured CUDA binary not found at libbitsandbytes_cuda130.so",
        ],
        says=Says.SYMPTOM,
    ),
    Rule(
        [r"cannot allocate memory in static TLS block"],
        [
            Cause(
                Code.SYSTEM_LIBRARY,
                "a library, usually libgomp, was loaded too late for this glibc.",
                "Import its package first, or name the file from the message in LD_PRELOAD.",
            )
        ],
        examples=["ImportError: libgomp.so.1: cannot allocate memory in static TLS block"],
    ),
    Rule(
        [rf"libav[a-z]+\.so[.\d]*{_CANNOT_OPEN}"],
        [_NO_FFMPEG],
        # torchaudio tries several versions, and needs one.
        examples=["OSError: libavutil.so.58: cannot open shared object file"],
        says=Says.HINT,
    ),
    Rule(
        [
            r"Error: FFmpeg libraries are not found",
            r"Failed to in\w+ FFmpeg extension",
            r"Could not load libtorchcodec",
        ],
        [_NO_FFMPEG],
        examples=[
            "ImportError: FFmpeg libraries are not found. Please install FFmpeg.",
            "ImportError: Failed to intialize FFmpeg extension.",
            "RuntimeError: Could not load libtorchcodec. Likely causes:",
        ],
    ),
    Rule(
        [
            r"\.so[.\d]*: file too short",
            r"invalid ELF header",
            r"has an invalid wheel",
            r"ELF load command (?:address|past end)",
            r"Wheel '.*' located at .* is invalid",
        ],
        [
            Cause(
                Code.UNREADABLE,
                "a binary or a wheel is truncated or damaged.",
                "Check for a full disk, then download or build it again with --no-cache-dir.",
            )
        ],
        examples=[
            ("ImportError: /env/ops/_C.so: file too short", "again"),
            "ImportError: /env/ops/_C.so: invalid ELF header",
            "ERROR: ops has an invalid wheel, could not read 'ops.dist-info/WHEEL' file",
            "ImportError: _C.so: ELF load command address/offset not properly aligned",
            "ERROR: Wheel 'ops' located at /tmp/ops.whl is invalid.",
        ],
    ),
    Rule(
        [r"cannot enable executable stack"],
        [
            Cause(
                Code.SYSTEM_LIBRARY,
                "the library asks for an executable stack, which glibc refuses from 2.41 on.",
                "Upgrade its package, or run `patchelf --clear-execstack` on the file.",
            )
        ],
        examples=[
            "ImportError: libops.so: cannot enable executable stack as shared object requires"
        ],
    ),
    Rule(
        [r"OMP: Error #15"],
        [
            Cause(
                Code.SYSTEM_LIBRARY,
                "two packages each brought their own OpenMP library.",
                "Install torch and NumPy from one source, pip or conda, in a new environment.",
            )
        ],
        examples=["OMP: Error #15: Initializing libiomp5md.dll, but found libiomp5md.dll already"],
    ),
    Rule(
        [r"Illegal instruction(?: \(core dumped\)|$)", r"Fatal Python error: Illegal instruction"],
        [
            Cause(
                Code.PACKAGE_MISMATCH,
                "a binary uses instructions that this CPU lacks.",
                "`python -X faulthandler` names the package. Build that on this machine, or "
                "without -march=native. On a Jetson, first try OPENBLAS_CORETYPE=ARMV8.",
            )
        ],
        examples=["Illegal instruction (core dumped)", "Fatal Python error: Illegal instruction"],
        says=Says.SYMPTOM,
    ),
)
