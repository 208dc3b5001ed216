"""A disposable environment with the packages of GRIDKIT_TEST_PYTHON, and none of the test tools.

That Python holds torch for CUDA and gridkit, whose checkout takes its place here.
"""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.helpers import ROOT, MissingTool, real_toolkit

PLAIN_SETUP = """from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension
setup(name="softclip", version="0.1.0", packages=["softclip"],
      cmdclass={"build_ext": BuildExtension},
      ext_modules=[%s("softclip._C", %r, include_dirs=["/home/me/research", "external"])])
"""


@functools.cache
def users_site():
    python = os.environ.get("GRIDKIT_TEST_PYTHON") or (torch.version.cuda and sys.executable)
    if not python:
        raise MissingTool("no CUDA build of torch")
    ask = [python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
    site = Path(subprocess.check_output(ask, text=True).strip())
    if not any(site.glob("gridkit_torch-*")):
        raise MissingTool(f"no gridkit in {python}")
    return site


class Workplace:
    def __init__(self, folder, fake_driver):
        real_toolkit()
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
        (self.site,) = folder.glob("env/lib/*/site-packages")
        self.see(ROOT, users_site())
        self.folder, self.project = folder, folder / "my research/softclip"
        self.env = fake_driver.env(XDG_CACHE_HOME=str(folder / "cache"))
        shutil.copytree(ROOT / "examples/extension", self.project)

    def see(self, *sites):
        """With their start-up files, as setuptools has one."""
        lines = (f"import site; site.addsitedir({str(site)!r})\n" for site in sites)
        (self.site / "others.pth").write_text("".join(lines))

    def run(self, *args, **variables):
        command = [self.folder / "env/bin/python", *args]
        return subprocess.run(
            command, env=self.env | variables, cwd=self.folder, capture_output=True, text=True
        )

    def plain(self, kind, *sources):
        (self.project / "setup.py").write_text(PLAIN_SETUP % (kind, list(sources)))

    def install(self, *flags):
        before = sorted(self.project.rglob("*"))
        result = self.run("-m", "gridkit", "install", self.project, "--json", *flags)
        assert sorted(self.project.rglob("*")) == before
        report = json.loads(result.stdout or pytest.fail(result.stderr))
        assert report["installed"] == (self.site / "softclip").exists()
        assert result.returncode == (not report["installed"] and "--dry-run" not in flags)
        return report
