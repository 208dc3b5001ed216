"""Source that does not compile with this torch, CUDA or compiler."""

import re

from gridkit.base.findings import Code
from gridkit.diagnose.causes import Cause, Values
from gridkit.diagnose.explain.rule import Rule, Says
from gridkit.diagnose.explain.rules.common import ERROR_AT_LINE, INSTALL, REPAIRS

_IN_SOURCE = rf"(?:\.(?:c|cc|cpp|cxx|cu|cuh|h|hpp|inl|tcc)|/include/[\w./+]+){ERROR_AT_LINE}"

_UNDECLARED = r"['\"](?: is undefined| was not declared| does not name| is not a| has not been|:|$)"

_OF_CUDA = r"(?:cu(?:da|blas|sparse)?|nvrtc)[A-Z]|CU(?:BLAS|SPARSE|DA_R)?_|CU[a-z]|__nv_"

# A name that an error may be about, and the header that declares it.
_HEADERS = {
    r"(?:FLT|DBL)_(?:MAX|MIN|EPSILON)": "<cfloat>",
    r"U?INT_(?:MAX|MIN)|LONG_MAX": "<climits>",
    r"u?int(?:8|16|32|64|ptr)_t": "<cstdint>",
    r"numeric_limits": "<limits>",
    r"runtime_error|invalid_argument": "<stdexcept>",
    r"getCurrentCUDAStream|getDefaultCUDAStream": "<ATen/cuda/CUDAContext.h>",
}
# The same for names that torch or CUDA removed, with what to write in their place.
_SUCCESSORS = {
    r"DeprecatedTypeProperties.*ScalarType": "In AT_DISPATCH, write .scalar_type() for .type()",
    r"AT_CHECK": "Write TORCH_CHECK for AT_CHECK",
    r"CHECK_(?:EQ|NE|L[ET]|G[ET])": "Write TORCH_CHECK_EQ for CHECK_EQ, and so on",
    r"TH(?:C\w*|Error|ArgCheck|Assert|(?:Float|Double)Blas_\w+)": (
        "Replace TH and THC by ATen, such as THCudaCheck by AT_CUDA_CHECK. torch 1.6 has them all"
    ),
    r"(?:memoryC|c)lockRate|computeMode|deviceOverlap|kernelExecTimeoutEnabled": (
        "CUDA 13 took this field out of cudaDeviceProp: ask cudaDeviceGetAttribute"
    ),
    r"cudaThreadSynchronize": "Write cudaDeviceSynchronize",
}


def _naming(table: dict[str, str]) -> str:
    """A compile error that has one of the names in the table."""
    names = "|".join(table)
    return rf"{_IN_SOURCE}.*?\b(?P<name>(?-i:{names}))\b"


def _look_up(table: dict[str, str], values: Values) -> str:
    return next(entry for name, entry in table.items() if re.fullmatch(name, values["name"]))


FIRST_COMPILE_ERROR = Rule(
    [_IN_SOURCE],
    [
        Cause(
            Code.SOURCE_OR_HEADERS,
            "this is the first compile error; later ones usually follow from it.",
            "Patch the source, or take a later version of the project, or use the torch, CUDA "
            "and compiler that it names.",
            ("torch", "nvcc"),
        )
    ],
    examples=[
        ("/h/warning/k.cu:3:10: error: expected ';' before 'int'", "first compile error"),
        "k.cpp(483): error C3861: 'localtime_r': identifier not found",
    ],
    harmless=[
        "g++ -Werror=format-security -c src/error.cpp -o error.o",
        "ops.h:9:5: warning: 'type' is deprecated: error: use scalar_type",
        'k.cu(7): warning #177-D: variable "error" was declared but never referenced',
        "test.c:1:1: error: unknown type name\nSuccessfully installed ops-1.0",
    ],
    fallback=True,
)

