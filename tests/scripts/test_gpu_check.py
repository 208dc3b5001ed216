"""The real script, with real environments and pip, on a tiny project in gridkit's place."""

import os
import re
import shutil
import subprocess
import sys
import tarfile

import pytest

from tests.support.helpers import ROOT

SCRIPT = ROOT / "scripts/gpu_check.sh"
PROJECT = {
    "pyproject.toml": """
[project]
name = "gridkit-torch"
version = "0"
[tool.setuptools]
packages = ["gridkit"]
""",
    "setup.py": """
import os, setuptools
assert "BREAK_BUILD" not in os.environ, "planted build fault"
setuptools.setup()
""",
    "csrc/kernel.h": "",
    "gridkit/__init__.py": "",
    "gridkit/__main__.py": "print('{}')",
    "gridkit/selftest.py": "raise SystemExit('planted wrong result')",
    "scripts/sweep.py": "print('swept')",
    "scripts/benchmark.py": "import time; time.sleep(1000)",
    "site/torch.py": """
import os
__version__ = "0"
class cuda:
    is_available = lambda: "NO_GPU" not in os.environ
""",
}


def call(script, *flags, **variables):
    ours = ("GRIDKIT_", "GPU_CHECK_", "PYTHONPATH")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    env |= {name: str(value) for name, value in variables.items()}
    return subprocess.run([script, *flags], env=env, capture_output=True, text=True, timeout=600)


class Checkout:
    def __init__(self, folder):
        self.root, self.report = folder / "a checkout", folder / "report"
        for name, text in PROJECT.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)
        self.script = self.root / "scripts/gpu_check.sh"
        shutil.copy(SCRIPT, self.script)
        self.variables = {
            "TMPDIR": folder,
            "PYTHON": sys.executable,
            "PYTHONPATH": self.root / "site",
        }

    def check(self, steps, **variables):
        """The exit status, and what the call printed for each step."""
        flags = "--steps", steps, "--report", self.report
        result = call(self.script, *flags, **self.variables | variables)
        steps = [line for line in result.stdout.splitlines() if line[38:40] == " s"]
        return result.returncode, {line[:20].strip(): line[21:33].strip() for line in steps}

    @property
    def summary(self):
        return (self.report / "summary.txt").read_text()

    def log(self, step):
        assert sorted(path.name for path in self.report.iterdir()) == ["logs.tar.gz", "summary.txt"]
        with tarfile.open(self.report / "logs.tar.gz") as archive:
            return archive.extractfile(f"logs/{step}.log").read().decode()


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def plan(*flags, **variables):
    result = call(SCRIPT, "--plan", *flags, **variables)
    assert result.returncode == 0, result.stderr
    return {name: int(seconds) for name, seconds, _ in map(str.split, result.stdout.splitlines())}


def test_three_calls_cover_every_step_and_each_fits():
    calls = [plan("--steps", group) for group in ("tests", "speed", "stress")]
    assert all(sum(steps.values()) <= 570 and "install" in steps for steps in calls)
    assert calls[0] | calls[1] | calls[2] == plan(GPU_CHECK_SECONDS=3600)
    assert plan() == calls[0]


@pytest.mark.parametrize(
    ("flags", "budget", "words"),
    [
        (["--steps", "all"], 570, "GPU_CHECK_SECONDS=1270"),
        (["--steps", "tests,sped"], 570, "found: sped"),
        (["--steps", ","], 570, "found none"),
        (["--steps"], 570, "a value after --steps"),
        (["--scans", ROOT / "docs"], 570, ".npy files"),
        (["--fast"], 570, "found: --fast"),
        ([], "10m", "found: 10m"),
    ],
)
def test_wrong_usage(flags, budget, words):
    result = call(SCRIPT, "--plan", *flags, GPU_CHECK_SECONDS=budget)
    assert result.returncode == 2 and words in result.stderr


@pytest.mark.slow
def test_every_missing_package_is_named_before_anything_else_runs(checkout, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    bare = {"PYTHON": tmp_path / "bare/bin/python", "PYTHONPATH": ""}
    status, steps = checkout.check(
        "selftest", PIP_CONFIG_FILE=os.devnull, PIP_FIND_LINKS="", **bare
    )
    assert (status, steps) == (
        1,
        {"prepare": "FAILED", "install": "not run", "selftest": "not run"},
    )
    (command,) = (line for line in checkout.summary.splitlines() if "pip download" in line)
    assert all(f"'{name}'" in command for name in ("ninja", "pyelftools", "hypothesis", "torch"))
    assert "pyelftools" in checkout.log("prepare")


def test_nothing_runs_without_a_gpu(checkout):
    status, steps = checkout.check("selftest", NO_GPU=1)
    assert (status, steps) == (
        1,
        {"prepare": "FAILED", "install": "not run", "selftest": "not run"},
    )
    assert "Expected a GPU" in checkout.summary


@pytest.mark.slow
def test_later_calls_keep_the_install_until_a_source_changes(checkout):
    status, steps = checkout.check("tile_sweep,selftest")
    assert (status, list(steps.values())) == (1, ["ok", "ok", "FAILED", "ok"])
    assert "planted wrong result" in checkout.summary and "kept" not in checkout.summary

    status, steps = checkout.check("tile_sweep", BREAK_BUILD=1)
    assert (status, steps["install"]) == (0, "ok") and "kept" in checkout.summary
    assert "planted wrong result" in checkout.log("selftest")

    (checkout.root / "csrc/kernel.h").write_text("// changed")
    status, steps = checkout.check("tile_sweep", BREAK_BUILD=1)
    assert (status, steps["install"], steps["tile_sweep"]) == (1, "FAILED", "not run")


@pytest.mark.slow
def test_a_rehearsal_says_what_was_simulated_and_what_was_not_run(checkout):
    status, steps = checkout.check("sanitizer,tile_sweep", GRIDKIT_SIMULATED_GPU=1)
    assert (status, steps["tile_sweep"], steps["sanitizer"]) == (0, "ok", "not run")
    assert "SIMULATED GPU" in checkout.summary and "needs real hardware" in checkout.summary


@pytest.mark.slow
def test_a_step_that_hangs_leaves_the_next_one_its_turn(checkout):
    assert checkout.check("install", GRIDKIT_SIMULATED_GPU=1)[0] == 0
    # With the real shares, the benchmark would be left to hang for minutes.
    text = checkout.script.read_text()
    shares = r"[prepare]=25 [install]=1"
    text = re.sub(r"\[prepare\]=\d+ \[install\]=\d+", shares, text)
    checkout.script.write_text(re.sub(r"\[benchmark\]=\d+", "[benchmark]=5", text))
    budget = 25 + 1 + 5 + plan("--steps", "sanitizer")["sanitizer"] + plan()["report"]
    simulated = {"GRIDKIT_SIMULATED_GPU": 1, "GPU_CHECK_SECONDS": budget}
    status, steps = checkout.check("benchmark,sanitizer", **simulated)
    assert (status, steps["benchmark"]) == (1, "OUT OF TIME")
    assert "needs real hardware" in checkout.log("sanitizer")
