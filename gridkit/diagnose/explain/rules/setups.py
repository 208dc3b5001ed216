"""Builds that stop before any compiler runs: in the metadata, setup.py or ninja's file."""

from gridkit.base.findings import Code
from gridkit.diagnose.causes import Cause
from gridkit.diagnose.explain.rule import Rule, Says
from gridkit.diagnose.explain.rules.common import FINDS_TOOLS, in_package_build

_IN_SETUP = 'File "setup.py", line 47\n'

RULES = (
    Rule(
        [
            r"neither 'setup\.py' nor 'pyproject\.toml' found",
            r"neither `pyproject\.toml` nor `setup\.py`",
        ],
        [
            Cause(
                Code.SOURCE_OR_HEADERS,
                "the folder holds no project. Most often it is a git submodule that is empty.",
                "Check the path. In a git clone, run: git submodule update --init --recursive",
            )
        ],
        examples=[
            "ERROR: Directory 'k': Neither 'setup.py' nor 'pyproject.toml' found",
            "error: /src/k is no Python project, as neither `pyproject.toml` nor `setup.py` are",
        ],
    ),
    Rule(
        [r"setuptools-scm was unable to detect version"],
        [
            Cause(
                Code.BUILD_PROCESS,
                "the project takes its version from git, and this copy has no history.",
                "Build from a git clone with its tags, or set SETUPTOOLS_SCM_PRETEND_VERSION.",
            )
        ],
        examples=["LookupError: setuptools-scm was unable to detect version for /src/ops."],
    ),
    Rule(
        [r"has inconsistent version: expected .*\+", r"metadata version .*\+.* does not match"],
        [
            Cause(
                Code.BUILD_PROCESS,
                "setup.py adds CUDA or a commit to its version, so the installer refuses the "
                "source that the index has.",
                "Install a wheel for your Python and CUDA, or build from a git clone.",
            )
        ],
        examples=[
            "ops.tar.gz has inconsistent version: expected '0.7', but metadata has '0.7+cu118'",
            "Package metadata version `0.7+cu118` does not match given version `0.7`",
        ],
        says=Says.SYMPTOM,
    ),
    Rule(
        [
            r"setup script specifies an absolute path",
            r"Multiple top-level packages discovered",
            r"InvalidVersion: Invalid version",
            r"error in \S+ setup command: ",
        ],
        [
            Cause(
                Code.PACKAGE_MISMATCH,
                "this setuptools refuses what older ones let a setup.py do.",
                "Correct in setup.py what the message names, or install the setuptools of the "
                "project's time and build with --no-build-isolation.",
            )
        ],
        examples=[
            _IN_SETUP + error
            for error in (
                "error: Error: setup script specifies an absolute path:",
                "error: Multiple top-level packages discovered in a flat-layout: ['ops', 'data'].",
                "packaging.version.InvalidVersion: Invalid version: '0.3.0+'",
                "error in ops setup command: 'extras_require' must be a dictionary",
            )
        ],
        applies=in_package_build,
    ),
    Rule(
        [
            r"invalid pyproject\.toml config: `project\.license",
            r"BackendUnavailable: Cannot import",
        ],
        [
            Cause(
                Code.BUILD_PROCESS,
                "the build's back end, usually setuptools, is too old or missing. With "
                "--no-build-isolation, nothing installs it.",
                "Install or upgrade what `requires` in the project's pyproject.toml lists.",
            )
        ],
        examples=[
            "ValueError: invalid pyproject.toml config: `project.license`.",
            "BackendUnavailable: Cannot import 'scikit_build_core.build'",
        ],
    ),
    Rule(
        [
            r"TypeError: unsupported operand type\(s\) for [+/]: 'NoneType' and 'str'",
            r"TypeError: expected (?:str, bytes or os\.PathLike|string or bytes-like) object.*None",
            r"'NoneType' object has no attribute '(?:split|replace|startswith)'",
        ],
        [
            Cause(
                Code.HOST_TOOLCHAIN,
                "probably setup.py found no CUDA: CUDA_HOME or torch.version.cuda is None.",
                "Install a CUDA build of torch and a toolkit of its version, point CUDA_HOME at "
                "that, and build with --no-build-isolation.",
                cure=FINDS_TOOLS,
            )
        ],
        examples=[
            _IN_SETUP + error
            for error in (
                "TypeError: unsupported operand type(s) for +: 'NoneType' and 'str'",
                "TypeError: expected str, bytes or os.PathLike object, not NoneType",
                "AttributeError: 'NoneType' object has no attribute 'split'",
            )
        ],
        harmless=["AttributeError: 'NoneType' object has no attribute 'split'"],
        applies=in_package_build,
        says=Says.GUESS,
    ),
    Rule(
        [r"No such file or directory: 'nvidia-smi'"],
        [
            Cause(
                Code.DRIVER,
                "the program asks nvidia-smi for the GPU, and there is none here.",
                "Work on a machine with a GPU and its driver, or give the project the "
                "architecture in its own setting.",
            )
        ],
        examples=["FileNotFoundError: [Errno 2] No such file or directory: 'nvidia-smi'"],
    ),
    Rule(
        [r"'build\.ninja' still dirty after"],
        [
            Cause(
                Code.BUILD_PROCESS,
                "a file's time is in the future, so ninja starts again and again.",
                "Correct the clock, `touch` the sources, and delete the build folder.",
            )
        ],
        examples=["ninja: error: manifest 'build.ninja' still dirty after 100 tries"],
    ),
    Rule(
        [r"ninja: error: (?:loading |rebuilding )?'?build\.ninja", r"CMakeCache\.txt .*different"],
        [
            Cause(
                Code.BUILD_PROCESS,
                "the build folder is left from another build, or a path has a character that "
                "ninja's file cannot hold.",
                "Delete the build folder, and build in one process, in a path of plain letters.",
            )
        ],
        examples=[
            "ninja: error: build.ninja:9: lexing error",
            "CMake Error: The current CMakeCache.txt directory /b is different than the directory",
        ],
    ),
)
