"""A disposable environment with torch for CUDA, which GRIDKIT_TEST_PYTHON names."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
import torch

from tests.support.helpers import ROOT, MissingTool, real_toolkit

PLAIN_SETUP = """from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension
setup(name="softclip", version="0.1.0", packages=["softclip"],
      cmdclass={"build_ext": BuildExtension},
      ext_modules=[%s("softclip._C", %r, include_dirs=["/home/me/research", "external"])])
"""


class Workplace:
    def __init__(self, folder, fake_driver):
        real_toolkit()
        python = os.environ.get("GRIDKIT_TEST_PYTHON") or (torch.version.cuda and sys.executable)
        if not python:
            raise MissingTool("no CUDA build of torch")
        ask = [python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
        sites = [
            subprocess.check_output(ask, text=True).strip(),
            sysconfig.get_path("purelib"),
            str(ROOT),
        ]
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
        (self.site,) = folder.glob("env/lib/*/site-packages")
        (self.site / "others.pth").write_text("\n".join(sites))
        self.folder, self.project = folder, folder / "my research/softclip"
        self.env = fake_driver.env(XDG_CACHE_HOME=str(folder / "cache"))
        shutil.copytree(ROOT / "examples/extension", self.project)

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
