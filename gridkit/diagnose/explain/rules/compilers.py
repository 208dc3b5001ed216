"""A compiler, nvcc or ninja that is missing, or that does not go with the others."""

from gridkit.base.findings import Code
from gridkit.diagnose.causes import Cause, Values
from gridkit.diagnose.explain.rule import Rule, Says
from gridkit.diagnose.explain.rules.common import (
    DEVELOPER_PROMPT,
    ERROR_AT_LINE,
    FINDS_TOOLS,
    REBUILD,
)
from gridkit.system.machine import releases

NO_NVCC = Cause(
    Code.HOST_TOOLCHAIN,
    "nvcc, or a part of it, was not found. torch's own wheels do not bring one, and a CPU build of "
    "torch does not look for one.",
    "Install a toolkit of torch's CUDA version, point CUDA_HOME at it, and build again. In Docker, "
    "take a -devel image. If torch.version.cuda is None, install a CUDA build of torch first.",
    ("torch_cuda",),
    cure=FINDS_TOOLS,
    on_windows="Install the CUDA Toolkit of torch's CUDA version, set CUDA_HOME to its folder, "
    "open a new prompt and build again. If torch.version.cuda is None, install a CUDA build of "
    "torch first.",
)
_NOT_FOUND = r"'?: (?:(?:command )?not found|No such file)"


def _older_compiler(values: Values) -> str:
    return f"g++-{values['newest']}" if "newest" in values else "an older compiler"


