"""`gridkit install` on a project written for torch 1.0, whose operators then run."""

import json
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.extensions.repairs.compiling import complaints
from tests.support.workplace import Workplace

PROJECT = Path(__file__).parent / "old_project"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_it_installs_gives_the_right_values_and_can_be_patched(tmp_path, fake_driver):
    place = Workplace(tmp_path, fake_driver)
    shutil.rmtree(place.project)
    shutil.copytree(PROJECT, place.project)
    check = shutil.move(place.project / "check.py", tmp_path)
    before = contents(place.project)

    report = place.install("--gpu=8.6", "--no-package-check")
    assert report["installed"], Path(report["log"]).read_text()
    assert contents(place.project) == before
    assert {repair["name"] for repair in report["repairs"]} == {
        *("at_check", "dispatch_type", "glog_checks", "thc_headers", "thc_helpers", "thc_state"),
        "is_variable",
    }
    checked = place.run(check)
    assert checked.returncode == 0, checked.stderr

    subprocess.run(["git", "apply", report["patch"]], cwd=place.project, check=True)
    patched, python_headers = place.project / "ops.cpp", sysconfig.get_path("include")
    assert "TORCH_CHECK(" in patched.read_text()
    # Finding its headers is what differs from the build above, and takes no second compile.
    assert complaints(patched, "-M", f"-I{python_headers}") == ""


@pytest.mark.slow
def test_gridkit_env_serves_setuptools_which_puts_torchs_headers_first(tmp_path, fake_driver):
    place = Workplace(tmp_path, fake_driver)
    source = shutil.copy(PROJECT.with_name("examples") / "at_check.cpp", tmp_path)
    place.plain("CppExtension", source)
    exported = json.loads(place.run("-m", "gridkit", "env", "--gpu=8.6", "--json").stdout)
    built = place.run(place.project / "setup.py", "build_ext", **exported["variables"])
    assert built.returncode == 0, built.stdout + built.stderr
