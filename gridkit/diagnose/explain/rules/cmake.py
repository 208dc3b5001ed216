"""CMake, and what it does not find."""

from gridkit.base.findings import Code
from gridkit.diagnose.causes import Cause, Values
from gridkit.diagnose.explain.rule import Rule, Says
from gridkit.diagnose.explain.rules.common import DEVELOPER_PROMPT


def _stopped(values: Values) -> bool:
    """CMake says the same of what a project can do without."""
    return "cmake_failed" in values or "cmake_done" not in values


RULES = (
    Rule(
        [
            r"CMake must be installed",
            r"No such file or directory: 'cmake'",
            r"CMake [\d.]+ or higher is required",
            r"Error: .*(?:Cannot|Could not) find CMake",
        ],
        [Cause(Code.HOST_TOOLCHAIN, "CMake is missing or too old.", "pip install --upgrade cmake")],
        examples=[
            "RuntimeError: CMake must be installed to build the following extensions: ops",
            "FileNotFoundError: [Errno 2] No such file or directory: 'cmake'",
            "CMake 3.26 or higher is required.  You are running version 3.22.1",
            "RuntimeError: Cannot find CMake executable",
        ],
    ),
    Rule(
        [r"Compatibility with CMake < [\d.]+ has been removed"],
        [
            Cause(
                Code.HOST_TOOLCHAIN,
                "CMake 4 refuses a project that was written for one before 3.5.",
                'Set CMAKE_POLICY_VERSION_MINIMUM=3.5, or: pip install "cmake<4"',
            )
        ],
        examples=["Compatibility with CMake < 3.5 has been removed from CMake."],
        harmless=["Compatibility with CMake < 3.10 will be removed from a future version"],
    ),
    Rule(
        [r"configuration file provided by \"Torch\""],
        [
            Cause(
                Code.BUILD_PROCESS,
                "CMake does not find torch.",
                "Install torch first, and pass --no-build-isolation to pip. Else set "
                "CMAKE_PREFIX_PATH to the value of torch.utils.cmake_prefix_path.",
            )
        ],
        examples=['Could not find a package configuration file provided by "Torch" with any of'],
        harmless=['a package configuration file provided by "Torch"\n-- Configuring done'],
        applies=_stopped,
    ),
    Rule(
        [
            r"^Could not find cudnn\w*",
            r"uses cuDNN but I cannot find",
            r"Error: (?:Could not find |(?=\w* not found))cudnn",
        ],
        [
            Cause(
                Code.SYSTEM_LIBRARY,
                "the build does not find cuDNN, which is no part of the toolkit.",
                "Set CUDNN_PATH, or the variable that the project names, to cuDNN's folder, and "
                "put its include folder on CPATH. torch's wheels bring it, in "
                "site-packages/nvidia/cudnn.",
            )
        ],
        examples=[
            ("Could not find cudnn_LIBRARY using the following names: cudnn", "CUDNN_PATH"),
            "Your installed Caffe2 version uses cuDNN but I cannot find the cuDNN libraries.",
            "RuntimeError: cudnn not found",
        ],
        harmless=["-- Could NOT find CUDNN (missing: CUDNN_LIBRARY_PATH)"],
        applies=_stopped,
    ),
    Rule(
        [r"Failed to find nvToolsExt", r"^CUDA::nvToolsExt$"],
        [
            Cause(
                Code.SYSTEM_LIBRARY,
                "this torch's CMake files need the old nvToolsExt, which this toolkit lacks.",
                "Upgrade torch. With torch 2.5 to 2.7, pass -DUSE_SYSTEM_NVTX=1 to CMake. Else "
                "add NVTX from CUDA 11.8.",
                ("torch", "nvcc"),
            )
        ],
        examples=["Failed to find nvToolsExt", "CUDA::nvToolsExt"],
    ),
    Rule(
        [
            r"does not contain a CMakeLists\.txt",
            r"add_subdirectory given source .* not an existing",
            r"Cannot find source file:",
        ],
        [
            Cause(
                Code.SOURCE_OR_HEADERS,
                "a part of the source is missing, most likely a git submodule.",
                "In a git clone of the project, run: git submodule update --init --recursive",
            )
        ],
        examples=[
            "does not contain a CMakeLists.txt file.",
            'add_subdirectory given source "third_party/glm" which is not an existing directory.',
            "Cannot find source file:",
        ],
    ),
    Rule(
        [
            r"^Could NOT find (?!CUDA|a\b)(?P<name>[\w+-]+)",
            r"^Could not find a package configuration file provided by \"(?P<name>[\w+-]+)",
        ],
        [
            Cause(
                Code.SYSTEM_LIBRARY,
                "CMake does not find {name}.",
                "Install its development package, or add the folder that it is installed in to "
                "CMAKE_PREFIX_PATH. Then delete the build folder.",
            )
        ],
        examples=[
            ("CMake Error at x.cmake:9 (message):\nCould NOT find MPI (missing: C)", "MPI"),
            'CMake Error:\nCould not find a package configuration file provided by "Eigen3"',
        ],
        harmless=["-- Could NOT find MKL (missing: MKL_DIR)"],
        applies=lambda values: "cmake_failed" in values,
        fallback=True,
    ),
    Rule(
        [r"CUDA compiler identification (?:is unknown|source file)"],
        [
            Cause(
                Code.HOST_TOOLCHAIN,
                "CMake finds no nvcc that works with this compiler.",
                "Name nvcc in CUDACXX and a g++ that it supports in CUDAHOSTCXX, and delete the "
                "build folder.",
                on_windows=DEVELOPER_PROMPT,
            )
        ],
        examples=["-- The CUDA compiler identification is unknown"],
        applies=_stopped,
        says=Says.SYMPTOM,
    ),
    Rule(
        [
            r"used in this project, but they are set to NOTFOUND",
            r"Could not find \w+ using the follo",
        ],
        [
            Cause(
                Code.SYSTEM_LIBRARY,
                "CMake does not find a library.",
                "Install the one that it names, and add its folder to CMAKE_PREFIX_PATH. For one "
                "of CUDA's, install the whole toolkit and upgrade CMake.",
            )
        ],
        examples=[
            "The following variables are used in this project, but they are set to NOTFOUND.",
            "Could not find NCCL_LIBRARY using the following names: nccl",
        ],
        fallback=True,
    ),
)
