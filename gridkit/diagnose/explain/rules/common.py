"""Advice and patterns that rules of several kinds share."""

from dataclasses import replace

from gridkit.diagnose.causes import Cause, Values

REBUILD = "{rebuild}"  # `Cause.finding` fills it in, and gives the finding that cure.
INSTALL = "`gridkit install <its source>`"
BUILD_AGAIN = f"Run {INSTALL}, or `gridkit rebuild NAME` if it came that way."
WITHOUT_A_GPU = f"{INSTALL} builds without a GPU."
FINDS_TOOLS = f"{INSTALL} finds or fetches a toolkit and a compiler that fit."
REPAIRS = f"{INSTALL} repairs this, on a copy of the source."
TORCH_FOR_GPUS = (
    "An RTX 50 needs a torch for CUDA 12.8 or later, and a GPU before the RTX 20 and GTX 16 series "
    "one for 12.6 or older."
)
GET_TORCH_ON_WINDOWS = (
    "Uninstall torch, torchvision and torchaudio, and install them with the command for CUDA from "
    f"https://pytorch.org/get-started/locally/. {TORCH_FOR_GPUS}"
)
COPY_PYTHON_FOLDERS = (
    "Copy the folders `include` and `libs` from a full Python of this version to beside python.exe."
)
DEVELOPER_PROMPT = (
    'Install Visual Studio\'s Build Tools with "Desktop development with C++", and work in its '
    '"x64 Native Tools Command Prompt", after: set DISTUTILS_USE_SDK=1'
)

# For the example of a warning, which is an error only where the missing part is then used.
THEN_IT_FAILS = "\nNameError: name '_C' is not defined"

CUDAS = ("nvcc", "torch", "torch_cuda", "driver")

# What follows a file's name: gcc writes :line:column, and nvcc and MSVC (line).
ERROR_AT_LINE = r"(?::\d+(?::\d+)?|\(\d+(?:,\d+)?\)) : (?:fatal |catastrophic )?error"


def in_package_build(values: Values) -> bool:
    return "package_build" in values


def may_be_compiling(values: Values) -> bool:
    """For faults that any program can have. Without a traceback, nothing says otherwise."""
    signs = {"package_build", "extension_build", "build_failed", "triton", "in_cache"}
    return "traceback" not in values or not signs.isdisjoint(values)


def worded(cause: Cause, shows: tuple[str, ...] = (), cure: str = "", **blanks: str) -> Cause:
    """A cause that the doctor also reports, with what a log can say in its blanks."""
    message, fix = cause.message, cause.fix
    for name, text in ({"lacking": ""} | blanks).items():
        message, fix = (each.replace(f"{{{name}}}", text) for each in (message, fix))
    return replace(cause, message=message.rstrip(), fix=fix, shows=shows, cure=cure)