RULES = (
    Rule(
        [
            r"Unsupported (?:NVHPC|PGI|ICC|ICX|Intel\w*|Cray) (?:compiler|configuration)",
            r"(?:nvc|pgc|icp?c|icp?x)[c+]*-(?:Error|Warning)-Unknown switch",
            r"command '(?:[^']*/)?(?:nvc|nvc\+\+|pgcc|icp?c|icp?x)' failed",
        ],
        [
            Cause(
                Code.HOST_TOOLCHAIN,
                "CC or CXX names a compiler that nvcc or torch does not go with. A cluster's "
                "modules often set them.",
                "Delete the build folder, and build again after: export CC=gcc CXX=g++",
                cure=FINDS_TOOLS,
            )
        ],
        examples=[
            ("nvcc fatal   : Unsupported NVHPC compiler found. nvc++ is the only", "CC=gcc"),
            "nvc-Error-Unknown switch: -fwrapv",
            "error: command 'icc' failed with exit status 2",
        ],
    ),
    Rule(
        [
            r"unsupported GNU version(?:.*later than (?P<newest>\d+))?",
            r"unsupported clang version",
            r"is greater than the maximum required",
        ],
        [
            Cause(
                Code.HOST_TOOLCHAIN,
                "the host compiler is too new for this nvcc.",
                "Install {older}, and pass it to nvcc with -ccbin, by setting CC and CXX for "
                "torch's builder.",
                ("nvcc", "gcc"),
                cure=FINDS_TOOLS,
            )
        ],
        examples=[
            (
                "host_config.h:132:2: error: #error -- unsupported GNU version! gcc versions later "
                "than 11 are not supported!",
                "g++-11",
            ),
            "error: -- unsupported clang version! clang version must be less than 16",
            "The current installed version of g++ (12.2.0) is greater than the maximum required",
        ],
        derive={"older": _older_compiler},
    ),
    Rule(
        [
            r"Unsupported \.version",
            r"compiler and CUDA toolkit headers are incompatible",
            r"Found two conflicting CUDA installs",
            r"FindCUDA says CUDA version is",
        ],
        [
            Cause(
                Code.HOST_TOOLCHAIN,
                "the toolkit's parts, such as cicc, ptxas and the headers, are of different "
                "versions.",
                "Install them all at one version, as in: pip install "
                f"'{releases.pypi_requirement(releases.FIRST_ON_PYPI)}'",
                ("nvcc",),
            )
        ],
        examples=[
            (
                "ptxas k.ptx, line 9; fatal   : Unsupported .version 9.1; current is '9.0'",
                "one version",
            ),
            "Found two conflicting CUDA installs:",
            "FindCUDA says CUDA version is 11.5 (usually determined by nvcc), but the CUDA headers",
            '#error "CUDA compiler and CUDA toolkit headers are incompatible"',
        ],
    ),
    Rule(
        [
            r"mathcalls\.h.*exception specification is incompatible",
            r"error.*\"_Float(?:32|64|128)\w*\" is undefined",
            r"parameter packs not expanded",
            r"pybind11.*cast\.h.*error: expected (?:template-name|identifier|primary-expression)",
            # nvcc's own front end, which writes (line), fails on the compiler's headers.
            r"/include/c\+\+/[\w./]+\(\d+\): error(?!.*static assert)",
            r"intrin\.h\(\d+\): error",
            r"error: identifier \"__builtin_\w+\" is undefined",
            r"bits/(?:floatn|math-vector|stdio2|stdlib)[\w-]*\.h\(\d+\): error",
            rf"/include/c\+\+/[\d.]+/(?:tuple|chrono|bits/basic_string\.tcc){ERROR_AT_LINE}",
        ],
        [
            Cause(
                Code.HOST_TOOLCHAIN,
                "this nvcc does not go with the compiler or the system's headers, which are newer.",
                "Use a newer toolkit, or an older g++ through CC and CXX. For glibc's headers, "
                "build with conda's compilers or in a container of the toolkit's time.",
                ("nvcc", "gcc", "libc"),
            )
        ],
        examples=[
            (
                "bits/mathcalls.h(79): error: exception specification is incompatible with",
                "headers",
            ),
            'stdlib.h(141): error: identifier "_Float32" is undefined',
            "bits/std_function.h:435:145: error: parameter packs not expanded with '...':",
            "pybind11/detail/../cast.h:45:120: error: expected template-name before '<' token",
            "/usr/include/c++/11/type_traits(1406): error: type name is not allowed",
            'include/amxtileintrin.h(42): error: identifier "__builtin_ia32_tile" is undefined',
            'bits/floatn.h(74): error: invalid argument to attribute "__mode__"',
            "/usr/include/c++/6/tuple:502:1: error: body of constexpr function",
        ],
    ),
    Rule(
        [r"(?:^|[\s'\"])(?:/[^\s:'\"]*)?:(?:/[^\s:'\"]*:?)*/bin/nvcc(?:' failed|'$|: |\s-)"],
        [
            Cause(
                Code.HOST_TOOLCHAIN,
                "CUDA_HOME is a list with a colon in it, and must be one folder.",
                "Set it to the toolkit alone, as in: export CUDA_HOME=/usr/local/cuda",
            )
        ],
        examples=[
            "error: command '/usr/local/cuda:/usr/local/cuda/bin/nvcc' failed with exit status 1",
            "/bin/sh: 1: :/usr/local/cuda/bin/nvcc: not found",
        ],
    ),
    Rule(
        [
            r"CUDA_HOME (?:environment variable )?(?:is not set|does not exist|not found|is None)",
            rf"\bnvcc{_NOT_FOUND}",
            rf"\bcicc{_NOT_FOUND}",
            r"\bptxas: not found",
            r"No such file or directory: '[^']*cuobjdump'",
            r"No such file or directory: '[^']*nvcc'",
            r"nvcc(?:\.exe)?' (?:failed: (?:No such file|None)|is not recognized)",
            r"unable to execute '[^']*nvcc'",
            r"(?:Error|Exception):.*\bnvcc (?:binary |was |is |could )*not (?:be )?(?:found"
            r"|located|available)",
            r"(?:Error|Exception):.*\b(?:Cannot|Could not|Unable to|Failed to) find (?:the "
            r")?(?:nvcc|CUDA_HOME)",
            r"No CMAKE_CUDA_COMPILER could be found",
            r"CUDA_TOOLKIT_ROOT_DIR not found",
            r"Could NOT find CUDA",
            r"CUDA compiler (?:was )?not found",
            r"not cuda_home\.empty\(\)",
            r"Path to libdevice library not specified",
            r"cuda_dir \+ \"/bin/nvcc",
            r"Could not find nvcc",
            r"cannot find the CUDA libraries",
            r"No CUDA toolkit found",
            r"name 'bare_metal_version' is not defined",
        ],
        [NO_NVCC],
        examples=[
            ("OSError: CUDA_HOME environment variable is not set.", "nvcc"),
            "/bin/sh: 1: /usr/local/cuda/bin/nvcc: not found",
            "sh: 1: cicc: not found",
            "sh: 1: ptxas: not found",
            "FileNotFoundError: [Errno 2] No such file or directory: 'cuobjdump'",
            "FileNotFoundError: [Errno 2] No such file or directory: '/usr/local/cuda/bin/nvcc'",
            ("'nvcc.exe' is not recognized as an internal or external command", "new prompt"),
            "unable to execute '/usr/local/cuda/bin/nvcc': Permission denied",
            "OSError: The nvcc binary could not be located in your $PATH.",
            "AssertionError: Cannot find CUDA_HOME. CUDA must be available to build the package.",
            "No CMAKE_CUDA_COMPILER could be found.",
            "CUDA_TOOLKIT_ROOT_DIR not found or specified",
            "Could NOT find CUDAToolkit (missing: CUDAToolkit_INCLUDE_DIR)",
            "CUDA compiler not found, cannot compile ops",
            "RuntimeError: Assertion error (csrc/jit/compiler.hpp:9): not cuda_home.empty()",
            "nvcc fatal   : Path to libdevice library not specified",
            'raw_output = subprocess.check_output([cuda_dir + "/bin/nvcc", "-V"])',
            "Could not find nvcc, please set CUDAToolkit_ROOT.",
            "Your installed Caffe2 version uses CUDA but I cannot find the CUDA libraries.",
            "gsplat: No CUDA toolkit found. gsplat will be disabled.",
            "NameError: name 'bare_metal_version' is not defined",
        ],
    ),
    Rule(
        [r"but nvcc was not found"],
        [NO_NVCC],
        examples=["UserWarning: flash_attn was requested, but nvcc was not found."],
        says=Says.HINT,
    ),
    Rule(
        [
            r"Ninja is required to",
            r"No such file or directory: 'ninja'",
            rf"\bninja{_NOT_FOUND}",
            r"unable to find a build program corresponding to \"Ninja",
        ],
        [
            Cause(
                Code.HOST_TOOLCHAIN,
                "ninja is missing, or not on PATH.",
                "Activate the environment, and run: pip install ninja",
                cure=FINDS_TOOLS,
            )
        ],
        examples=[
            "RuntimeError: Ninja is required to load C++ extensions",
            "FileNotFoundError: [Errno 2] No such file or directory: 'ninja'",
            "/bin/sh: ninja: command not found",
            'CMake was unable to find a build program corresponding to "Ninja".',
        ],
    ),
    Rule(
        [
            r"(?:execute|exec) 'cc1(?:plus)?'",
            r"(?:\+\+|\bg?cc)(?:-\d+)?: (?:command )?not found",
            r"(?:\+\+|\bg?cc)(?:-\d+)?' failed: No such",
            r"unable to execute '[^']*(?:\+\+|\bg?cc)(?:-\d+)?'",
            r"'which', '[^']*\+\+[^']*'\]' returned non-zero",
            r"No CMAKE_C(?:XX)?_COMPILER could be found",
            r"is not able to compile a simple test program",
            r"Failed to preprocess host compiler properties",
            r"No working C\+\+ compiler found",
            r"No such file or directory: '(?:[^']*/)?(?:[\w-]+-)?(?:gcc|[gc]\+\+|cc)(?:-\d+)?'",
        ],
        [
            Cause(
                Code.HOST_TOOLCHAIN,
                "the C++ compiler is missing, or CC and CXX name one that is.",
                "Install gcc and g++ of one version, as with: apt install build-essential",
                cure=FINDS_TOOLS,
                on_windows=DEVELOPER_PROMPT,
            )
        ],
        examples=[
            ("gcc: fatal error: cannot execute \u2018cc1plus\u2019: execvp: No such file", "g++"),
            "/bin/sh: 1: c++: not found",
            "error: command 'x86_64-linux-gnu-gcc' failed: No such file or directory",
            "unable to execute 'gcc': No such file or directory",
            "CalledProcessError: Command '['which', 'c++']' returned non-zero exit status 1.",
            "No CMAKE_CXX_COMPILER could be found.",
            "FileNotFoundError: [Errno 2] No such file or directory: 'x86_64-linux-gnu-gcc'",
            "is not able to compile a simple test program.",
            "nvcc fatal   : Failed to preprocess host compiler properties.",
            "InvalidCxxCompiler: No working C++ compiler found in torch._inductor.config.cpp.cxx",
        ],
    ),
    Rule(
        [
            r"Value 'c\+\+\d\d' is not defined for option 'std'",
            r"nvcc fatal : Unknown option",
        ],
        [
            Cause(
                Code.HOST_TOOLCHAIN,
                "nvcc does not know an option. It is too old for this torch or project, or was "
                "given a flag of the host compiler.",
                "Point CUDA_HOME and PATH at a toolkit of torch's CUDA version: an old "
                "/usr/bin/nvcc often comes first. A host compiler's flag needs -Xcompiler.",
                ("nvcc", "torch"),
                cure=FINDS_TOOLS,
            )
        ],
        examples=[
            ("nvcc fatal   : Value 'c++20' is not defined for option 'std'", "too old"),
            "nvcc fatal   : Unknown option '-generate-dependencies-with-compile'",
        ],
    ),
    Rule(
        [
            r"too old version of GCC",
            r"error: unrecognized command.line option",
            r"is less than the minimum required version by CUDA",
            r"flag is not supported with the configured host compiler",
            r"fatal error: (?:filesystem|optional|variant|string_view|charconv|span|concepts): ",
            r"fatal error: stdatomic\.h: ",
            r"'for' loop initial declarations are only allowed in C99",
            r"requires (?:compiler and library support for the ISO )?C\+\+ (?:11|2011) ",
        ],
        [
            Cause(
                Code.HOST_TOOLCHAIN,
                "the compiler is too old for this torch or source, or for one of its flags.",
                f"Install gcc and g++ 9 or later, name them in CC and CXX, {REBUILD}",
                ("gcc", "torch"),
                cure=FINDS_TOOLS,
            )
        ],
        examples=[
            'TypeIndex.h:31:2: error: #error "You\'re running a too old version of GCC."',
            "g++: error: unrecognized command line option '-std=c++17'",
            "version of g++ (4.8.5) is less than the minimum required version by CUDA 11.3",
            "The -std=c++17 flag is not supported with the configured host compiler.",
            "k.cpp:3:10: fatal error: filesystem: No such file or directory",
            "fatal error: stdatomic.h: No such file or directory",
            "main.c:9:3: error: 'for' loop initial declarations are only allowed in C99 mode",
            'variant.h:243:2: error: #error "MPark.Variant requires C++11 support."',
        ],
    ),
    Rule(
        [r"clang: error: unsupported option '-fopenmp'", r"'omp\.h' file not found"],
        [
            Cause(
                Code.HOST_TOOLCHAIN,
                "this clang has no OpenMP.",
                "Install LLVM with libomp, as with `brew install llvm libomp`, and name its "
                "compilers in CC and CXX.",
            )
        ],
        examples=[
            "clang: error: unsupported option '-fopenmp'",
            "k.cpp:1:10: fatal error: 'omp.h' file not found",
        ],
    ),
    Rule(
        [
            r"internal compiler error(?!: Killed)",
            r"nvcc error : '\w+\+*' died (?:due to signal 11|with status)",
        ],
        [
            Cause(
                Code.HOST_TOOLCHAIN,
                "the compiler crashed.",
                "Use another version of the host compiler, or a newer toolkit.",
                ("nvcc", "gcc"),
                on_windows=f"nvcc does so in a 32-bit prompt. {DEVELOPER_PROMPT}. If it still "
                "does, use a newer toolkit or an older MSVC.",
            )
        ],
        examples=[
            "/usr/include/c++/10/k.h:428:27: internal compiler error: Segmentation fault",
            "nvcc error   : 'cudafe++' died with status 0xC0000005 (ACCESS_VIOLATION)",
        ],
    ),
    Rule(
        [r"Error: no such instruction"],
        [
            Cause(
                Code.HOST_TOOLCHAIN,
                "the assembler is older than the compiler.",
                "Install newer binutils, or take -march=native out of the build's flags.",
            )
        ],
        examples=["/tmp/cc.s:9: Error: no such instruction: `vmovw %eax,%xmm0'"],
    ),
)
