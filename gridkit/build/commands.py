"""The setuptools commands that setup.py installs."""

import atexit
import shutil
import tempfile
from pathlib import Path
from typing import Any

from setuptools.command.build import build
from setuptools.command.build_ext import build_ext

from gridkit.build.pipeline import build_package
from gridkit.build.record import PACKAGE


class FreshBuild(build):
    """Builds outside the checkout, as whatever lies in build/lib gets packed into the wheel."""

    def initialize_options(self) -> None:
        super().initialize_options()
        self.build_base = tempfile.mkdtemp(prefix="gridkit-")
        atexit.register(shutil.rmtree, self.build_base, ignore_errors=True)


class BuildNative(build_ext):
    def run(self) -> None:
        if self.inplace and not self.editable_mode:
            raise SystemExit("gridkit is not built in place. Run: pip install -e .")
        # An editable install keeps its binaries in the environment too, and none in the checkout.
        install: Any = self.get_finalized_command("install")
        destination = install.install_lib if self.editable_mode else self.build_lib
        build_package(Path("csrc"), Path(str(destination), PACKAGE).absolute())

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}
