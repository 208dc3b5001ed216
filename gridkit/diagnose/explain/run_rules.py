"""Failures while importing an extension or running it."""

from gridkit.diagnose.explain.rule import Cause, Values, rule
from gridkit.errors import Code
from gridkit.toolchain.demangle import demangle
from gridkit.toolchain.driver import DRIVER_ERRORS
from gridkit.toolchain.releases import Version, same_runtime
from gridkit.toolchain.symbols import TORCH_SYMBOL
from gridkit.toolchain.torch_fit import GET_TORCH

REBUILD = "delete its build folder and run: pip install --no-build-isolation --no-cache-dir ."
INSTALL = "`gridkit install <its source>`"
BUILD_AGAIN = f"Run {INSTALL}, or `gridkit rebuild NAME` if it came that way."
WITHOUT_A_GPU = f"{INSTALL} builds without a GPU."
_CURE_THE_BINARY = f"If the binary is an extension's: {BUILD_AGAIN}"
_FOR_THIS_GPU = (
    "`gridkit doctor` on the GPU's machine names the binary. Set "
    f'TORCH_CUDA_ARCH_LIST="$(gridkit arch)", with every kind of GPU that it must run on, {REBUILD}'
)
_CUDAS = ("nvcc", "torch", "torch_cuda")
_BYTES_IN = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40, "P": 2**50, "E": 2**60}


def in_package_build(values: Values) -> bool:
    return "package_build" in values


def _runtimes_differ(values: Values) -> int:
    if "nvcc" not in values or "torch_cuda" not in values:
        return 0
    nvcc, torch_cuda = Version.parse(values["nvcc"]), Version.parse(values["torch_cuda"])
    return -1 if same_runtime(nvcc, torch_cuda) else 1


def _beyond_any_gpu(values: Values) -> bool:
    size = float(values["size"]) * _BYTES_IN[values["unit"].upper()]
    return size >= _BYTES_IN["T"]


def _types_differ(values: Values) -> bool:
    """The same message also reports a tensor on the wrong device."""
    return values["one"].replace("cuda.", "") != values["other"].replace("cuda.", "")


def _driver(number: int, extra: str = "") -> Cause:
    meaning, fix = DRIVER_ERRORS[number]
    return Cause(Code.DRIVER, f"{meaning}.", f"{fix}{extra}", ("driver",))


def _is_torchs(values: Values) -> bool:
    return bool(TORCH_SYMBOL.match(values["symbol"]))


_READABLE = {"readable": lambda values: demangle([values["symbol"]])[0]}
_WHICH_LIBCUDA = " `gridkit doctor` shows which libcuda is loaded."
_SYMBOL = r"undefined symbol: (?P<symbol>[\w.$]+)"
_DTYPE = Cause(
    Code.DTYPE,
    "two tensors that meet in one operator have different dtypes.",
    "Convert the input to the dtype that the weights or the message ask for: .long() for "
    "indices. Double usually comes from NumPy or a transform: use "
    ".float(). Float in a half model comes from a layer that ignores autocast, often only in eval.",
)

