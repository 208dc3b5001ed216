"""The environment variables that steer a project's build, such as APEX_CUDA_EXT."""

import re
from collections.abc import Collection, Mapping

from gridkit.base.masking import masked

# Build tools read these on the project's behalf.
_OF_THE_TOOLS = ("CFLAGS", "CMAKE_ARGS", "CPPFLAGS", "CXXFLAGS", "NVCC_PREPEND_FLAGS")
# These describe the machine or the shell, which a rebuild observes anew.
_OF_THE_MACHINE = re.compile(
    r"PATH|HOME|USER|LOGNAME|HOSTNAME|PWD|SHELL|TERM|LANG|TMPDIR|TE?MP|CC|CXX|CI|CPATH|VIRTUAL_ENV"
    r"|FORCE_CUDA|CUDA_(HOME|PATH|ROOT|VERSION|VISIBLE_DEVICES)|CUDAHOSTCXX|NVCC_APPEND_FLAGS"
    r"|(LD_)?LIBRARY_PATH|PYTHON\w*|_?(CONDA|GRIDKIT|LC|NVIDIA|PIP|SLURM|SSH|UV|XDG)_\w*"
    r"|\w*(JOBS|THREADS|PARALLEL|PROXY)\w*|(\w*_|CUDA)?ARCH(S|ITECTURES?)?(_\w*)?",
    re.IGNORECASE,
)
_SECRET_NAME = re.compile(
    r"TOKEN|SECRET|PASS|KEY|AUTH|CRED|COOKIE|LOGIN|LICEN[CS]E|(\b|_)(PAT|PWD?)\b", re.I
)
_RANDOM_LOOKING = re.compile(r"(?=[a-zA-Z]*\d)[a-zA-Z\d]{20}")
_PLAIN_VALUE = re.compile(r"[a-zA-Z_,; -]{0,40}|[\d.,; +-]{1,20}")


def find(env: Mapping[str, str], asked_for: Collection[str], build_script: str) -> dict[str, str]:
    """Those of `env` that the project asked for, or that its build files name or begin."""
    named = {*re.findall(r"""(?:["']|ENV\{)([A-Z][A-Z\d_]+)["'}]""", build_script), *asked_for}
    starts = tuple(re.findall(r"""["']([A-Z][A-Z\d_]+_)["'{%]""", build_script))
    return {
        name: value
        for name, value in sorted(env.items())
        if (name in named or name in _OF_THE_TOOLS or name.startswith(starts))
        and not _OF_THE_MACHINE.fullmatch(name)
    }


def untried(env: Mapping[str, str], asked_for: Collection[str], build_script: str) -> list[str]:
    """Those that may turn on what a build left out, each with the value that it is compared to."""
    found = []
    for name in sorted(asked_for):
        compared = re.search(rf"""{re.escape(name)}["'].*?==\s*["'](\w+)["']""", build_script)
        is_tried = env.get(name) == compared[1] if compared else name in env
        if not is_tried and not _OF_THE_MACHINE.fullmatch(name):
            found.append(f"{name}={compared[1]}" if compared else name)
    return found


def may_be_stored(name: str, value: str) -> bool:
    if value.lower() in ("0", "1", "true", "false", "on", "off", "yes", "no"):
        return True
    return not (
        _SECRET_NAME.search(name) or _RANDOM_LOOKING.search(value) or masked(value) != value
    )


def may_be_shared(value: str) -> bool:
    """A word or a number, and no path or address."""
    return bool(_PLAIN_VALUE.fullmatch(value))
