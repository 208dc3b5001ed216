"""What a log states besides its errors: versions, the system, and how the build ended."""

from dataclasses import dataclass

from gridkit.diagnose.explain.asides import ARCH_VARIABLES
from gridkit.diagnose.explain.names import KERNEL_PACKAGES
from gridkit.diagnose.explain.phrase import Phrase


@dataclass(frozen=True, eq=False)
class Fact:
    """Its value is the pattern's group `value`, or "yes" without one."""

    name: str
    phrase: Phrase


def _facts(name: str, *patterns: str) -> list[Fact]:
    return [Fact(name, Phrase(pattern)) for pattern in patterns]


_NUMBER = r"(?P<value>\d{1,4}\.\d{1,3}(?:\.\d{1,4})?)"

# A GPU's name is not among these: it does not tell the capability.
FACTS = (
    *_facts("torch", r"PyTorch version:? (?P<value>\d[\w.+]*)"),
    *_facts(
        "torch_cuda",
        rf"CUDA used to build PyTorch: {_NUMBER}",
        rf"used to compile PyTorch \({_NUMBER}",
        rf"same CUDA versions\.', '[\d.]+', '{_NUMBER}",
    ),
    *_facts(
        "nvcc",
        rf"CUDA runtime version: {_NUMBER}",
        rf"Cuda compilation tools, release {_NUMBER}",
        rf"detected CUDA version \({_NUMBER}",
        rf"same CUDA versions\.', '{_NUMBER}",
    ),
    *_facts("driver", r"driver version: (?P<value>\d{3}\.[\d.]+)"),
    *_facts("gcc", rf"GCC version: .*?{_NUMBER}\s*(?:\d{{8}}.*)?$"),
    *_facts("libc", rf"Libc version: glibc-{_NUMBER}"),
    *_facts("capability", rf"which is of (?:cuda|compute) capability (?:\(CC\) )?{_NUMBER}"),
    *_facts("newest_capability", rf"version of PyTorch is \([\d.]+\) - \({_NUMBER}"),
    *_facts(
        "arch_variable",
        r"Error: .*\b(?=(?P<value>(?-i:(?!TORCH_|CMAKE_)[A-Z_]+)))[A-Z]+_CUDA_ARCH",
    ),
    *_facts(
        "arch_project", *(rf"[/\\](?=(?P<value>{name})){name}[/\\]" for name in ARCH_VARIABLES)
    ),
    *_facts(
        "in_cache",
        r"(?P<value>triton)[/\\]+runtime[/\\]+cache\.py",
        r"(?P<value>triton)\W+compiler\W+compiler\.py\", line \d+, in (?:__init__|<dictcomp>)",
        r"(?P<value>inductor)[/\\]+(?:code|remote_)cache\.py\", line \d+, in _*(?:lookup|get|decode"
        r"|write_atomic|iterate)",
    ),
    # These say only that the log is of a certain kind.
    *_facts(
        "windows",
        r"\\site-packages\\",
        r":\\+Users\\",
        r":\\+Program Files",
        r"WinError",
        r"win[-_]amd64",
        r"\.exe\b",
        r"DLL load failed",
        r"error C\d{4}",
        r"error LNK",
    ),
    *_facts("extension_build", r"cpp_extension\.py\", line \d", r"arch_list\[-1\]"),
    *_facts("isolated_build", r"pip-build-env-", r"build_meta", r"Getting requirements to build"),
    *_facts("isolated_torch", r"(?:pip-build-env-|builds-v\d)\S*cpp_extension\.py"),
    *_facts("uv", r"The build backend returned", r"Call to `\S+` failed", r"doesn't declare it as"),
    *_facts("triton", r"triton[/\\]+(?:runtime|compiler|backends)", r"PTXASError", r"Triton PTX"),
    *_facts("triton", r"compile-ptx-src-"),
    *_facts("triton_is_optional", r"Triton is not available", r"_is_triton_available"),
    *_facts("nvcc_ran", r"bin[/\\]+nvcc", r"tmpxft_"),
    *_facts("cmake_failed", r"CMake Error", r"Configuring incomplete"),
    *_facts("cmake_done", r"Configuring done"),
    *_facts("kernel_package", rf"-packages[/\\]+(?:{KERNEL_PACKAGES})\w*[/\\]\S*\.py\", line \d"),
    *_facts(
        "package_build",
        r"setup\.py\", line \d",
        r"did not run successfully",
        r"egg_info",
        r"build_meta",
        r"running build_ext",
    ),
    *_facts(
        "calls_compiled",
        r"getattr\(_C,",
        r"= _C\.\w+\(",
        r"return _C\.\w+\(",
        r"_cuda\.\w+\(",
        r"_ext\.\w+\(",
        r"_backend\.\w+\(",
        r"= rasterizer\(",
    ),
    *_facts("traceback", r"\.py\", line \d"),
    *_facts(
        "build_failed",
        r"ninja: build stopped",
        r"Error compiling objects",
        r"Error building extension",
        r"Failed (?:building wheel|to build)",
        r"error: command ",
        r"did not run successfully",
        r"make(?:\[\d+\])?: \*\*\*",
        r"Configuring incomplete",
        r"\.\.\. Failed!",
    ),
)

SUCCESSES = tuple(
    map(
        Phrase,
        [
            r"Successfully (?:installed|built) \w",
            r"Finished processing dependencies",
            r"Time to load \w+ op",
        ],
    )
)

LABELS = {
    "torch": "torch",
    "torch_cuda": "torch's CUDA",
    "nvcc": "nvcc",
    "driver": "driver",
    "gcc": "gcc",
    "libc": "glibc",
}