RULES = (
    Rule(
        [
            r"C\+\+\d\d or later compatible compiler",
            r"error.*You need C\+\+\d\d",
            r"error.*C\+\+\d\d (?:or later )?is required",
            r"error.*requires at least (?:C\+\+\d\d|'/std:c\+\+)",
            r"static_assert is not enabled in this mode",
            r"error.*(?:optional|variant|string_view|_v)['\"] (?:is not a member of|in namespace) "
            r"'std'",
            r"namespace \"std\" has no member \"(?:optional|variant|string_view|\w+_v)\"",
        ],
        [
            Cause(
                Code.SOURCE_OR_HEADERS,
                "the project is compiled for an older C++ standard than its headers need.",
                "Remove -std=c++.. from its setup.py, so that torch chooses the standard, or raise "
                "it: -std=c++17, which MSVC spells /std:c++17.",
                ("torch", "gcc"),
                cure=REPAIRS,
            )
        ],
        examples=[
            ("#error C++20 or later compatible compiler is required to use ATen", "-std"),
            "C++17.h:27:2: error: #error You need C++17 to compile PyTorch",
            'k.h:2:2: error: #error "C++17 is required"',
            "error: #error CUB requires at least C++17.",
            "k.h(137): error: expected a comma (the one-argument version of static_assert is not "
            "enabled in this mode)",
            "k.h:3:8: error: 'optional' in namespace 'std' does not name a template type",
            'k.h(3): error: namespace "std" has no member "is_same_v"',
        ],
    ),
    Rule(
        [
            r"namespace \"(?:thrust|cub)[\w:]*\" has no member",
            r"is not a member of '(?:thrust|cub)",
        ],
        [
            Cause(
                Code.SOURCE_OR_HEADERS,
                "the source relies on a Thrust or CUB header that newer toolkits no longer include "
                "for it.",
                "Patch the source: include the header, such as <thrust/execution_policy.h> for "
                "thrust::device or <thrust/sort.h>, or replace a name that was removed. No setting "
                "fixes this.",
                ("nvcc",),
                cure=f"{INSTALL} adds the common ones.",
            )
        ],
        examples=[
            ('k.cu(5): error: namespace "thrust" has no member "sort_by_key"', "No setting"),
            "k.cu:5:1: error: 'unique' is not a member of 'thrust'",
        ],
    ),
    Rule(
        [r"function \"atomicAdd\(double.*has already been defined"],
        [
            Cause(
                Code.SOURCE_OR_HEADERS,
                "the source defines atomicAdd for double, which CUDA has from sm_60 on.",
                "Put it under: #if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 600",
                cure=REPAIRS,
            )
        ],
        examples=[
            'k.cu(9): error: function "atomicAdd(double *, double)" has already been defined'
        ],
    ),
    Rule(
        [r"Error compiling Cython file", r"Cython\.Compiler\.Errors", r"Error: cython_sources"],
        [
            Cause(
                Code.SOURCE_OR_HEADERS,
                "Cython refuses the source, which was most likely written for Cython before 3.",
                'pip install "cython<3", and build with --no-build-isolation.',
            )
        ],
        examples=[
            "Error compiling Cython file:",
            "Cython.Compiler.Errors.CompileError: nms.pyx",
            "AttributeError: cython_sources",
        ],
    ),
    Rule(
        [r"torch\.utils\.ffi is deprecated"],
        [
            Cause(
                Code.SOURCE_OR_HEADERS,
                "the project was written for torch 0.4, whose way to build extensions is gone.",
                "Take its branch or a fork for torch 1.0 or later, or port it to "
                "torch.utils.cpp_extension.",
            )
        ],
        examples=["ImportError: torch.utils.ffi is deprecated. Please use cpp extensions instead."],
    ),
    Rule(
        [rf"{_IN_SOURCE}: expected .* before '\.' token"],
        [
            Cause(
                Code.SOURCE_OR_HEADERS,
                "if the line is a path, this file was a symbolic link, and became text in a zip "
                "or on Windows.",
                "Clone the project with git, or copy the file that the path names over it.",
            )
        ],
        examples=["k.cuh:1:1: error: expected unqualified-id before '.' token"],
        fallback=True,
    ),
    Rule(
        [_naming(_SUCCESSORS), r"error: .*(?P<name>DeprecatedTypeProperties.*ScalarType)"],
        [
            Cause(
                Code.SOURCE_OR_HEADERS,
                "the source was written for an older torch or CUDA.",
                "{change}. Or use the versions that the project names.",
                ("torch", "nvcc"),
                cure=REPAIRS,
            )
        ],
        examples=[
            ("op.cpp:7:3: error: 'AT_CHECK' was not declared in this scope", "TORCH_CHECK"),
            ('k.cu(9): error: identifier "THCudaCheck" is undefined', "AT_CUDA_CHECK"),
            (
                'k.cu(5): error: no suitable conversion function from "const '
                'at::DeprecatedTypeProperties" to "c10::ScalarType" exists',
                ".scalar_type()",
            ),
        ],
        derive={"change": lambda values: _look_up(_SUCCESSORS, values)},
        fallback=True,
    ),
    Rule(
        [_naming(_HEADERS) + _UNDECLARED],
        [
            Cause(
                Code.SOURCE_OR_HEADERS,
                "the source uses {name} without its header, which used to come with another.",
                "Add to the top of that file: #include {header}",
                cure=REPAIRS,
            )
        ],
        examples=[
            ('k.cu(90): error: identifier "FLT_MAX" is undefined', "<cfloat>"),
            ('k.h(24): error: namespace "std" has no member "uintptr_t"', "<cstdint>"),
        ],
        derive={"header": lambda values: _look_up(_HEADERS, values)},
        fallback=True,
    ),
    Rule(
        [
            rf"{_IN_SOURCE}.*is not a member of '(?:at|c10|torch)\b",
            rf"{_IN_SOURCE}.*'(?:class|struct|const class) (?:at|c10|torch)::\w+' has no member",
            rf"{_IN_SOURCE}.*(?:namespace|class) \"(?:at|c10|torch)\b[\w:]*\" has no member",
        ],
        [
            Cause(
                Code.SOURCE_OR_HEADERS,
                "the source uses a name that this torch lacks: it is newer or older than this "
                "torch.",
                "Upgrade torch, or take the project's release from the time of your torch. For an "
                "old project, install the torch that it names.",
                ("torch",),
            )
        ],
        examples=[
            "k.cpp:69:13: error: 'Tensor' is not a member of 'torch'",
            "k.cpp:9:1: error: 'class at::Tensor' has no member named 'const_data_ptr'",
            'k.cu(9): error: namespace "at" has no member "Float8_e4m3fn"',
        ],
        fallback=True,
    ),
    Rule(
        [rf"[/\\](?:lib)?torch[/\\]+include[/\\][\w./\\]+{ERROR_AT_LINE}"],
        [
            Cause(
                Code.SOURCE_OR_HEADERS,
                "the first compile error is in torch's own headers. They do not go with this "
                "compiler or nvcc, or with the way the source uses them.",
                "Use the torch that the project names, with the toolkit of its CUDA version and a "
                "compiler of the same time. Including <torch/types.h> in place of "
                "<torch/extension.h> in .cu files often helps too.",
                ("torch", "nvcc", "gcc"),
            )
        ],
        examples=[
            "d:/torch/include/c10/util/ArrayRef.h(144): error: variable in constexpr function"
        ],
        fallback=True,
    ),
    Rule(
        [rf"{_IN_SOURCE}.*?['\"](?P<name>(?-i:{_OF_CUDA})\w*){_UNDECLARED}"],
        [
            Cause(
                Code.SOURCE_OR_HEADERS,
                "the headers lack CUDA's {name}. Most often the toolkit is older than the source.",
                "Point CUDA_HOME at the toolkit that the project names. Else the source lacks an "
                "#include, or uses a name that was removed.",
                ("nvcc",),
            )
        ],
        examples=[('k.cu(9): error: identifier "CUtensorMap" is undefined', "CUtensorMap")],
        fallback=True,
    ),
    FIRST_COMPILE_ERROR,
    Rule(
        [r"errors? detected in the compilation of"],
        [
            Cause(
                Code.SOURCE_OR_HEADERS,
                "a source does not compile, and the log lacks nvcc's own message.",
                "Explain the whole output of the build, with 2>&1.",
            )
        ],
        examples=['1 error detected in the compilation of "k.cu".'],
        says=Says.SYMPTOM,
    ),
)
