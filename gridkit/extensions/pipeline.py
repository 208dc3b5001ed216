"""Build a wheel, judge it, import it, and only then install it."""

import importlib.util
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gridkit.diagnose.doctor.report import Extension
from gridkit.diagnose.explain.engine import explain
from gridkit.errors import Code, Finding, Severity, UsageError
from gridkit.extensions import checks, sources
from gridkit.extensions.for_torch import cache_folder
from gridkit.extensions.settings import Setup

Progress = Callable[[str, int, int], object]

_PIP = (sys.executable, "-m", "pip")
# `pip wheel` does not know these. Those of the second kind take a value.
_FOR_INSTALL = ("--user", "-U", "--upgrade", "--force-reinstall", "--break-system-packages")
_FOR_INSTALL += ("--no-compile", "--no-warn-script-location", "-I", "--ignore-installed")  # type: ignore[assignment]
_FOR_INSTALL_WITH_VALUE = ("-t", "--target", "--prefix", "--root", "--upgrade-strategy")


@dataclass
class Outcome:
    log: Path
    installed: bool = False
    wheel: str | None = None
    extensions: list[Extension] = field(default_factory=list)
    findings: list[tuple[Finding, str]] = field(
        default_factory=list
    )  # With the line that shows it.


def _for_wheel(arguments: Sequence[str]) -> list[str]:
    kept, words = [], iter(arguments)
    for word in words:
        if word in _FOR_INSTALL_WITH_VALUE:
            next(words, None)
        elif word.partition("=")[0] not in (*_FOR_INSTALL, *_FOR_INSTALL_WITH_VALUE):
            kept.append(word)
    return kept


def local_project(target: str) -> Path | None:
    """Raises UsageError for what looks like a path and is no project."""
    path = Path(os.path.expanduser(target))
    if path.name in ("setup.py", "pyproject.toml") and path.is_file():
        path = path.parent
    if any((path / name).is_file() for name in ("setup.py", "pyproject.toml")):
        return path
    if not path.is_file() and (path.is_dir() or target.startswith((".", "/", "~")) or not target):
        found = "a folder without either" if path.is_dir() else "nothing there"
        message = f"expected a folder with a setup.py or a pyproject.toml, found {found}."
        raise UsageError(
            Finding.error(Code.SETTING, target, message, "Give the extension's own folder.")
        )
    return None


