"""gridkit's commands, as they can be pasted into a shell."""

import shlex
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from gridkit.system.machine.arch import format_list
from gridkit.system.machine.gpus import Gpu
from gridkit.system.python.interpreter import Python

UNKNOWN_SOURCE = "<its source>"


def gridkit(words: str, gpus: Iterable[Gpu] = (), python: str | Path = sys.executable) -> str:
    """`words` are quoted already. --gpu overrules settings that are left in the shell."""
    on_path = shutil.which("gridkit")
    is_this_pythons = on_path and Path(on_path).parent == Path(python).parent
    program = "gridkit" if is_this_pythons else f"{shlex.quote(str(python))} -m gridkit"
    capabilities = format_list(sorted({gpu.capability for gpu in gpus}))
    option = f" --gpu {shlex.quote(capabilities)}" if capabilities else ""
    return f"{program} {words}{option}"


def editable_install(
    folder: str, gpus: Iterable[Gpu] = (), python: str | Path = sys.executable
) -> str:
    return gridkit(f"install -e {shlex.quote(folder)}", gpus, python)


def pip(python: Python, action: str, *words: str) -> str:
    """uv's environments have no pip of their own."""
    if python.made_by_uv and "pip" not in python.packages:
        return shlex.join(["uv", "pip", action, "--python", str(python.executable), *words])
    unasked = ["-y"] if action == "uninstall" else []
    return shlex.join([str(python.executable), "-m", "pip", action, *unasked, *words])
