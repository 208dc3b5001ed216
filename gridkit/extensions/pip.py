"""Runs pip to build a wheel and to install it, with all that it prints in one log."""

import importlib.util
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from packaging.version import Version

from gridkit.toolchain.torch_build import TorchBuild

Progress = Callable[[str, int, int], object]  # The step, how much is done, and of how much.

# `pip wheel` does not know these.
_INSTALL_SWITCHES = (
    "--user",
    "-U",
    "--upgrade",
    "--force-reinstall",
    "--break-system-packages",
    "--no-compile",
    "--no-warn-script-location",
    "-I",
    "--ignore-installed",
)
_INSTALL_OPTIONS = ("-t", "--target", "--prefix", "--root", "--upgrade-strategy")
_NINJA_COUNT = re.compile(rb"\s*\[(\d+)/(\d+)\]")


def for_wheel(arguments: Sequence[str]) -> list[str]:
    """Those of the user's arguments that `pip wheel` takes."""
    kept, words = [], iter(arguments)
    for word in words:
        if word in _INSTALL_OPTIONS:
            next(words, None)  # Its value.
        elif word.partition("=")[0] not in (*_INSTALL_SWITCHES, *_INSTALL_OPTIONS):
            kept.append(word)
    return kept


def _missing_build_tools(search_path: str) -> list[str]:
    missing = [] if shutil.which("ninja", path=search_path) else ["ninja"]
    if not importlib.util.find_spec("setuptools"):
        missing.append("setuptools")
    elif not any(map(importlib.util.find_spec, ("wheel", "setuptools.command.bdist_wheel"))):
        missing.append("wheel")
    return missing


class Pip:
    def __init__(self, scratch: Path, log: io.BufferedRandom, progress: Progress) -> None:
        self.scratch, self.log, self.progress = scratch, log, progress

    def _run(self, step: str, arguments: Sequence[str], env: dict[str, str] | None = None) -> bool:
        self.progress(step, 0, 1)
        self.log.write(f"\n$ pip {shlex.join(arguments)}\n".encode())
        command = [sys.executable, "-m", "pip", *arguments]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, env=env, stdout=pipe, stderr=subprocess.STDOUT) as pip:
            for line in pip.stdout or ():
                self.log.write(line)
                self.log.flush()
                if counted := _NINJA_COUNT.match(line):
                    self.progress("compiling", int(counted[1]) - 1, int(counted[2]))
        return pip.returncode == 0

    def _build_environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Build tools that the environment lacks go into a folder of their own."""
        env, tools = {**os.environ, **variables}, self.scratch / "tools"
        programs = [str(Path(sys.executable).parent), env.get("PATH", ""), str(tools / "bin")]
        env["PATH"] = os.pathsep.join(programs)
        if missing := _missing_build_tools(env["PATH"]):
            self._run("fetching build tools", ["install", "--target", str(tools), *missing])
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(tools)]))
        return env

    def build(
        self, source: str, arguments: Sequence[str], variables: Mapping[str, str]
    ) -> Path | None:
        """The wheel, or None if the build failed."""
        folder = self.scratch / "dist"
        flags = ["-v", "--no-build-isolation", "--no-deps", "--no-cache-dir", "-w", str(folder)]
        command = ["wheel", *flags, *for_wheel(arguments), source]
        if not self._run("building", command, self._build_environment(variables)):
            return None
        return next(folder.glob("*.whl"), None)

    def install(self, wheel: Path, arguments: Sequence[str], torch: TorchBuild | None) -> bool:
        # The binary was built against this torch, so no dependency may replace it.
        pin = self.scratch / "constraints.txt"
        pin.write_text(f"torch=={Version(torch.version).public}\n" if torch else "")
        gentle = [word for word in arguments if word != "--force-reinstall"]
        first = ["install", "-c", str(pin), *gentle, str(wheel)]
        # pip leaves an installed copy of the same version alone, so the wheel itself is forced.
        second = ["install", "--force-reinstall", "--no-deps", "--upgrade", *arguments, str(wheel)]
        return self._run("installing what it needs", first) and self._run("installing", second)
