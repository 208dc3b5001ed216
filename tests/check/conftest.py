import json
import os
import shutil
import textwrap
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from torch.utils import cpp_extension

from tests.cli.test_schema import validate
from tests.support.helpers import OBJECTS, SIMULATED, python

HEAD = "import sys, torch, planted\ntorch.manual_seed(0)\n"


@pytest.fixture(scope="session")
def planted():
    """The compiled module, whose folder `check` puts on the path."""
    with_nvcc = torch.cuda.is_available() and not SIMULATED
    folder = Path(OBJECTS, f"planted-{torch.__version__}-{with_nvcc}")
    folder.mkdir(parents=True, exist_ok=True)
    source = folder / ("planted.cu" if with_nvcc else "planted.cpp")
    with FileLock(folder / "turn"):
        shutil.copy2(Path(__file__).with_name("planted.cpp"), source)
        return cpp_extension.load("planted", [str(source)], build_directory=str(folder))


class Report(dict):
    @property
    def causes(self):
        """Those of the errors, and their groups, by the function."""
        found = {}
        for finding in self["findings"]:
            if finding["severity"] == "error":
                found.setdefault(finding["subject"], {})[finding["cause"]] = finding["group"]
        return found

    def about(self, subject):
        return next(finding for finding in self["findings"] if finding["subject"] == subject)


@pytest.fixture(scope="session")
def command(planted):
    def run(folder, *words):
        path = filter(None, [os.environ.get("PYTHONPATH"), str(Path(planted.__file__).parent)])
        env = os.environ | {"PYTHONPATH": os.pathsep.join(path), "TMPDIR": str(folder)}
        return python("-m", "gridkit", "check", *words, env=env, cwd=folder)

    return run


@pytest.fixture(scope="session")
def check(command, tmp_path_factory):
    def run(program, *options, arguments=(), **files):
        folder = tmp_path_factory.mktemp("program")
        for name, text in {"train": program, **files}.items():
            (folder / f"{name}.py").write_text(HEAD + textwrap.dedent(text))
        done = command(folder, "--json", *options, "train.py", *arguments)
        assert done.stdout, done.stderr
        report = Report(json.loads(done.stdout))
        validate(report, "check")
        assert done.returncode == (not report["ok"]) == bool(report.causes)
        report.folder, report.printed = folder, done.stderr
        return report

    return run
