"""Failures while building an extension."""

from dataclasses import replace

from gridkit.diagnose.explain.rule import Cause, Values, rule
from gridkit.diagnose.explain.run_rules import (
    BUILD_AGAIN,
    INSTALL,
    REBUILD,
    WITHOUT_A_GPU,
    in_package_build,
)
from gridkit.errors import Code
from gridkit.toolchain import releases
from gridkit.toolchain.arch import Arch

_CUDAS = ("nvcc", "torch", "torch_cuda", "driver")
# gcc writes file:line:column, and nvcc file(line).
_AT_LINE = r"(?::\d+(?::\d+)?|\(\d+\)): (?:fatal |catastrophic )?error"
_SOURCE_FILE = r"\.(?:c|cc|cpp|cxx|cu|cuh|h|hpp|inl)"
# What the compilers name when code was written for an older torch or CUDA.
_OUTDATED = (
    r"(?-i:\bTH(?:C\w*|/|Error|ArgCheck|Assert)\b|\bAT_CHECK\b|\bCHECK_(?:EQ|NE|L[ET]|G[ET])\b"
    r"|DeprecatedTypeProperties.*ScalarType|\b(?:FLT|DBL)_(?:MAX|MIN|EPSILON)\b)"
)

_REPAIRS = f"{INSTALL} repairs this, on a copy of the source."
_OVERRULES = f"{INSTALL} builds for your GPUs, even where setup.py fixes the architectures."
_FINDS_TOOLS = f"{INSTALL} finds or fetches a toolkit and a compiler that fit."

_FIRST_ERROR = Cause(
    Code.SOURCE_OR_HEADERS,
    "this is the first compile error; later ones usually follow from it.",
    "Patch the source or supply the header.",
    ("torch", "nvcc"),
)
_OUTDATED_FIX = (
    "Patch the source. Code for an older torch often needs .type() changed to .scalar_type(), "
    "AT_CHECK to TORCH_CHECK, THC removed, and <cfloat> included."
)
_COMPILE_ERRORS = ": error:|: fatal error:|: catastrophic error:|: error #"
_KILLED = Cause(
    Code.BUILD_PROCESS,
    "a process was killed, most likely for lack of memory.",
    "For a build, set MAX_JOBS=1 or 2 and list fewer architectures, or ask for more memory.",
)


def _from_extension_build(values: Values) -> bool:
    """Any program can raise this. Without a traceback, there is nothing to say otherwise."""
    return "extension_build" in values or "traceback" not in values


def _toolkit_advice(values: Values) -> str:
    return releases.advice_for(Arch.from_number(int(values["number"]), values["suffix"]))


def _older_compiler(values: Values) -> str:
    return f"g++-{values['newest']}" if "newest" in values else "an older compiler"