class _Installer:
    def __init__(
        self, setup: Setup, scratch: Path, log: io.BufferedRandom, progress: Progress
    ) -> None:
        self.setup, self.scratch, self.log, self.progress = setup, scratch, log, progress

    def pip(self, step: str, *arguments: str, env: dict[str, str] | None = None) -> bool:
        self.progress(step, 0, 1)
        self.log.write(f"\n$ pip {shlex.join(arguments)}\n".encode())
        pipe = subprocess.PIPE
        with subprocess.Popen(
            [*_PIP, *arguments], env=env, stdout=pipe, stderr=subprocess.STDOUT
        ) as pip:
            for line in pip.stdout or ():
                self.log.write(line)
                self.log.flush()
                if counted := re.match(rb"\s*\[(\d+)/(\d+)\]", line):
                    self.progress("compiling", int(counted[1]) - 1, int(counted[2]))
        return pip.returncode == 0

    def _build_environment(self) -> dict[str, str]:
        """Build tools that the environment lacks go into a folder of their own."""
        env, tools = os.environ | self.setup.variables, self.scratch / "tools"
        env["PATH"] = os.pathsep.join(
            [str(Path(sys.executable).parent), env.get("PATH", ""), str(tools / "bin")]
        )
        missing = [] if shutil.which("ninja", path=env["PATH"]) else ["ninja"]
        if not importlib.util.find_spec("setuptools"):
            missing.append("setuptools")
        elif not any(map(importlib.util.find_spec, ("wheel", "setuptools.command.bdist_wheel"))):
            missing.append("wheel")
        if missing and self.pip(
            "fetching build tools", "install", "--target", str(tools), *missing
        ):
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(tools)]))
        return env

    def build(self, source: str, arguments: Sequence[str]) -> Path | None:
        flags = [
            "-v",
            "--no-build-isolation",
            "--no-deps",
            "--no-cache-dir",
            "-w",
            str(self.scratch / "dist"),
        ]
        built = self.pip(
            "building",
            "wheel",
            *flags,
            *_for_wheel(arguments),
            source,
            env=self._build_environment(),
        )
        return next((self.scratch / "dist").glob("*.whl"), None) if built else None

    def install(self, wheel: Path, arguments: Sequence[str]) -> bool:
        # The binary was built against this torch, so no dependency may replace it.
        pin, torch = self.scratch / "constraints.txt", self.setup.python.torch
        pin.write_text(f"torch=={torch.version.partition('+')[0]}\n" if torch else "")
        gentle = [word for word in arguments if word != "--force-reinstall"]
        if not self.pip("installing what it needs", "install", "-c", str(pin), *gentle, str(wheel)):
            return False
        # pip leaves an installed copy of the same version alone.
        again = ["--force-reinstall", "--no-deps", "--upgrade"]
        return self.pip("installing", "install", *again, *arguments, str(wheel))

    def explained(self) -> list[tuple[Finding, str]]:
        self.log.seek(0)
        found = [(finding, hit.line) for finding, hit in explain(self.log).findings]
        # torch's builder blames a missing CUDA_HOME for what is a CPU build of torch.
        if not self.setup.plan.targets and any("CUDA_HOME" in line for _, line in found):
            return [
                (replace(notice, severity=Severity.ERROR), "") for notice in self.setup.plan.notices
            ]
        self.log.seek(max(0, self.log.seek(0, os.SEEK_END) - 2**16))
        lines = self.log.read().decode(errors="replace").splitlines()
        last = [
            line.strip()
            for line in lines
            if re.search(r"\w+Error: |^ERROR: |^error: |^no such option", line)
        ]
        unknown = Finding.error(
            Code.BUILD_PROCESS,
            "pip",
            "it failed for no known cause.",
            "Read the log.",
        )
        return found or [(unknown, last[0] if last else "")]


def install(target: str, arguments: Sequence[str], setup: Setup, progress: Progress) -> Outcome:
    logs = cache_folder(os.environ) / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    handle, path = tempfile.mkstemp(".log", time.strftime("install-%Y%m%d-%H%M%S-"), logs)
    outcome, project = Outcome(Path(path)), local_project(target)
    with open(handle, "w+b") as log, tempfile.TemporaryDirectory(prefix="gridkit-") as name:
        log.write("".join(f"{key}={value}\n" for key, value in setup.variables.items()).encode())
        if torch := setup.python.torch:
            log.write(f"PyTorch version: {torch.version}\n".encode())
            log.write(f"CUDA used to build PyTorch: {torch.cuda}\n".encode())
        installer = _Installer(setup, scratch := Path(name), log, progress)
        copy = sources.private_copy(project, scratch / "sources") if project else None
        wheel = installer.build(str(copy or target), arguments)
        if wheel is None:
            outcome.findings = installer.explained()
            return outcome

        progress("judging the wheel", 0, 1)
        report, findings = checks.judge_wheel(
            wheel, setup, bool(copy and sources.has_cuda_sources(copy))
        )
        outcome.wheel = wheel.name
        outcome.extensions = [
            replace(e, path=os.path.relpath(e.path, wheel)) for e in report.extensions
        ]
        if all(not finding.is_error for finding in findings):
            progress("importing its modules", 0, 1)
            findings += checks.import_modules(wheel, report, scratch / "unpacked", log)
        outcome.findings = [(finding, "") for finding in findings]
        if all(not finding.is_error for finding in findings):
            outcome.installed = installer.install(wheel, arguments)
            outcome.findings += [] if outcome.installed else installer.explained()
    return outcome