RULES = (
    rule(
        "no kernel image|nokernelimage|no_binary_for_gpu",
        r"no kernel image is available|cudaErrorNoKernelImageForDevice"
        r"|CUDA_ERROR_NO_BINARY_FOR_GPU",
        Cause(
            Code.ARCH_MISSING,
            "a binary has no code that this GPU can run.",
            _FOR_THIS_GPU,
            ("torch",),
            cure=_CURE_THE_BINARY,
        ),
    ),
    rule(
        "with cuda capability",
        r"with CUDA capability sm_(?P<number>\d+) is not compatible",
        Cause(
            Code.ARCH_MISSING,
            "torch itself has no code for this GPU, which is sm_{number}.",
            f"Before rebuilding any extension, {GET_TORCH}.",
            ("torch", "torch_cuda"),
        ),
        in_warnings=True,
    ),
    rule(
        "invalid device function|invaliddevicefunction",
        r"invalid device function|cudaErrorInvalidDeviceFunction",
        Cause(
            Code.ARCH_MISSING,
            "this message has two causes. One is a binary without code for this GPU. It is this "
            "one if `gridkit doctor` finds no cubin or PTX for the GPU in the extension.",
            _FOR_THIS_GPU,
            cure=_CURE_THE_BINARY,
        ),
        Cause(
            Code.CUDA_VERSION_MISMATCH,
            "this message has two causes. One is an extension built by another CUDA than torch's. "
            "It is this one if `nvcc --version` and torch.version.cuda differ, and then no "
            "architecture list helps.",
            f"Point CUDA_HOME at a toolkit of torch's CUDA version, {REBUILD}",
            _CUDAS,
            _runtimes_differ,
            cure=BUILD_AGAIN,
        ),
    ),
    rule(
        " to allocate ",
        r"(?:tried|trying) to allocate (?:more than )?(?P<size>\d{1,20}(?:\.\d+)?) "
        r"?(?P<unit>[KMGTPE])i?B",
        Cause(
            Code.ARCH_MISSING,
            "a size of {size} {unit}iB is usually the unwritten result of a kernel that did not "
            "run, for lack of code for this GPU. Otherwise a shape in the program is wrong.",
            f"Remove old wheels of the extension too. {_FOR_THIS_GPU}",
        ),
        accept=_beyond_any_gpu,
    ),
    rule(
        "blocks must be positive",
        r"launch blocks must be positive",
        Cause(
            Code.ARCH_MISSING,
            "a count is 0, because an earlier kernel did not run on this GPU or the input is "
            "empty.",
            f"Check that the input has rows. Then install a build that covers the GPU: "
            f"{_FOR_THIS_GPU}",
        ),
    ),
    rule(
        "unsupported toolchain|unsupported_ptx_version|unsupportedptxversion",
        r"PTX was compiled with an unsupported toolchain|UNSUPPORTED_?PTX_?VERSION",
        Cause(
            Code.PTX_TOO_NEW,
            "only PTX fits this GPU, and it is from a newer CUDA than the driver reads.",
            "Build a cubin for the GPU, build with the driver's CUDA version, or upgrade the "
            "driver. `gridkit doctor` reads the PTX version, which torch.version.cuda does not "
            "tell.",
            ("nvcc", "driver"),
        ),
    ),
    rule(
        "torch not compiled with",
        r"Torch not compiled with CUDA enabled",
        Cause(
            Code.CPU_ONLY_BUILD,
            "torch is a CPU build.",
            f"In its place, {GET_TORCH}.",
            ("torch",),
        ),
    ),
    rule(
        "not compiled with|not built with|compiled without|with arguments from the 'cuda'"
        "|cpu only build",
        r"(?<!torch )not (?:compiled|built) with (?:GPU|CUDA)|Error.*compiled without (?:GPU|CUDA)"
        r"|Could not run '(?!aten::)\w+::[\w.]+' with arguments from the 'CUDA'"
        r"|not implemented for CPU ONLY build",
        Cause(
            Code.CPU_ONLY_BUILD,
            "the extension was built without CUDA, as happens where its build sees no GPU or no "
            "nvcc.",
            f"Set FORCE_CUDA=1, CUDA_HOME and TORCH_CUDA_ARCH_LIST, {REBUILD}",
            cure=BUILD_AGAIN,
        ),
    ),
    rule(
        "undefined symbol",
        _SYMBOL,
        Cause(
            Code.TORCH_ABI,
            "the extension was built against another torch or C++ ABI. This torch lacks "
            "{readable}.",
            f"`gridkit doctor` compares the symbols. With this torch installed, {REBUILD}",
            ("torch",),
            cure=BUILD_AGAIN,
        ),
        accept=_is_torchs,
        derive=_READABLE,
        in_warnings=True,
    ),
    rule(
        "operator torchvision::",
        r"operator torchvision::\w+ does not exist",
        Cause(
            Code.TORCH_ABI,
            "torchvision's binary did not load, as it belongs to another torch.",
            "`gridkit doctor torchvision` says why. Install both in one pip command.",
            ("torch",),
        ),
    ),
    rule(
        "cuda capability supported by|supported by this version of pytorch",
        r"cuda capabilit\w+ supported by this version of PyTorch",
        Cause(
            Code.ARCH_MISSING,
            "torch itself has no code for this GPU.",
            f"Before rebuilding any extension, {GET_TORCH}.",
            ("torch", "torch_cuda"),
        ),
        in_warnings=True,
    ),
    rule(
        "cannot open shared object",
        r"ImportError: (?P<folder>/.*/torch_extensions/.*)/[^/]+\.so: cannot open shared object",
        Cause(
            Code.BUILD_PROCESS,
            "a just-in-time build left no binary: it failed earlier, or in another process.",
            "Run one process after: rm -r {folder!q}",
        ),
    ),
    rule(
        "undefined symbol",
        r"undefined symbol: (?P<symbol>_*(?-i:(?:cu(?:da|blas|dnn|fft|sparse|solver|rand)?"
        r"|nv(?:rtc)?|nccl)[A-Z])\w+)",
        Cause(
            Code.CUDA_VERSION_MISMATCH,
            "the CUDA library that was loaded lacks {symbol}: it is not the version that was "
            "built against.",
            "Keep other CUDA versions off LD_LIBRARY_PATH, and build with torch's CUDA version.",
            _CUDAS,
        ),
    ),
    rule(
        "undefined symbol",
        _SYMBOL,
        Cause(
            Code.SYSTEM_LIBRARY,
            "no loaded library defines {readable}: one is missing or too old, or the extension's "
            "build left out the source that has it.",
            f"Install or upgrade that library. If the symbol is the extension's own, {REBUILD}",
        ),
        derive=_READABLE,
        fallback=True,
    ),
    rule(
        "' not found",
        r"(?P<library>[^\s:]*): version [`'](?P<version>(?:GLIBC|GLIBCXX|CXXABI|GCC"
        r"|GOMP)_[\d.]+)' not found",
        Cause(
            Code.SYSTEM_LIBRARY,
            "the binary needs {version}, and {library} is older.",
            "Build it on this system, take a wheel for an older manylinux, or use a container. "
            "For libstdc++ in conda: conda install -c conda-forge libstdcxx",
            ("libc", "gcc"),
        ),
    ),
    rule(
        "cannot open shared object|found no nvidia driver",
        r"libcuda\.so[.\d]*: cannot open shared object|Found no NVIDIA driver",
        Cause(
            Code.DRIVER,
            "there is no NVIDIA driver here.",
            "Install it or use a GPU node. Start a container with --gpus all, or with --nv.",
            cure=WITHOUT_A_GPU,
            curable=in_package_build,
        ),
    ),
    rule(
        "cannot open shared object",
        r"(?P<library>lib(?:torch|c10)_cuda\.so): cannot open",
        Cause(
            Code.CPU_ONLY_BUILD,
            "{library} is missing, because torch is a CPU build or was not imported first.",
            f"Import torch before the extension. If torch.version.cuda is None, {GET_TORCH}.",
            ("torch", "torch_cuda"),
        ),
    ),
    rule(
        "cannot open shared object",
        r"(?P<library>lib(?:torch|c10)\w*\.so): cannot open",
        Cause(
            Code.SYSTEM_LIBRARY,
            "the loader does not find {library}, which belongs to torch.",
            f"Import torch before the extension. If that does not help, {REBUILD}",
            ("torch",),
        ),
    ),
    rule(
        "cannot open shared object",
        r"(?P<library>(?<![^\s:'\"/])lib(?!cuda\.so|torch|c10)[^\s:/]+): cannot open shared object",
        Cause(
            Code.SYSTEM_LIBRARY,
            "the loader does not find {library}.",
            "Put its folder on LD_LIBRARY_PATH: find / -name {library!q} 2>/dev/null. If it is of "
            "another CUDA version than torch's, rebuild the extension for this torch.",
            ("torch_cuda",),
        ),
    ),
    rule(
        "on your system is too old|driver version is insufficient|insufficient_driver"
        "|insufficientdriver",
        r"driver on your system is too old|driver version is insufficient|INSUFFICIENT_?DRIVER",
        Cause(
            Code.DRIVER,
            "the driver is missing, or older than the CUDA that the program was built with.",
            f"Upgrade it (525 or later for CUDA 12, 580 for CUDA 13), or {GET_TORCH}. If torch "
            "is what fails, rebuilding an extension cannot help.",
            ("driver", "torch_cuda"),
        ),
        in_warnings=True,
    ),
    rule(
        "stub library|stub_library|stublibrary",
        r"is a stub library|ERROR_?STUB_?LIBRARY",
        _driver(34, _WHICH_LIBCUDA),
        in_warnings=True,
    ),
    rule(
        "forward compatibility was|compat_not_supported",
        r"forward compatibility was attempted|COMPAT_NOT_SUPPORTED_ON_DEVICE",
        _driver(804, _WHICH_LIBCUDA),
        in_warnings=True,
    ),
    rule(
        "driver/library version|unsupported display driver|system_driver_mismatch",
        r"Driver/library version mismatch|unsupported display driver|SYSTEM_DRIVER_MISMATCH",
        _driver(803, _WHICH_LIBCUDA),
        in_warnings=True,
    ),
    rule(
        "system not yet initialized", r"system not yet initialized", _driver(802), in_warnings=True
    ),
    rule(
        "no cuda gpus are|no cuda-capable device|communicate with the nvidia",
        r"No CUDA GPUs are available|no CUDA-capable device is detected"
        r"|couldn't communicate with the NVIDIA",
        Cause(
            Code.DRIVER,
            "no GPU is visible: the driver is not running, or it hides them all.",
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES, and that the job was given a GPU.",
            cure=WITHOUT_A_GPU,
            curable=in_package_build,
        ),
    ),
    rule(
        ") should be the same",
        r"Input type \((?P<one>[\w.:]+)\) and \w+ type \((?P<other>[\w.:]+)\) should be the same",
        _DTYPE,
        accept=_types_differ,
    ),
    rule(
        "expected scalar type|object of scalar type| same dtype|found dtype|to have the same type",
        r"expected (?:object of )?scalar type \w+ but (?:found|got)|Found dtype \w+ but expected"
        r"|(?:must|to) have the same dtype|to have the same type as tensor",
        _DTYPE,
    ),
    rule(
        "not implemented for '",
        r"not implemented for '(?P<type>Half|BFloat16|Double)'",
        Cause(
            Code.DTYPE,
            "the operator has no kernel for {type}.",
            "Convert its inputs with .float(), outside autocast, and convert the result back.",
        ),
    ),
    rule(
        "file too short|invalid elf header|' located at ",
        r"\.so[.\d]*: (?:file too short|invalid ELF header)|Wheel '.*' located at .* is invalid",
        Cause(
            Code.UNREADABLE,
            "a binary or a wheel is truncated or damaged.",
            "Check for a full disk, then download or build it again with --no-cache-dir.",
        ),
    ),
)
