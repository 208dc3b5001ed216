"""What a log states besides its errors: versions, the system, and how the build ended."""

from dataclasses import dataclass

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
