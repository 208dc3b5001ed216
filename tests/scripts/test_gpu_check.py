"""The real script, with a real environment and pip, on a tiny project in gridkit's place."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support.helpers import ROOT, python
from tests.support.projects import write

SETTINGS = """[build-system]
requires = ["setuptools"]
[project]
name = "gridkit-torch"
version = "0"
dependencies = %r
optional-dependencies.test = ["pytest"]
[tool.setuptools]
packages = ["gridkit"]
"""
PROJECT = {
    "gridkit/__init__.py": "",
    "gridkit/selftest.py": "raise SystemExit('planted wrong result')",
    "scripts/benchmarks/sweep.py": "import sys; print('swept', sys.argv[1:])",
    "my scans/a.npy": "",
    "site/torch.py": "import os\nclass cuda: is_available = lambda: 'NO_GPU' not in os.environ",
}


def check(folder, *flags, needs=(), **variables):
    """The exit status, each step's verdict, and all that was printed."""
    root = write(folder / "a checkout", PROJECT | {"pyproject.toml": SETTINGS % list(needs)})
    for name in ("gpu_check.sh", "requirements.py"):
        shutil.copy(ROOT / "scripts" / name, root / "scripts")
    env = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(root / "site")} | variables
    command = [root / "scripts/gpu_check.sh", *flags]
    done = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
    verdicts = dict(re.findall(r"^(\w+): (ok|FAILED),", done.stdout, re.MULTILINE))
    return done.returncode, verdicts, done.stdout + done.stderr


def test_the_list_of_packages_is_the_projects():
    assert {"py-rattler>=0.30", "hypothesis"} <= set(
        python("scripts/requirements.py").stdout.split()
    )


@pytest.mark.parametrize(
    "flags", [["--steps", "tests,x"], ["--steps"], ["--x"], ["--scans", "."], ["--wheels", "x"]]
)
def test_wrong_usage(tmp_path, flags):
    status, verdicts, printed = check(tmp_path, *flags)
    assert (status, verdicts, printed[:9]) == (2, {}, "Expected ")


@pytest.mark.slow
def test_it_goes_on_after_a_failed_step(tmp_path):
    status, verdicts, _ = check(tmp_path, "--steps", "selftest,tile_sweep", "--scans", "my scans")
    assert (status, list(verdicts.values())) == (1, ["ok", "ok", "FAILED", "ok"])
    report = tmp_path / "a checkout/gpu-report"
    assert "planted wrong result" in (report / "summary.txt").read_text()
    assert "my scans/a.npy']" in (report / "tile_sweep.log").read_text()


@pytest.mark.slow
def test_every_missing_package_is_named_before_anything_else_runs(tmp_path):
    status, verdicts, printed = check(tmp_path, needs=["absent>=1", "numpy", "lacking"])
    assert (status, verdicts) == (1, {"prepare": "FAILED"})
    assert shlex.split(printed.splitlines()[-1])[4:] == ["absent>=1", "lacking"]


@pytest.mark.slow
def test_nothing_runs_without_a_gpu(tmp_path):
    assert check(tmp_path, NO_GPU="1")[:2] == (1, {"prepare": "FAILED"})
