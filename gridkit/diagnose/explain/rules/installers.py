"""What pip and uv do around a build: isolating it, finding wheels, and downloading."""

from gridkit.base.findings import Code
from gridkit.diagnose.causes import Cause, Values
from gridkit.diagnose.explain.names import KERNEL_PACKAGES
from gridkit.diagnose.explain.rule import Rule, Says
from gridkit.diagnose.explain.rules.common import INSTALL, in_package_build

_BRINGS_REQUIREMENTS = f"{INSTALL} builds with your torch, and fetches what the build needs."
_PACKAGES = {"pkg_resources": "setuptools<81", "skbuild": "scikit-build", "distutils": "setuptools"}
_NO_TORCH = Cause(
    Code.BUILD_PROCESS,
    "setup.py cannot import torch: pip and uv build in an isolated environment, and before they "
    "install anything else.",
    "Install torch, setuptools and wheel first. Then install the package with a command of its "
    "own, and add --no-build-isolation.",
    cure=_BRINGS_REQUIREMENTS,
)


def _may_be_a_build(values: Values) -> bool:
    """Without a traceback, there is nothing to say otherwise."""
    return in_package_build(values) or "isolated_build" in values or "traceback" not in values


def _no_wheel(package: str) -> list[str]:
    return [
        rf"No matching distribution found for {package}",
        rf"Distribution `{package}.*can't be installed",
    ]