RULES = (
    rule(
        "unknown cuda arch",
        r"Unknown CUDA arch \((?P<entry>[^){}]*)\)",
        Cause(
            Code.ARCH_REQUEST,
            "torch's builder does not know the entry {entry!r}. It comes from "
            "TORCH_CUDA_ARCH_LIST, set in the shell, by conda or in setup.py, or else from a GPU "
            "newer than this torch.",
            'unset TORCH_CUDA_ARCH_LIST && export TORCH_CUDA_ARCH_LIST="$(gridkit arch)"',
            ("torch",),
            cure=_OVERRULES,
        ),
    ),
    rule(
        "indexerror: list index",
        r"IndexError: list index out of range",
        Cause(
            Code.ARCH_REQUEST,
            "torch's builder raises this when it sees no GPU and has no list of architectures.",
            'export TORCH_CUDA_ARCH_LIST="$(gridkit arch)", which gives a portable list where '
            "there is no GPU. The result is untested until it has run on one.",
            cure=WITHOUT_A_GPU,
        ),
        applies=_from_extension_build,
    ),
    rule(
        "unsupported gpu architecture|for option 'gpu-",
        r"(?:Unsupported gpu architecture|Value) '(?:compute"
        r"|sm)_(?P<number>[1-9]\d\d?)(?P<suffix>[af]?)'",
        Cause(
            Code.TOOLKIT_CANNOT_TARGET,
            "this nvcc cannot build for sm_{number}{suffix}.",
            "{advice} `nvcc --list-gpu-code` shows what it can build.",
            ("nvcc",),
            cure=_OVERRULES,
        ),
        derive={"advice": _toolkit_advice},
    ),
    rule(
        "the detected cuda version",
        # Recent torch leaves the placeholders in, and puts the versions after the text.
        r"detected CUDA version \((?:%s\) mismatches.*?, ')?(?P<found>[\d.]+)(?:\) mismatches|')",
        Cause(
            Code.CUDA_VERSION_MISMATCH,
            "nvcc is from CUDA {found}, which is not torch's. The CUDA version that nvidia-smi "
            "prints is the driver's, and has no part in this.",
            "Point CUDA_HOME at a toolkit with the major version of torch.version.cuda.",
            _CUDAS,
            cure=_FINDS_TOOLS,
        ),
    ),
    rule(
        "unsupported gnu version|unsupported clang version|is greater than the maximum",
        r"unsupported (?:GNU|clang) version(?:.*later than (?P<newest>\d+))?"
        r"|version of .* is greater than the maximum required",
        Cause(
            Code.HOST_TOOLCHAIN,
            "the host compiler is too new for this nvcc.",
            "Install {older}, and pass it to nvcc with -ccbin, by setting CC and CXX for torch's "
            "builder.",
            ("nvcc", "gcc"),
            cure=_FINDS_TOOLS,
        ),
        derive={"older": _older_compiler},
    ),
    rule(
        "unsupported .version|toolkit headers are incompatible",
        r"Unsupported \.version|compiler and CUDA toolkit headers are incompatible",
        Cause(
            Code.HOST_TOOLCHAIN,
            "the toolkit's parts, such as cicc, ptxas and the headers, are of different versions.",
            "Install them all at one version, as in: pip install "
            f"'{releases.pypi_requirement(releases.FIRST_ON_PYPI)}'",
            ("nvcc",),
        ),
    ),
    rule(
        "exception specification is|_float32|_float128|packs not expanded",
        r"mathcalls\.h.*exception specification is incompatible|error.*\"_Float(?:32"
        r"|128)\w*\" is undefined"
        r"|std_function\.h.*parameter packs not expanded",
        Cause(
            Code.HOST_TOOLCHAIN,
            "this nvcc does not go with the system's C or C++ headers, which are newer.",
            "Use a newer toolkit, or build with conda's compilers or in a container of its time.",
            ("nvcc", "gcc", "libc"),
        ),
    ),
    rule(
        "cuda_home environment|nvcc: not found|nvcc: command not|nvcc: no such file|nvcc'"
        "|cicc: not found",
        r"CUDA_HOME environment variable is not set|(?:nvcc|cicc): (?:(?:command )?not found"
        r"|No such file)"
        r"|No such file or directory: '[^']*nvcc'|nvcc' failed: No such file",
        Cause(
            Code.HOST_TOOLCHAIN,
            "nvcc, or a part of it, was not found. torch's own wheels do not bring one.",
            "Install a toolkit of torch's CUDA version, and point CUDA_HOME at it.",
            ("torch_cuda",),
            cure=_FINDS_TOOLS,
        ),
    ),
    rule(
        "cc1plus|++: not found|++: command not|++' failed: no such|ninja is required",
        r"(?:cannot execute|trying to exec) 'cc1plus'|\+\+(?:: (?:command )?not found"
        r"|' failed: No such)|Ninja is required to",
        Cause(
            Code.HOST_TOOLCHAIN,
            "the C++ compiler or ninja is missing.",
            "Install g++, and: pip install ninja",
        ),
    ),
    rule(
        "later compatible compiler|you need c++|c++17 is required|c++20 is required",
        r"(?:error.*)(?:C\+\+(?P<year>\d\d) or later compatible compiler|You need C\+\+\d\d"
        r"|C\+\+\d\d is required)",
        Cause(
            Code.SOURCE_OR_HEADERS,
            "the project asks for an older C++ standard than this torch's headers need.",
            "Remove -std=c++.. from its setup.py, so that torch chooses the standard.",
            ("torch", "gcc"),
            cure=_REPAIRS,
        ),
    ),
    rule(
        "for option 'std'|too old version of gcc",
        r"Value 'c\+\+\d\d' is not defined for option 'std'|error.*too old version of GCC",
        Cause(
            Code.HOST_TOOLCHAIN,
            "nvcc or the C++ compiler is too old for the C++ standard that this torch needs.",
            "Use the toolkit of torch's CUDA version, and a newer g++ through CXX.",
            ("nvcc", "gcc", "torch"),
        ),
    ),
    rule(
        "requires .target",
        r"Feature '(?P<feature>[^']+)' requires \.target sm_(?P<number>\d+)",
        Cause(
            Code.ARCH_REQUEST,
            "the list has an architecture that lacks {feature}, which the source uses.",
            "Take everything before sm_{number} off TORCH_CUDA_ARCH_LIST.",
            cure=_OVERRULES,
        ),
    ),
    rule(
        "no module named 'torch'",
        r"No module named 'torch'",
        Cause(
            Code.BUILD_PROCESS,
            "pip built in an isolated environment, where setup.py cannot import your torch.",
            "Add --no-build-isolation, or use `gridkit install`.",
        ),
        applies=lambda values: "isolated_build" in values,
    ),
    rule(
        "different cuda major|version of cuda that does not",
        r"compiled with different CUDA major versions|version of Cuda that does not match",
        Cause(
            Code.CUDA_VERSION_MISMATCH,
            "the package found that its CUDA is not torch's.",
            "Install its build for torch.version.cuda, or point CUDA_HOME at that toolkit.",
            _CUDAS,
        ),
    ),
    rule(
        "oom_kill|oom-kill| killed   ",
        r"Detected \d+ oom.kill event|line \d+: +\d+ Killed ",
        _KILLED,
    ),
    rule(
        "python.h",
        r"(?:fatal error: |cannot open source file \")(?P<header>Python\.h)",
        Cause(
            Code.SOURCE_OR_HEADERS,
            "Python's headers are missing.",
            "Install python3-dev or python3-devel.",
        ),
    ),
    rule(
        "fatal error: |cannot open source file",
        r"(?:fatal error: |cannot open source file \")(?P<header>(?:cu(?:blas|sparse|solver|dnn"
        r"|fft|rand|pti)\w*|nv(?:rtc|jpeg|ToolsExt)|cuda(?:_runtime\w*|_fp16|_bf16)?)\.h"
        r"|(?:thrust|cub|nv|crt)/[\w./]+)",
        Cause(
            Code.SOURCE_OR_HEADERS,
            "CUDA's header {header} is missing. A toolkit with nvcc alone lacks the libraries' "
            "headers.",
            "Put its folder on CPATH. torch's own wheels hold most, in "
            "site-packages/nvidia/*/include.",
        ),
    ),
    rule(
        "has no member|is not a member of 'thrust",
        r"namespace \"(?P<space>thrust|cub)\" has no member"
        r"|error: .* is not a member of 'thrust",
        Cause(
            Code.SOURCE_OR_HEADERS,
            "the source relies on a Thrust or CUB header that newer toolkits no longer include "
            "for it.",
            "Patch the source: include the header, such as <thrust/sort.h>, or replace a name "
            "that was removed. No setting fixes this.",
            ("nvcc",),
            cure=f"{INSTALL} adds the common ones.",
        ),
    ),
    rule(
        "cannot find -l",
        r"cannot find -lcuda\b(?![\w-])",
        Cause(
            Code.SYSTEM_LIBRARY,
            "the project links the driver's library, which a machine without a driver lacks.",
            "For the link only: LIBRARY_PATH=$CUDA_HOME/lib64/stubs. Never put that folder on "
            "LD_LIBRARY_PATH, which the linker does not search anyway.",
        ),
    ),
    rule(
        "cannot find -l",
        r"cannot find -l(?!cuda\b)(?P<name>[^\s:]+)",
        Cause(
            Code.SYSTEM_LIBRARY,
            "the linker does not find lib{name}.so.",
            "Put its folder on LIBRARY_PATH. NVIDIA's wheels have only numbered names, and need a "
            "link without the number: find / -name lib{name!q}'.so*' 2>/dev/null",
        ),
    ),
    rule(
        "killed signal|killed (program|died due to signal 9|exit code 137|virtual memory exh"
        "|out of memory allocating|killed\n|killed\r",
        r"Killed signal terminated program|Killed \(program|died due to signal 9|exit code 137"
        r"|virtual memory exhausted|out of memory allocating \d+ bytes|^(?:.*(?:nvcc|cicc"
        r"|ptxas).*)?Killed$",
        _KILLED,
    ),
    rule(
        "no space left on device|disk quota exceeded",
        r"No space left on device|Disk quota exceeded",
        Cause(
            Code.BUILD_PROCESS,
            "a disk is full.",
            "Free space, or point TMPDIR and the caches at a larger disk.",
        ),
    ),
    rule(
        "file_baton.py",
        r"file_baton\.py\", line \d+, in wait",
        Cause(
            Code.BUILD_PROCESS,
            "torch is waiting for the lock of a build that was killed.",
            "Delete the file `lock` in the extension's folder under ~/.cache/torch_extensions.",
        ),
    ),
    rule(
        "undefined reference",
        r"undefined reference to [`'](?:at|c10|torch)::",
        Cause(
            Code.TORCH_ABI,
            "objects that were built against another torch are being linked.",
            f"With this torch, {REBUILD}",
            ("torch",),
            cure=BUILD_AGAIN,
        ),
    ),
    rule(
        "undefined reference|hidden symbol",
        r"undefined reference|hidden symbol .* isn't defined",
        Cause(
            Code.SOURCE_OR_HEADERS,
            "the link lacks a definition. From CUDA 13, that happens when a template kernel is "
            "launched outside the file that defines it; else a source or a library is left out.",
            "For a kernel, pass -static-global-template-stub=false to nvcc, or keep each launch in "
            "the kernel's file. Else add what is missing to setup.py.",
            ("nvcc",),
        ),
        fallback=True,
    ),
    rule(
        _COMPILE_ERRORS,
        rf"{_SOURCE_FILE}{_AT_LINE}.*{_OUTDATED}",
        replace(_FIRST_ERROR, fix=_OUTDATED_FIX, cure=_REPAIRS),
        fallback=True,
    ),
    rule(_COMPILE_ERRORS, rf"{_SOURCE_FILE}{_AT_LINE}", _FIRST_ERROR, fallback=True),
    rule(
        "cuda is|cuda not|gpu is|needs cuda|requires cuda|needs a gpu|requires a gpu",
        r"(?:Error|Exception): .*(?:(?:CUDA|GPU) (?:is )?(?:not availab|required)"
        r"|(?:needs|requires) (?:CUDA(?! *[\d>=v])|a GPU))",
        Cause(
            Code.BUILD_PROCESS,
            "setup.py refuses to build where it sees no GPU or no CUDA.",
            "Build on a machine with a GPU, or take that check out of setup.py.",
            cure=WITHOUT_A_GPU,
        ),
        applies=in_package_build,
        fallback=True,
    ),
)
