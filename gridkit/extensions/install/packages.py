"""Imports the Python half of a wheel, as its user will."""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from gridkit.base import process
from gridkit.base.findings import Code, Finding, Severity
from gridkit.base.masking import masked
from gridkit.base.process import Outcome
from gridkit.extensions.install import importer, modules, requirements, wheels
from gridkit.extensions.install.building import Built
from gridkit.extensions.install.modules import Module
from gridkit.extensions.install.pip import Annex, Pip
from gridkit.system.python import commands

_SECONDS = 600
_MISSING = re.compile(r"ModuleNotFoundError: No module named '(\w+)'")
_NEEDS_A_GPU = re.compile(
    r"no NVIDIA driver|No CUDA GPUs|libcuda\.so|CUDA driver|CUDA (is )?(not |un)avail"
    r"|re-initialize CUDA in forked|0 active drivers",
    re.I,
)
_EXTENSION = re.compile(r"""(?:Extension|_ext)\(\s*(?:name\s*=\s*)?["']([\w.]+)["']""")
_NAMED_LIKE_ONE = re.compile(r"""["'](\w+_(?:C|cuda|cpp|ext|backend|kernels?))["']""")
_ONLY_THE_BINARIES = "If you need only the binaries, add --no-package-check."


def _exception(outcome: Outcome) -> str:
    raised = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", outcome.output, re.MULTILINE)
    return masked(raised[-1])[:300] if raised else outcome.first_error


class Check:
    def __init__(self, built: Built, unpacked: Path, pip: Pip, needs: Sequence[str]) -> None:
        """`needs` are the requirements that pip will install with it."""
        self.built, self.unpacked, self.pip = built, unpacked, pip
        self.annex = Annex(pip.scratch / "dependencies")
        self.needs = needs
        declared = {name.rpartition(".")[2] for name in _EXTENSION.findall(built.build_script)}
        required = wheels.requirements(built.wheel) if built.wheel else []
        self.required = {name.replace("-", "_").lower(): name for name in required}
        likely = set(_NAMED_LIKE_ONE.findall(built.build_script))
        self.extensions = declared | (likely - self.required.keys())

    def _try(self, first: str, statements: Sequence[str], is_new: bool = True) -> list[Outcome]:
        """The outcome of `first`, and if that passes, of each statement after it."""
        results = self.pip.scratch / "imports/results.jsonl"
        results.parent.mkdir(exist_ok=True)
        results.write_text("")
        folder = str(self.unpacked) if is_new else ""
        command = [sys.executable, importer.__file__, str(results), folder, first, *statements]
        env = self.annex.added_to(os.environ) if is_new else dict(os.environ)
        # A fork hangs in OpenMP if its parent has started threads there.
        outcomes = [process.run(command, _SECONDS, env | {"OMP_NUM_THREADS": "1"})]
        for status, output in map(json.loads, results.read_text().splitlines()):
            outcomes.append(Outcome(status, output, _SECONDS))
        for statement, outcome in zip([first, *statements], outcomes, strict=False):
            self.pip.log.write(f"\n$ {statement}\n{outcome.output}")
        return outcomes

    def _import(self, top: str, inner: Sequence[str]) -> dict[str, Outcome]:
        """Those that fail. What the wheel depends on is not installed yet, so it may be fetched."""
        outcomes = self._try(f"import torch, {top}", [f"import {name}" for name in inner])
        failed = {n: each for n, each in zip([top, *inner], outcomes, strict=False) if not each.ok}
        if failed and self.needs:
            needs, self.needs = self.needs, ()
            if self.pip.provide("fetching what it imports", needs, self.annex):
                return self._import(top, inner)
        return failed

    def _judge(self, name: str, outcome: Outcome) -> Finding:
        """It is an error only if the package is broken, and not merely out of its element."""
        exception = _exception(outcome)
        missing = found[1] if (found := _MISSING.match(exception)) else ""
        if missing in self.extensions:
            message = f"it imports its own extension {missing}, which its build left out."
            fix = "Its setup.py may look for a GPU, or wait for a setting of its own."
            if self.built.untried_switches:
                fix = f"Set what turns it on: it reads {', '.join(self.built.untried_switches)}."
            return Finding.error(Code.EXTENSION_MISSING, name, message, fix)
        is_its_own = missing.startswith("_") or any(self.unpacked.glob(f"**/{missing}.*"))
        if missing and not is_its_own:
            message = (
                f"it imports {missing}, which is not installed, so it was not checked further."
            )
            fix = f"Install what provides {missing}, or use the package from its own checkout."
            if provider := requirements.PROVIDERS.get(missing) or self.required.get(
                missing.lower()
            ):
                fix = f"Run: {commands.pip(self.pip.python, 'install', provider)}"
            return Finding.warning(Code.NOT_INSTALLED, name, message, fix)
        if "beyond top-level package" in exception:
            message = "it is written to be imported from its checkout, and fails on its own."
            return Finding.warning(
                Code.SOURCE_OR_HEADERS, name, message, "Use the checkout's copy."
            )
        if _NEEDS_A_GPU.search(exception):
            message = f"importing it needs a GPU, so it was not checked further: {exception}"
            fix = f"On a GPU, run: python -c {shlex.quote(f'import torch, {name}')}"
            return Finding.warning(Code.DRIVER, name, message, fix)
        message = f"its binaries load, but importing it {outcome.ending}: {exception}"
        fix = f"Mend that in its Python sources. {_ONLY_THE_BINARIES}"
        return Finding.error(Code.SOURCE_OR_HEADERS, name, message, fix)

    def _beside_the_installed(self, finding: Finding) -> Finding:
        """What imports today must not be replaced with what does not."""
        name = finding.subject
        if finding.is_error or finding.code == Code.DRIVER:
            return finding
        if not self._try(f"import torch, {name}", [], is_new=False)[0].ok:
            return finding
        message = f"{finding.message} The installed {name} imports, and would be lost."
        fix = f"{finding.fix} {_ONLY_THE_BINARIES}"
        return replace(finding, severity=Severity.ERROR, message=message, fix=fix)

    def _stale_imports(self, others: Sequence[Module]) -> Iterator[Finding]:
        """Of the other modules, which may be scripts, only the imports from torch are run."""
        statements = sorted({statement for module in others for statement in module.of_torch})
        outcomes = self._try("import torch", statements)[1:] if statements else []
        for statement, outcome in zip(statements, outcomes, strict=False):
            if not outcome.ok and "'torch" in _exception(outcome):
                names = [module.name for module in others if statement in module.of_torch]
                message = f"cannot be imported with this torch: {_exception(outcome)}"
                fix = f"If you need it, mend `{statement}` in its Python sources."
                yield Finding.warning(Code.SOURCE_OR_HEADERS, ", ".join(names[:8]), message, fix)

    def run(self) -> list[Finding]:
        binaries = {path.name.partition(".")[0] for path in self.unpacked.rglob("*.so")}
        found = list(modules.find(self.unpacked, binaries | self.extensions))
        imported = [module for module in found if module.is_wrapper or module.name == module.top]
        by_cause: dict[str, Finding] = {}
        for top in dict.fromkeys(module.top for module in imported):
            inner = [m.name for m in imported if m.top == top and m.name != top]
            for name, outcome in self._import(top, inner).items():
                if _exception(outcome) not in by_cause:
                    finding = self._beside_the_installed(self._judge(name, outcome))
                    by_cause[_exception(outcome)] = finding
        if any(finding.is_error for finding in by_cause.values()):
            return list(by_cause.values())
        return [*by_cause.values(), *self._stale_imports([m for m in found if m not in imported])]
