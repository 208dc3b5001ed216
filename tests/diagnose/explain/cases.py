"""Lines as the tools print them, each with its causes and some words that the advice must have."""

CASES = [
    (
        "RuntimeError: ('The detected CUDA version (%s) mismatches the version that was used to "
        "compilePyTorch (%s). Use the same CUDA versions.', '12.9', '13.0')",
        "cuda_version_mismatch",
        "nvcc 12.9, torch's CUDA 13.0",
    ),
    (
        "Minimum and Maximum cuda capability supported by this version of PyTorch is",
        "arch_missing",
        "torch itself",
    ),
    ("RuntimeError: operator torchvision::nms does not exist", "torch_abi", "torchvision"),
    (
        "PyTorch and torchvision were compiled with different CUDA major versions.",
        "cuda_version_mismatch",
        "CUDA_HOME",
    ),
    (
        "k.ptx, line 3; error   : Feature 'cp.async' requires .target sm_80 or higher",
        "arch_request",
        "before sm_80",
    ),
    ("nvcc fatal   : Value 'c++20' is not defined for option 'std'", "host_toolchain", "too old"),
    (
        "nvcc fatal   : Unsupported gpu architecture 'compute_90a'",
        "toolkit_cannot_target",
        "CUDA 12.0 or later",
    ),
    ("slurmstepd: error: Detected 1 oom_kill event in StepId=1.batch.", "build_process", "memory"),
    ("ImportError: _C.so: undefined symbol: cuda_forward", "system_library", "cuda_forward"),
    (
        "ImportError: /h/torch_extensions/a b/op.so: cannot open shared object file",
        "build_process",
        "rm -r '/h/torch_extensions/a b'",
    ),
    (
        "/h/warning/k.cu:3:10: fatal error: cuda_utils.h: No such file",
        "source_or_headers",
        "first compile error",
    ),
    ('"RuntimeError: CUDA error: no kernel image is available\\n",', "arch_missing", "doctor"),
    (
        "RuntimeError: CUDA error: no kernel image is available for execution on the device",
        "arch_missing",
        "gridkit arch",
    ),
    (
        "UserWarning: RTX 5080 with CUDA capability sm_120 is not compatible with this PyTorch",
        "arch_missing",
        "sm_120",
    ),
    (
        "Error in gridding_cuda_forward: invalid device function",
        "arch_missing cuda_version_mismatch",
        "two causes",
    ),
    ("CUDA out of memory, trying to allocate 133792483MiB", "arch_missing", "old wheels"),
    (
        "N > 0 assert faild. CUDA kernel launch blocks must be positive, but got N= 0",
        "arch_missing",
        "empty",
    ),
    ("ValueError: Unknown CUDA arch (10.1) or GPU not supported", "arch_request", "'10.1'"),
    ("IndexError: list index out of range", "arch_request", "untested"),
    (
        "CUDA error: the provided PTX was compiled with an unsupported toolchain.",
        "ptx_too_new",
        "cubin",
    ),
    ("RuntimeError: Not compiled with GPU support", "cpu_only_build", "FORCE_CUDA=1"),
    ("AssertionError: Torch not compiled with CUDA enabled", "cpu_only_build", "torch is a CPU"),
    (
        "ImportError: libtorch_cuda.so: cannot open shared object file",
        "cpu_only_build",
        "Import torch",
    ),
    (
        "nvcc fatal   : Unsupported gpu architecture 'compute_89'",
        "toolkit_cannot_target",
        "CUDA 11.8 or later, or build for 8.6",
    ),
    (
        "nvcc fatal: Unsupported gpu architecture 'compute_70'",
        "toolkit_cannot_target",
        "CUDA 12.9 or older",
    ),
    (
        "The detected CUDA version (10.1) mismatches the version that was used to compile "
        "PyTorch (11.7)",
        "cuda_version_mismatch",
        "nvcc 10.1, torch's CUDA 11.7",
    ),
    (
        "libcusparse.so.12: undefined symbol: __nvJitLinkAddData_12_1",
        "cuda_version_mismatch",
        "nvJitLink",
    ),
    (
        "ImportError: _C.so: undefined symbol: _ZN3c105ErrorC2ENS_14SourceLocationESs",
        "torch_abi",
        "c10::Error::Error(c10::SourceLocation",
    ),
    (
        "ImportError: _C.so: undefined symbol: _Z6launchN2at6TensorE",
        "system_library",
        "launch(at::Tensor)",
    ),
    (
        "ImportError: /lib64/libc.so.6: version `GLIBC_2.32' not found",
        "system_library",
        "GLIBC_2.32",
    ),
    (
        "ImportError: libcusparse.so.10.0: cannot open shared object file",
        "system_library",
        "-name libcusparse.so.10.0",
    ),
    ("ImportError: libc10.so: cannot open shared object file", "system_library", "Import torch"),
    ("/usr/bin/ld: cannot find -lcuda: No such file or directory", "system_library", "stubs"),
    ("/usr/bin/ld: cannot find -lcudart", "system_library", "libcudart.so"),
    (
        "host_config.h:132:2: error: #error -- unsupported GNU version! gcc versions later than "
        "11 are not supported!",
        "host_toolchain",
        "g++-11",
    ),
    (
        "ptxas k.ptx, line 9; fatal   : Unsupported .version 9.1; current version is '9.0'",
        "host_toolchain",
        "one version",
    ),
    (
        "/usr/include/bits/mathcalls.h(79): error: exception specification is incompatible with "
        "that of",
        "host_toolchain",
        "headers",
    ),
    ("OSError: CUDA_HOME environment variable is not set.", "host_toolchain", "nvcc"),
    (
        "gcc: fatal error: cannot execute \u2018cc1plus\u2019: execvp: No such file or directory",
        "host_toolchain",
        "g++",
    ),
    (
        'k.cu(5): error: namespace "thrust" has no member "sort_by_key"',
        "source_or_headers",
        "No setting",
    ),
    (
        "#error C++20 or later compatible compiler is required to use ATen",
        "source_or_headers",
        "-std",
    ),
    (
        "CUDAContext.h:6:10: fatal error: cusparse.h: No such file or directory",
        "source_or_headers",
        "CPATH",
    ),
    (
        "k.cpp:(.text+0x1): undefined reference to `void fill<float>(float*)'",
        "source_or_headers",
        "-static-global-template-stub=false",
    ),
    ("k.cpp:3:10: fatal error: THC/THC.h: No such file or directory", "source_or_headers", "THC"),
    ("The NVIDIA driver on your system is too old (found version 11040)", "driver", "cannot help"),
    ("Error 804: forward compatibility was attempted on non supported HW", "driver", "compat"),
    ("CUDA_ERROR_STUB_LIBRARY", "driver", "stubs"),
    ("ImportError: libcuda.so.1: cannot open shared object file", "driver", "--gpus all"),
    ("Failed to initialize NVML: Driver/library version mismatch", "driver", "Reboot"),
    ("c++: fatal error: Killed signal terminated program cc1plus", "build_process", "MAX_JOBS"),
    ("Killed", "build_process", "memory"),
    (
        "k.cu:9:1: fatal error: error writing to /tmp/cc.s: No space left on device",
        "build_process",
        "TMPDIR",
    ),
    ('File "torch/utils/file_baton.py", line 42, in wait', "build_process", "lock"),
    (
        "RuntimeError: Input type (torch.cuda.DoubleTensor) and weight type "
        "(torch.cuda.FloatTensor) should be the same",
        "dtype",
        "NumPy",
    ),
    ("RuntimeError: expected scalar type Half but found Float", "dtype", "autocast"),
    (
        "RuntimeError: mat1 and mat2 must have the same dtype, but got Double and Float",
        "dtype",
        ".float()",
    ),
    ("\"mish\" not implemented for 'Half'", "dtype", "no kernel for Half"),
    ("ImportError: /env/ops/_C.so: file too short", "unreadable", "again"),
]

HARMLESS = """\
UserWarning: TORCH_CUDA_ARCH_LIST is not set, all archs for visible cards are included
UserWarning: The detected CUDA version (12.1) has a minor version mismatch with the version
UserWarning: There are no g++ version bounds defined for CUDA version 12.1
g++ -Werror=format-security -c src/error.cpp -o error.o
ops.h:9:5: warning: 'type' is deprecated: error: use scalar_type [-Wdeprecated-declarations]
    9 |     AT_ERROR("Not compiled with GPU support");
k.cu(7): warning #177-D: variable "error" was declared but never referenced
      TORCH_CHECK(ok, "invalid device function");
    raise AssertionError("Torch not compiled with CUDA enabled")
Input type (torch.HalfTensor) and weight type (torch.cuda.HalfTensor) should be the same
torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 GiB
  File "train.py", line 3, in <module>
IndexError: list index out of range
W dso_loader.cc:64] dlerror: libnvinfer.so.7: cannot open shared object file
cpp_extension.py:1967: UserWarning: this names the builder, and is no frame of it
zipfile.BadZipFile: File is not a zip file
ModuleNotFoundError: No module named 'torch'
Successfully installed ops-1.0
"""
