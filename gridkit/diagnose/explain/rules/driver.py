"""A driver that is missing, too old or broken, and GPUs that it does not show."""

from gridkit.base.findings import Code
from gridkit.diagnose.causes import Cause
from gridkit.diagnose.explain.rule import InWarnings, Rule, Says
from gridkit.diagnose.explain.rules.common import (
    GET_TORCH_ON_WINDOWS,
    WITHOUT_A_GPU,
    in_package_build,
)
from gridkit.system.machine.driver import DRIVER_ERRORS
from gridkit.system.python.torch_fit import GET_TORCH

_WHICH_LIBCUDA = " `gridkit doctor` shows which libcuda is loaded."


def _driver_error(number: int, extra: str = "") -> Cause:
    meaning, fix = DRIVER_ERRORS[number]
    return Cause(Code.DRIVER, f"{meaning}.", f"{fix}{extra}", ("driver",))


RULES = (
    Rule(
        [
            r"libcuda\.so[.\d]*: cannot open shared object",
            r"Found no NVIDIA driver",
            r"libnvidia-ml\.so[.\d]*: cannot open shared object",
            r"could not select device driver",
            r"PTX JIT compiler library not found",
        ],
        [
            Cause(
                Code.DRIVER,
                "there is no NVIDIA driver here, or the loader does not find it.",
                "Install it or use a GPU node. Start a container with --gpus all, which needs "
                "NVIDIA's container toolkit, or with --nv. If nvidia-smi works, put the folder of "
                "libcuda.so.1 on LD_LIBRARY_PATH; in WSL it is /usr/lib/wsl/lib. A build without "
                "a GPU needs TORCH_CUDA_ARCH_LIST.",
                cure=WITHOUT_A_GPU,
                curable=in_package_build,
                on_windows="Install NVIDIA's driver. Without an NVIDIA GPU, have the program use "
                "the CPU.",
            )
        ],
        examples=[
            ("ImportError: libcuda.so.1: cannot open shared object file", "--gpus all"),
            "RuntimeError: Found no NVIDIA driver on your system.",
            "RuntimeError: CUDA error: PTX JIT compiler library not found",
            "load library failed: libnvidia-ml.so.1: cannot open shared object file",
            'Error response from daemon: could not select device driver "" with capabilities',
        ],
    ),
    Rule(
        [
            r"driver on your system is too old",
            r"driver version is insufficient",
            r"ERROR_?INSUFFICIENT_?DRIVER",
            r"device kernel image is invalid",
            r"CUDA_ERROR_INVALID_IMAGE",
            r"unsatisfied condition: cuda>=",
        ],
        [
            Cause(
                Code.DRIVER,
                "the driver is missing, or older than the CUDA that the program was built with.",
                f"Upgrade it (525 or later for CUDA 12, 580 for CUDA 13), or {GET_TORCH}. If torch "
                "is what fails, rebuilding an extension cannot help.",
                ("driver", "torch_cuda"),
                on_windows="Upgrade it, or install a torch for the CUDA version that nvidia-smi "
                "prints or an older one.",
            )
        ],
        examples=[
            ("The NVIDIA driver on your system is too old (found version 11040)", "cannot help"),
            "CUDA driver version is insufficient for CUDA runtime version",
            "cudaErrorInsufficientDriver",
            "cuModuleLoadDataEx failed with error CUDA_ERROR_INVALID_IMAGE",
            "RuntimeError: CUDA error: device kernel image is invalid",
            "nvidia-container-cli: requirement error: unsatisfied condition: cuda>=12.4",
        ],
        in_warnings=InWarnings.ERROR,
    ),
    Rule(
        [r"is a stub library", r"ERROR_?STUB_?LIBRARY"],
        [_driver_error(34, _WHICH_LIBCUDA)],
        examples=["CUDA driver is a stub library", ("CUDA_ERROR_STUB_LIBRARY", "stubs")],
        in_warnings=InWarnings.ERROR,
    ),
    Rule(
        [r"forward compatibility was attempted", r"COMPAT_NOT_SUPPORTED_ON_DEVICE"],
        [_driver_error(804, _WHICH_LIBCUDA)],
        examples=[
            ("Error 804: forward compatibility was attempted on non supported HW", "compat"),
            "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE",
        ],
        in_warnings=InWarnings.ERROR,
    ),
    Rule(
        [
            r"Driver/library version mismatch",
            r"unsupported display driver",
            r"SYSTEM_DRIVER_MISMATCH",
        ],
        [_driver_error(803, _WHICH_LIBCUDA)],
        examples=[
            ("Failed to initialize NVML: Driver/library version mismatch", "Reboot"),
            "Error 803: system has unsupported display driver / cuda driver combination",
            "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
        ],
        in_warnings=InWarnings.ERROR,
    ),
    Rule(
        [r"system not yet initialized"],
        [_driver_error(802)],
        examples=["Error 802: system not yet initialized"],
        in_warnings=InWarnings.ERROR,
    ),
    Rule(
        [r"busy or unavailable"],
        [_driver_error(46)],
        examples=["RuntimeError: CUDA error: all CUDA-capable devices are busy or unavailable"],
    ),
    Rule(
        [
            r"CUDA unknown error",
            r"Unexpected error from cudaGetDeviceCount",
            r"CUDA driver initialization failed",
            r"Failed to initialize NVML: (?:Unknown Error|GPU access blocked)",
        ],
        [
            Cause(
                Code.DRIVER,
                "the driver does not start.",
                "Reboot, or restart the container, and check nvidia-smi. After a suspend: sudo "
                "rmmod nvidia_uvm && sudo modprobe nvidia_uvm. Under WSL, update the driver of "
                "Windows and Docker Desktop, and install no driver in Linux.",
                ("driver",),
            )
        ],
        examples=[
            "RuntimeError: CUDA unknown error - this may be due to an incorrectly set up",
            "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 500: named symbol",
            "RuntimeError: CUDA driver initialization failed, you might not have a CUDA gpu.",
            "Failed to initialize NVML: Unknown Error",
        ],
        in_warnings=InWarnings.ERROR,
    ),
    Rule(
        [
            r"invalid device ordinal",
            r"\b0 active drivers",
            r"ERROR_?NO_?DEVICE",
            r"No CUDA GPUs are available",
            r"no CUDA-capable device is",
            r"couldn't communicate with the NVIDIA",
        ],
        [
            Cause(
                Code.DRIVER,
                "the GPU is not visible: the driver is not running, or it hides it.",
                "Check nvidia-smi and CUDA_VISIBLE_DEVICES, and that the job was given a GPU.",
                cure=WITHOUT_A_GPU,
                curable=in_package_build,
            )
        ],
        examples=[
            "RuntimeError: CUDA error: invalid device ordinal",
            "RuntimeError: 0 active drivers ([]). There should only be one.",
            "cudaErrorNoDevice",
            "RuntimeError: No CUDA GPUs are available",
            "cuda runtime error (100) : no CUDA-capable device is detected",
            "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.",
        ],
    ),
    Rule(
        [
            r"Error: .*torch\.cuda\.is_available\(\) (?:is|should be True but is) False",
            r"Error: Torch is not able to use GPU",
            r"Error: (?:No )?CUDA (?:is not available|unavailable|device (?:found|available))",
        ],
        [
            Cause(
                Code.DRIVER,
                "torch sees no GPU. The driver is missing or too old, or torch is a CPU build.",
                f"Check that nvidia-smi works. Then upgrade the driver, or {GET_TORCH}.",
                ("torch", "driver"),
                on_windows=f"Install or upgrade NVIDIA's driver. {GET_TORCH_ON_WINDOWS}",
            )
        ],
        examples=[
            "RuntimeError: Attempting to deserialize object on a CUDA device but "
            "torch.cuda.is_available() is False.",
            "RuntimeError: Torch is not able to use GPU",
            "AssertionError: CUDA is not available",
        ],
        says=Says.SYMPTOM,
    ),
    Rule(
        [r"eglInitialize\(\) failed", r"Failed to initialize EGL", r"Could not initialize OptiX"],
        [
            Cause(
                Code.DRIVER,
                "the driver's graphics libraries are missing, as on many servers.",
                "Start a container with NVIDIA_DRIVER_CAPABILITIES=all, or install the driver with "
                "its OpenGL files. nvdiffrast needs none with RasterizeCudaContext in place of "
                "RasterizeGLContext.",
            )
        ],
        examples=[
            "[F glutil.cpp:338] eglInitialize() failed",
            "RuntimeError: Failed to initialize EGL",
            "RuntimeError: Could not initialize OptiX!",
        ],
    ),
)
