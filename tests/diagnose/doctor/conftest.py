import json
import subprocess
import sys
import venv

import pytest

from gridkit.build import recipe
from gridkit.cli import main
from gridkit.system.machine import driver
from gridkit.system.machine.arch import parse_list
from gridkit.system.machine.gpus import Machine
from tests.diagnose.doctor.packages import module_source
from tests.support.helpers import real_toolkit


class Workshop:
    """Builds real binaries, and environments with a small stand-in for torch."""

    def __init__(self, folder):
        self.folder, self._kernels = folder, {}

    def kernel(self, listed):
        toolkit = real_toolkit()
        if toolkit.version.major != 13:
            pytest.skip("these verdicts are those for CUDA 13")
        if listed not in self._kernels:
            name = f"kernel{len(self._kernels)}"
            (self.folder / f"{name}.cu").write_text(f"__global__ void {name}(int* x) {{ *x = 1; }}")
            command = [
                *recipe.nvcc_command(toolkit, parse_list(listed).targets),
                "-c",
                f"{name}.cu",
            ]
            subprocess.run(command, cwd=self.folder, check=True)
            self._kernels[listed] = self.folder / f"{name}.o"
        return self._kernels[listed]

    def library(self, path, source="", archs=(), flags=()):
        path.parent.mkdir(parents=True, exist_ok=True)
        inputs = [*map(self.kernel, archs), *([real_toolkit().cudart] if archs else [])]
        command = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-x", "none", *inputs, "-o", path]
        extra = [f"-Wl,-soname,{path.name}", "-Wl,--no-as-needed", *flags]
        subprocess.run([*command, *extra], input=source, text=True, check=True)
        return path

    def environment(self, folder, version="2.6.0", cuda="13.0", source=""):
        """Returns its site-packages. Importing its torch would be fatal."""
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        (site,) = folder.glob("lib/*/site-packages")
        c10 = self.library(site / "torch/lib/libc10.so", source)
        self.library(site / "torch/lib/libtorch.so", flags=[c10, "-Wl,-rpath,$ORIGIN"])
        (site / "torch/__init__.py").write_text("import os; os.abort()")
        (site / "torch/version.py").write_text(f"__version__ = '{version}'\ncuda: str = {cuda!r}\n")
        return site


@pytest.fixture(scope="session")
def workshop(tmp_path_factory):
    return Workshop(tmp_path_factory.mktemp("workshop"))


class Verdict(dict):
    def codes(self, severity="error"):
        return [finding["code"] for finding in self["findings"] if finding["severity"] == severity]

    def said(self, code):
        found = (f for f in self["findings"] if f["code"] == code)
        return " ".join(f"{f['subject']}: {f['message']} {f['fix']}" for f in found)


@pytest.fixture
def doctor(capsys, monkeypatch, tmp_path, fake_driver):
    def run(*args, gpus=(), **variables):
        env = fake_driver.env(*gpus, **{"XDG_CACHE_HOME": str(tmp_path / "cache")} | variables)
        with monkeypatch.context() as patch:
            for name in ("TORCH_CUDA_ARCH_LIST", "TORCH_EXTENSIONS_DIR", "CUDA_VISIBLE_DEVICES"):
                patch.delenv(name, raising=False)
            for name, value in env.items():
                patch.setenv(name, value)
            status = main(["doctor", "--json", *map(str, args)])
        verdict = Verdict(json.loads(capsys.readouterr().out))
        assert status == bool(verdict.codes())
        return verdict

    return run


@pytest.fixture(scope="session")
def module(workshop):
    """The bytes of a compiled module called _C."""
    return workshop.library(workshop.folder / "module.so", module_source("_C")).read_bytes()


@pytest.fixture
def site(tmp_path, monkeypatch):
    """That of an empty environment in tmp_path/env. The current folder is empty too."""
    venv.create(tmp_path / "env", symlinks=True)
    (tmp_path / "my work").mkdir()
    monkeypatch.chdir(tmp_path / "my work")
    return next(tmp_path.glob("env/lib/*/site-packages"))


@pytest.fixture
def ask(doctor, site, tmp_path, monkeypatch):
    """The findings about targets in that environment, without the notes on GPUs and CUDA."""
    monkeypatch.setattr(driver, "detect", lambda env: Machine())  # Asking takes most of the time.

    def run(*args, **variables):
        findings = doctor(*args, "--python", tmp_path / "env", **variables)["findings"]
        remarks = [("note", "driver"), ("note", "cpu_only_build")]
        return [f for f in findings if (f["severity"], f["code"]) not in remarks]

    return run
