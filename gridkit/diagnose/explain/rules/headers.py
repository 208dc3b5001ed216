"""A header that the compiler does not find, and where each kind comes from."""

from typing import Any

from gridkit.base.findings import Code
from gridkit.diagnose.causes import Cause, Values
from gridkit.diagnose.explain.rule import Rule
from gridkit.diagnose.explain.rules.common import COPY_PYTHON_FOLDERS, FINDS_TOOLS, REPAIRS

# How a header's path starts, and Debian's package that has it.
_PACKAGES = {
    "EGL/": "libegl1-mesa-dev",
    "GL/glew": "libglew-dev",
    "GL/": "libgl1-mesa-dev",
    "GLES": "libgles2-mesa-dev",
    "GLFW/": "libglfw3-dev",
    "KHR/": "libegl1-mesa-dev",
    "X11/": "libx11-dev",
    "boost/": "libboost-dev",
    "cblas.h": "libopenblas-dev",
    "crypt.h": "libcrypt-dev",
    "ffi.h": "libffi-dev",
    "gflags/": "libgflags-dev",
    "glog/": "libgoogle-glog-dev",
    "gmp": "libgmp-dev",
    "google/dense_hash": "libsparsehash-dev",
    "google/protobuf": "libprotobuf-dev",
    "infiniband/": "libibverbs-dev",
    "jpeglib.h": "libjpeg-dev",
    "libaio.h": "libaio-dev",
    "libavcodec/": "libavcodec-dev",
    "libavformat/": "libavformat-dev",
    "metis.h": "libmetis-dev",
    "mpi.h": "libopenmpi-dev",
    "numa.h": "libnuma-dev",
    "opencv2/": "libopencv-dev",
    "png.h": "libpng-dev",
    "sox.h": "libsox-dev",
    "sparsehash/": "libsparsehash-dev",
    "zlib.h": "zlib1g-dev",
    "CGAL/": "libcgal-dev",
    "Eigen/": "libeigen3-dev",
    "eigen3/": "libeigen3-dev",
    "glm/": "libglm-dev",
}
_SUBMODULES = "In the source, run `git submodule update --init --recursive`"


def _missing(header: str) -> list[str]:
    """How gcc and clang, nvcc, MSVC and tcc say it. What follows the name may be translated."""
    named = rf"(?P<header>{header})"
    return [
        rf"fatal error: '?{named}(?::|' file not found)",
        rf"cannot open source file \"{named}\"",
        rf"error C1083:[^'\"]*['\"]{named}['\"]",
        rf"error: include file '{named}' not found",
    ]


def _package(values: Values) -> str:
    header = values["header"]
    return next((name for start, name in _PACKAGES.items() if header.startswith(start)), "")


def _rule(header: str, cause: Cause, examples: dict[str, str], **options: Any) -> Rule:
    """`examples` has headers, each with words that the finding must have."""
    forms = [
        "k.cu:3:10: fatal error: {}: No such file or directory",
        'k.cu(3): catastrophic error: cannot open source file "{}"',
        "k.cpp(3): fatal error C1083: Cannot open include file: '{}': No such file or directory",
        "k.c:3: error: include file '{}' not found",
    ]
    lines = [(form.format(name), words) for name, words in examples.items() for form in forms]
    return Rule(_missing(header), [cause], lines, **options)


_ANY = r"[\w./+\\-]+"

