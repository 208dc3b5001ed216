"""A replacement for torch's BuildExtension, for the setup.py of other projects."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from torch.utils import cpp_extension

from gridkit.base import process
from gridkit.base.findings import Code, Finding, FindingError
from gridkit.base.verdict import verdict
from gridkit.extensions.plan import Setup
from gridkit.extensions.settings import equipped
from gridkit.extensions.variables import compiler_variables, variables
from gridkit.system.binary import coverage, fatbin
from gridkit.system.machine.arch import format_list
from gridkit.toolchain import fetching
from gridkit.toolchain.facts import Facts, observe

_RUN = """import importlib, sys
module, _, function = sys.argv[1].partition(":")
if function:
    getattr(importlib.import_module(module), function)()
else:
    __import__("runpy").run_module(module, run_name="__main__")
"""


def _say(text: str) -> None:
    print(f"gridkit: {text}", flush=True)


def _has_cuda(extension: Any) -> bool:
    return any(str(source).endswith(".cu") for source in extension.sources)


class BuildExtension(cpp_extension.BuildExtension):
    """Chooses architectures and toolkit, checks the binaries, and runs a self-test.

    `BuildExtension.with_options(selftest="package.module:function")` names what to run, in a child
    process, on the built package. Without a function, the module runs as a program.
    """

    def __init__(self, *args: Any, selftest: str | None = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self._selftest = selftest

    def run(self) -> None:
        saved, home = dict(os.environ), cpp_extension.CUDA_HOME
        try:
            needs_cuda = any(map(_has_cuda, self.extensions))
            facts = observe(saved | {"GRIDKIT_CUDA": "1" if needs_cuda else "0"})
            setup = self._configure(facts)
            # ninja would keep objects of another plan: it does not see NVCC_APPEND_FLAGS.
            with tempfile.TemporaryDirectory(prefix="gridkit-") as self.build_temp:
                self.force = True
                super().run()
            if setup:
                self._check_coverage(setup)
            if self._selftest and facts.settings.selftest:
                self._test(self._selftest, facts)
        except FindingError as error:
            raise verdict("the extension is not fit to run", error) from None
        finally:
            cpp_extension.CUDA_HOME = home
            os.environ.clear()
            os.environ.update(saved)

    def _configure(self, facts: Facts) -> Setup | None:
        if facts.settings.cuda is False:
            os.environ.update(compiler_variables(fetching.equip(facts, _say).compiler, os.environ))
            return None
        setup = equipped(facts, _say)
        if setup.toolkit is None:
            raise FindingError(*setup.notices)
        _say(f"building for {format_list(setup.targets)} with {setup.toolkit}")
        for notice in setup.notices:
            _say(f"{notice.severity}: {notice}")
        os.environ.update(variables(setup, os.environ), MAX_JOBS=str(setup.jobs))
        self._switch_toolkit(setup.toolkit.home)
        return setup

    def _switch_toolkit(self, home: str) -> None:
        """CUDAExtension has already written the toolkit that torch found into each extension."""
        old_home = cpp_extension.CUDA_HOME
        cpp_extension.CUDA_HOME = home
        if not old_home or os.path.realpath(old_home) == home:
            return
        names = "include", "lib", "lib64"
        moved = {os.path.join(old_home, name): os.path.join(home, name) for name in names}
        for extension in self.extensions:
            for folders in (extension.include_dirs, extension.library_dirs):
                folders[:] = [moved.get(folder, folder) for folder in folders]

    def _check_coverage(self, setup: Setup) -> None:
        machine = setup.machine
        for extension in filter(_has_cuda, self.extensions):
            code = fatbin.read(Path(self.get_ext_fullpath(extension.name)))
            findings = []
            for gpu in machine.kinds:
                findings += coverage.judge(extension.name, code, gpu, machine, "pip install .")
            if errors := [finding for finding in findings if finding.is_error]:
                raise FindingError(*errors)

    def _test(self, name: str, facts: Facts) -> None:
        sources: Any = self.get_finalized_command("build_py")
        root = sources.get_package_dir("") if self.inplace else self.build_lib
        path = [os.path.abspath(root), *filter(None, [os.environ.get("PYTHONPATH")])]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(path), "PYTHONDONTWRITEBYTECODE": "1"}
        # Without the current folder, where the package has no binaries.
        program = "import sys; sys.path = [p for p in sys.path if p]\n" + _RUN
        outcome = process.run(
            [sys.executable, "-c", program, name], facts.settings.selftest_seconds, env
        )
        print(outcome.output, flush=True)
        if not outcome.ok:
            fix = "Its output is above. To install without it, set GRIDKIT_SELFTEST=0."
            raise FindingError(
                Finding.error(Code.WRONG_RESULT, name, f"the self-test {outcome.ending}.", fix)
            )
