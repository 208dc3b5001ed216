"""Runs pip to build a wheel and to install it, with all that it prints in one log."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from gridkit.base.masking import masked
from gridkit.extensions.install import borrowed_pip
from gridkit.extensions.install.log import Log
from gridkit.system.python.interpreter import Python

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
_OTHER_PLACES = ("-t", "--target", "--prefix", "--root")
_INSTALL_OPTIONS = (*_OTHER_PLACES, "--upgrade-strategy")
_NINJA_COUNT = re.compile(r"\s*\[(\d+)/(\d+)\]")


def for_wheel(arguments: Sequence[str]) -> list[str]:
    """Those of the user's arguments that `pip wheel` takes."""
    kept, words = [], iter(arguments)
    for word in words:
        if word in _INSTALL_OPTIONS:
            next(words, None)  # Its value.
        elif word.partition("=")[0] not in (*_INSTALL_SWITCHES, *_INSTALL_OPTIONS):
            kept.append(word)
    return kept


def installs_elsewhere(arguments: Sequence[str]) -> bool:
    return any(word.partition("=")[0] in _OTHER_PLACES for word in arguments)


class Annex:
    """A disposable environment that sees the user's packages, and cannot change them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.programs = folder / "bin"
        self.site = folder / f"lib/python{sysconfig.get_python_version()}/site-packages"

    def create(self, user: Python) -> Path:
        """Returns its interpreter."""
        if not self.folder.exists():
            venv.create(self.folder, symlinks=True)
            (self.site / "user.pth").write_text("".join(f"{site}\n" for site in user.sites))
        return self.programs / "python"

    def added_to(self, env: Mapping[str, str]) -> dict[str, str]:
        """Its packages come first. Its programs come last, as one of them is `python`."""
        programs = [str(Path(sys.executable).parent), env.get("PATH", ""), str(self.programs)]
        packages = filter(None, [env.get("PYTHONPATH"), str(self.site)])
        return {**env, "PATH": os.pathsep.join(programs), "PYTHONPATH": os.pathsep.join(packages)}


class Pip:
    def __init__(
        self,
        python: Python,
        arguments: Sequence[str],
        scratch: Path,
        log: Log,
        progress: Progress,
    ) -> None:
        """`arguments` are the user's own, for pip."""
        self.python, self.arguments = python, arguments
        self.scratch, self.log, self.progress = scratch, log, progress
        self.program = borrowed_pip.program(scratch / "pip")
        self.last_output = ""
        self.was_interrupted = False  # By a Ctrl-C that had to wait.
        self._is_cancelled = self._is_undisturbed = False

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """By Ctrl-C, as pip does not put back a package that it was about to replace."""
        before = signal.signal(signal.SIGINT, lambda *_: setattr(self, "was_interrupted", True))
        self._is_undisturbed = True
        try:
            yield
        finally:
            self._is_undisturbed = False
            signal.signal(signal.SIGINT, before)

    def cancel(self) -> None:
        """For another thread, as Ctrl-C ends a pip that is running, and not the next one."""
        self._is_cancelled = True

    def _run(
        self,
        step: str,
        arguments: Sequence[str],
        env: Mapping[str, str] | None = None,
        python: Path | None = None,
    ) -> bool:
        if self._is_cancelled:
            raise KeyboardInterrupt
        self.progress(step, 0, 1)
        self.log.write(f"\n$ pip {shlex.join(map(masked, arguments))}\n")
        command = [str(python or sys.executable), *self.program, *arguments]
        lines = []
        with subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,  # Nobody would see pip ask for a password.
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=self._is_undisturbed,
        ) as pip:
            for line in pip.stdout or ():
                lines.append(self.log.write(line.decode(errors="replace")))
                if counted := _NINJA_COUNT.match(lines[-1]):
                    done, total = map(int, counted.groups())
                    if done < total:
                        self.progress("compiling", done, total)
        self.last_output = "".join(lines)
        return pip.returncode == 0

    def _pin(self) -> list[str]:
        """The binary is built against this torch, so no dependency may replace it."""
        torch, pin = self.python.torch, self.scratch / "constraints.txt"
        pin.write_text(f"torch=={Version(torch.version).public}\n" if torch else "")
        return ["-c", str(pin)]

    def provide(self, step: str, requirements: Sequence[str], annex: Annex) -> bool:
        arguments = [word for word in for_wheel(self.arguments) if word != "--no-deps"]
        command = ["install", "--no-user", "--no-compile", *self._pin(), *arguments, *requirements]
        return self._run(step, command, python=annex.create(self.python))

    def build(self, step: str, source: str, env: Mapping[str, str], *flags: str) -> Path | None:
        """The wheel, or None if the build failed."""
        folder = self.scratch / "dist"
        shutil.rmtree(folder, ignore_errors=True)  # An earlier attempt's.
        always = ["-v", "--no-build-isolation", "--no-deps", "--no-cache-dir", "-w", str(folder)]
        if not self._run(step, ["wheel", *always, *flags, *for_wheel(self.arguments), source], env):
            return None
        return next(folder.glob("*.whl"), None)

    def first_without_wheel(self, requirements: Sequence[str]) -> str | None:
        """The name of one that the index has only as a source, or not at all."""
        looks = ["install", "--dry-run", "--no-deps", "--only-binary", ":all:"]
        self._run("looking for wheels", [*looks, *for_wheel(self.arguments), *requirements])
        found = re.search(r"No matching distribution found for ([\w.-]+)", self.last_output)
        return canonicalize_name(found[1]) if found else None

    def install_requirements(self, lines: Sequence[str]) -> bool:
        (listed := self.scratch / "requirements.txt").write_text("\n".join(lines), "utf-8")
        gentle = [word for word in self.arguments if word != "--force-reinstall"]
        with self._undisturbed():
            command = ["install", *self._pin(), *gentle, "-r", str(listed)]
            return self._run("installing what it needs", command)

    def install(self, wheel: Path) -> bool:
        # pip leaves an installed copy of the same version alone, so the wheel itself is forced.
        forced = ["--force-reinstall", "--no-deps", "--upgrade"]
        with self._undisturbed():
            return self._run("installing", ["install", *forced, *self.arguments, str(wheel)])
