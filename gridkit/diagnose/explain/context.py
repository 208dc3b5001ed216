"""The versions that a log states: in a collect_env block, or from nvcc and nvidia-smi."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Fact:
    name: str
    keyword: bytes
    pattern: re.Pattern[str]


def _fact(name: str, keyword: str, pattern: str) -> Fact:
    return Fact(name, keyword.encode(), re.compile(pattern, re.IGNORECASE))


_NUMBER = r"(\d{1,4}\.\d{1,3}(?:\.\d{1,4})?)"

# A GPU's name is not among these: it does not tell the capability.
FACTS = (
    _fact("torch", "pytorch version", r"PyTorch version:? +(\d[\w.+]*)"),
    _fact("torch_cuda", "used to build pytorch", rf"CUDA used to build PyTorch: +{_NUMBER}"),
    _fact("torch_cuda", "used to compile pytorch", rf"used to compile PyTorch \({_NUMBER}"),
    _fact("nvcc", "cuda runtime version", rf"CUDA runtime version: +{_NUMBER}"),
    _fact("nvcc", "cuda compilation tools", rf"release {_NUMBER}"),
    _fact("nvcc", "the detected cuda version", rf"detected CUDA version \({_NUMBER}"),
    _fact("torch_cuda", "same cuda versions.', '", rf"versions\.', '[\d.]+', '{_NUMBER}"),
    _fact("nvcc", "same cuda versions.', '", rf"versions\.', '{_NUMBER}"),
    _fact("driver", "driver version:", r"driver version: +(\d{3}\.[\d.]+)"),
    _fact("gcc", "gcc version:", rf"GCC version: .*?{_NUMBER}\s*(?:\d{{8}}.*)?$"),
    _fact("libc", "libc version:", rf"Libc version: glibc-{_NUMBER}"),
    # These say only that the log is of a certain kind.
    _fact("extension_build", 'cpp_extension.py", line', r"(line) \d"),
    _fact("isolated_build", "pip-build-env-", r"(pip)-build-env-"),
    _fact("package_build", 'setup.py", line', r"(line) \d"),
    _fact("package_build", "did not run successfully", r"(did) not run"),
    _fact("traceback", '.py", line ', r"(line) \d"),
)

LABELS = {
    "torch": "torch",
    "torch_cuda": "torch's CUDA",
    "nvcc": "nvcc",
    "driver": "driver",
    "gcc": "gcc",
    "libc": "glibc",
}
