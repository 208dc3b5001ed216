"""Failures of the linker on Linux."""

from gridkit.base.findings import Code
from gridkit.diagnose.causes import Cause
from gridkit.diagnose.explain.rule import Rule
from gridkit.diagnose.explain.rules.common import BUILD_AGAIN, FINDS_TOOLS, REBUILD

RULES = (
    Rule(
        [r"cannot find -lcuda\b(?![\w-])"],
        [
            Cause(
                Code.SYSTEM_LIBRARY,
                "the project links the driver's library, which a machine without a driver lacks.",
                "For the link only: LIBRARY_PATH=$CUDA_HOME/lib64/stubs, in conda "
                "$CONDA_PREFIX/lib/stubs, or in WSL /usr/lib/wsl/lib. Never put stubs on "
                "LD_LIBRARY_PATH, which the linker does not search anyway.",
            )
        ],
        examples=[("/usr/bin/ld: cannot find -lcuda: No such file or directory", "stubs")],
    ),
    Rule(
        [r"cannot find -l(?P<name>(?:torch|c10|caffe2)\w*)"],
        [
            Cause(
                Code.SYSTEM_LIBRARY,
                "torch's own lib{name}.so is missing: torch is a CPU build, of another release "
                "than "
                "the build folder, or damaged.",
                f"Reinstall torch as a CUDA build, {REBUILD}",
                ("torch",),
            )
        ],
        examples=["/usr/bin/ld: cannot find -ltorch_cuda"],
    ),
    Rule(
        [
            r"cannot find -l(?!cuda\b)(?P<name>[\w.+-]+)",
            r"library not found for -l(?P<name>[\w.+-]+)",
        ],
        [
            Cause(
                Code.SYSTEM_LIBRARY,
                "the linker does not find lib{name}.so.",
                "Put its folder on LIBRARY_PATH, or install its development package. conda has "
                "lib where torch expects lib64. NVIDIA's wheels have only numbered names, and need "
                "a link without the number: find / -name lib{name!q}'.so*' 2>/dev/null",
                cure=FINDS_TOOLS,
                curable=lambda values: values["name"].startswith("cudart"),
            )
        ],
        examples=[
            ("/usr/bin/ld: cannot find -lcudart", "libcudart.so"),
            "ld: library not found for -lomp",
        ],
    ),
    Rule(
        [
            r"compiler_compat/ld: (?:cannot find /|.*(?:unable to initialize decompress|file "
            r"format not|unknown type))",
        ],
        [
            Cause(
                Code.HOST_TOOLCHAIN,
                "conda's own linker does not go with this system's compiler.",
                "Rename $CONDA_PREFIX/compiler_compat/ld for the build, so that the system's is "
                "used.",
            )
        ],
        examples=["env/compiler_compat/ld: cannot find /lib64/libpthread.so.0"],
    ),
    Rule(
        [r"undefined reference to [`'](?:at|c10|torch)::"],
        [
            Cause(
                Code.TORCH_ABI,
                "objects that were built against another torch or C++ ABI are being linked.",
                f"With this torch and its value of _GLIBCXX_USE_CXX11_ABI, {REBUILD}",
                ("torch",),
                cure=BUILD_AGAIN,
            )
        ],
        examples=["k.cpp:(.text+0x1): undefined reference to `c10::Error::Error(std::string)'"],
    ),
    Rule(
        [r"undefined reference to .*@+(?:GLIBC|GLIBCXX|CXXABI)_"],
        [
            Cause(
                Code.SYSTEM_LIBRARY,
                "a library needs a newer glibc or libstdc++ than the linker found.",
                "Do not mix conda's compilers and libraries with the system's. In conda: conda "
                "install -c conda-forge libstdcxx sysroot_linux-64",
            )
        ],
        examples=["ld: libtiff.so: undefined reference to `std::__throw_bad_array@GLIBCXX_3.4.29'"],
    ),
    Rule(
        [r"undefined reference to", r"hidden symbol .* isn't defined", r"multiple definition of"],
        [
            Cause(
                Code.SOURCE_OR_HEADERS,
                "the link lacks a definition, or has it twice. From CUDA 13, that happens when a "
                "template kernel is launched outside the file that defines it; else a source or a "
                "library is left out.",
                "For a kernel, pass -static-global-template-stub=false to nvcc, or keep each "
                "launch in the kernel's file. Else correct the sources and libraries in setup.py.",
                ("nvcc",),
            )
        ],
        examples=[
            ("k.cpp:(.text+0x1): undefined reference to `void fill<float>(float*)'", "stub=false"),
            "ld: k.so: hidden symbol `_Z4fill' isn't defined",
            "k.cu:(.text+0x0): multiple definition of `fill'",
        ],
        fallback=True,
    ),
    Rule(
        [r"relocation truncated to fit"],
        [
            Cause(
                Code.ARCH_REQUEST,
                "the binary has grown beyond the 2 GB that the linker can address.",
                "Set TORCH_CUDA_ARCH_LIST to the GPUs that you have, and build without -g.",
            )
        ],
        examples=["crti.o:(.init+0x7): relocation truncated to fit: R_X86_64_GOTPCREL"],
    ),
    Rule(
        [r"recompile with -fPIC"],
        [
            Cause(
                Code.SOURCE_OR_HEADERS,
                "an object or a static library was compiled without -fPIC.",
                "Build the one that the line names again with it, or link its shared form.",
            )
        ],
        examples=["ld: libk.a(k.o): relocation R_X86_64_32 can not be used; recompile with -fPIC"],
    ),
)