RULES = (
    _rule(
        r"Python\.h|pyconfig\.h",
        Cause(
            Code.SOURCE_OR_HEADERS,
            "Python's headers are missing.",
            "Install python3-dev or python3-devel, for this version of Python.",
            on_windows=COPY_PYTHON_FOLDERS,
        ),
        {"Python.h": "Python's headers"},
    ),
    _rule(
        r"(?:cuda_(?:bf16|fp8|fp4|pipeline)|cooperative_groups/\w+)\.h",
        Cause(
            Code.SOURCE_OR_HEADERS,
            "the toolkit that was found is too old to have {header}.",
            "Install a newer toolkit of torch's major CUDA version, and point CUDA_HOME at it.",
            ("nvcc", "torch_cuda"),
        ),
        {"cuda_fp8.h": "newer toolkit"},
    ),
    _rule(
        r"cudnn\w*\.h|nccl\.h|nvshmem\w*\.h",
        Cause(
            Code.SOURCE_OR_HEADERS,
            "{header} is missing. cuDNN, NCCL and NVSHMEM are no part of the toolkit.",
            "Put its folder on CPATH, and the library's on LIBRARY_PATH. torch's wheels bring "
            "them, under site-packages/nvidia.",
        ),
        {"nccl.h": "site-packages/nvidia"},
    ),
    _rule(
        r"(?:cu(?:blas|sparse|solver|fft|rand|pti)\w*|nv(?:rtc|jpeg|ml|ToolsExt)|cuda(?:_runtime\w*"
        r"|_fp16|_profiler_api)?|cooperative_groups)\.h|(?:thrust|cub|nv|crt|cuda/std"
        r"|nvtx3)/[\w./]+",
        Cause(
            Code.SOURCE_OR_HEADERS,
            "CUDA's header {header} is missing. A toolkit with nvcc alone lacks the libraries' "
            "headers.",
            "Install the whole toolkit, and point CUDA_HOME at it. Or put the header's folder on "
            "CPATH: conda's is targets/*/include, and torch's own wheels hold most in "
            "site-packages/nvidia/*/include. From CUDA 13, Thrust, CUB and cuda/std are in "
            "include/cccl.",
            cure=FINDS_TOOLS,
            on_windows="Install the whole CUDA Toolkit, and set CUDA_HOME to its folder.",
        ),
        {"cusparse.h": "whole", "thrust/complex.h": "whole"},
    ),
    _rule(
        rf"THC?/{_ANY}|THC?\.h|ATen/cuda/CUDAGuard\.h|ATen/CUDAGeneratorImpl\.h",
        Cause(
            Code.SOURCE_OR_HEADERS,
            "the source was written for an older torch, and includes {header}, which is gone.",
            "Patch the source: remove THC's headers, and use ATen's in their place, such as "
            "<ATen/cuda/CUDAContext.h>. Or use torch 1.10 or older.",
            ("torch",),
            cure=REPAIRS,
        ),
        {"THC/THC.h": "THC"},
    ),
    _rule(
        rf"(?:torch|ATen|c10|pybind11)/{_ANY}",
        Cause(
            Code.SOURCE_OR_HEADERS,
            "torch's header {header} is not found: the source was written for another torch, or "
            "is built without torch's folders.",
            "Install the version of torch that the project names, as a CUDA build, and build "
            "through its setup.py. Other builds need torch.utils.cpp_extension.include_paths().",
            ("torch",),
        ),
        {"torch/extension.h": "include_paths"},
    ),
    _rule(
        rf"numpy/{_ANY}",
        Cause(
            Code.SOURCE_OR_HEADERS,
            "NumPy's header {header} is not found.",
            "Add numpy.get_include() to include_dirs in setup.py.",
        ),
        {"numpy/arrayobject.h": "get_include"},
    ),
    _rule(
        rf"(?:glm|Eigen|eigen3)/{_ANY}",
        Cause(
            Code.SOURCE_OR_HEADERS,
            "{header} is missing. It usually comes as a git submodule, which a plain clone or a "
            "downloaded zip leaves empty.",
            f"{_SUBMODULES}. Or run `apt install {{package}}`; Eigen then needs "
            "CPATH=/usr/include/eigen3.",
            on_windows=f"{_SUBMODULES}, or clone it again with --recursive.",
        ),
        {"glm/glm.hpp": "git submodule update"},
        derive={"package": _package},
    ),
    _rule(
        _ANY,
        Cause(
            Code.SOURCE_OR_HEADERS,
            "{header} is missing. It belongs to a library's development package.",
            "On Debian or Ubuntu: apt install {package}. In conda, take it from conda-forge, and "
            "put $CONDA_PREFIX/include on CPATH.",
            on_windows="Install the library, which Debian calls {package}, with conda or vcpkg, "
            "and add its include folder to the variable INCLUDE.",
        ),
        {"google/dense_hash_map": "libsparsehash-dev", "EGL/egl.h": "libegl1-mesa-dev"},
        accept=lambda values: bool(_package(values)),
        derive={"package": _package},
    ),
    _rule(
        _ANY,
        Cause(
            Code.SOURCE_OR_HEADERS,
            "the header {header} is missing.",
            f"{_SUBMODULES}. If the header is the project's own, build from a git clone, with "
            "its folder in include_dirs as an absolute path. Else install the library that has it.",
        ),
        {"cutlass/numeric_types.h": "git submodule", "cuda_utils.h": "include_dirs"},
    ),
)