RULES = (
    Rule(
        [
            r"No module named '?torch'?(?![\w.])",
            r"Unable to import torch.*pre-compil",
            r"`torch`, but doesn't declare it as a build",
        ],
        [_NO_TORCH],
        examples=[
            "Getting requirements to build wheel ... error\n"
            "ModuleNotFoundError: No module named 'torch'",
            "AssertionError: Unable to import torch, so pre-compiling ops is impossible",
            ("depends on `torch`, but doesn't declare it as a build dependency", "[tool.uv]"),
        ],
        harmless=["File \"train.py\", line 3\nModuleNotFoundError: No module named 'torch'"],
        applies=_may_be_a_build,
    ),
    Rule(
        [
            r"Error: .*torch\b.*(?:n't find|not (?:be )?(?:found|installed)|is required|first\b)",
            r"Error: .*(?:install|not find|n't find|to import) (?:py)?torch\b",
            r"No package metadata was found for torch\b",
        ],
        [_NO_TORCH],
        examples=[
            f"Getting requirements to build wheel ... error\n{error}"
            for error in (
                "ImportError: ops requires PyTorch >=1.6.0, but couldn't find the module",
                "RuntimeError: Please install PyTorch before this package",
                "No package metadata was found for torch",
            )
        ],
        applies=lambda values: "isolated_build" in values and "extension_build" not in values,
    ),
    Rule(
        [
            r"No module named '?(?P<module>packaging|wheel|setuptools|numpy|psutil|Cython|pybind11"
            r"|ninja|skbuild|distutils|pip|pkg_resources|setuptools_scm|hatchling|cmake)(?![\w.])",
            r"invalid command 'bdist_(?P<module>wheel)'",
        ],
        [
            Cause(
                Code.BUILD_PROCESS,
                "setup.py needs {module}, which the build's environment lacks.",
                "Run `python -m pip install {package!q}`, and install again with "
                "--no-build-isolation.",
                cure=_BRINGS_REQUIREMENTS,
            )
        ],
        examples=[
            (
                "build_meta.py\nModuleNotFoundError: No module named 'pkg_resources'",
                "setuptools<81",
            ),
            ("running egg_info\nerror: invalid command 'bdist_wheel'", "pip install wheel"),
        ],
        applies=in_package_build,
        derive={"package": lambda values: _PACKAGES.get(values["module"], values["module"])},
    ),
    Rule(
        [r"was declared with `match-runtime"],
        [
            Cause(
                Code.BUILD_PROCESS,
                "uv can match a build's torch to the project's only for a package whose metadata "
                "it knows without building it.",
                'Under [tool.uv.extra-build-dependencies], write the exact version, as in "torch=='
                '2.8.0", in place of match-runtime. Or give the metadata under '
                "[[tool.uv.dependency-metadata]]. If this worked before, try another uv.",
            )
        ],
        examples=[
            "Extra build requirement `torch` was declared with `match-runtime\n = true`, but"
        ],
    ),
    Rule(
        [
            r"error: <urlopen error",
            r"error: Remote end closed connection",
            r"^error: \[Errno \d+\] Connection",
            r"error: The read operation timed out",
            r"URLError: <urlopen",
            r"fatal: unable to access 'http",
            r"Each download failed",
        ],
        [
            Cause(
                Code.BUILD_PROCESS,
                "the build downloads a wheel or a source of its own, and that failed.",
                "Try again, or set https_proxy. If the log gives a wheel's URL, fetch that file "
                "elsewhere and install it with pip.",
            )
        ],
        examples=[
            f"python setup.py bdist_wheel did not run successfully.\n{error}"
            for error in (
                "error: <urlopen error [Errno 104] Connection reset by peer>",
                "error: Remote end closed connection without response",
                "error: [Errno 110] Connection timed out",
                "urllib.error.URLError: <urlopen error timed out>",
                "fatal: unable to access 'https://example.org/k.git/': Could not resolve host",
                "error: The read operation timed out",
                "Each download failed!",
            )
        ],
        harmless=['File "train.py", line 3\nurllib.error.URLError: <urlopen error timed out>'],
        applies=lambda values: in_package_build(values) or "cmake_failed" in values,
    ),
    Rule(
        [r"Unicode(?:De|En)codeError: '[\w-]+' codec"],
        [
            Cause(
                Code.BUILD_PROCESS,
                "the build cannot decode a file or the compiler's output.",
                "Set PYTHONUTF8=1 and LC_ALL=C.UTF-8, and build again.",
                on_windows="Set PYTHONUTF8=1 for a file. For the compiler, set VSLANG=1033, with "
                "Visual Studio's English language pack installed.",
            )
        ],
        examples=["File \"setup.py\", line 3\nUnicodeDecodeError: 'gbk' codec can't decode byte"],
        harmless=["File \"data.py\", line 3\nUnicodeDecodeError: 'gbk' codec can't decode byte"],
        applies=lambda values: in_package_build(values) or "extension_build" in values,
        says=Says.SYMPTOM,
    ),
    Rule(
        _no_wheel(r"triton(?![\w-])"),
        [
            Cause(
                Code.PACKAGE_MISMATCH,
                "Triton has no wheel of this version for this system and Python.",
                "On Windows, install triton-windows in its place. On macOS, leave it out. Else "
                "take a version that has a wheel for this Python.",
            )
        ],
        examples=[
            "ERROR: No matching distribution found for triton==2.1.0",
            "error: Distribution `triton==2.1.0 @ registry` can't be installed because",
        ],
        says=Says.SYMPTOM,
    ),
    Rule(
        _no_wheel(
            rf"(?P<package>(?:{KERNEL_PACKAGES}|torch\w*|nvidia|[\w-]+-cu(?:da)?\d+)\b[\w-]*)"
        ),
        [
            Cause(
                Code.PACKAGE_MISMATCH,
                "the index has no wheel of {package} in this version for this Python and system.",
                "Use a Python for which it has one. A version with a + in it, such as +cu121, is "
                "only on the project's own index: add that. Else build it from source.",
            )
        ],
        examples=[
            ("ERROR: No matching distribution found for spconv-cu113", "spconv-cu113"),
            "error: Distribution `torch==2.5.1 @ registry` can't be installed because",
        ],
        says=Says.SYMPTOM,
    ),
    Rule(
        [r"find a build variant for", r"does not have (?:one of )?build(?: variants?)?: torch\d"],
        [
            Cause(
                Code.PACKAGE_MISMATCH,
                "the kernel's repository has no build for this torch, CUDA and system.",
                "Install a torch for which it has one, such as those in the message, or take a "
                "later revision of the kernel. Else choose another implementation, such as sdpa.",
                ("torch",),
            )
        ],
        examples=[
            "Cannot find a build variant for this system in kernels-community/ops",
            "FileNotFoundError: Kernel `org/ops` does not have build: torch29-cxx11-cu128",
        ],
    ),
)
