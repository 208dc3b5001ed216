"""The README's code runs, and its output and its picture are true.

test_tutorials.py compares its sample of a repair.
"""

import runpy
import subprocess
import sys

from tests.support.helpers import ROOT
from tests.support.samples import DOCS, README, assert_excerpt, python_blocks, read_sample


def test_the_first_example_runs():
    names = {}
    exec(read_sample(README, "start"), names)
    assert names["grid"].shape == (1, 32, 32, 32)


def test_the_example_of_gridding_runs():
    (code,) = python_blocks("operators.md")
    exec(code, {})


def test_the_program_for_minkowski_engine_prints_what_its_comment_says(tmp_path):
    code = read_sample(README, "minkowski")
    (tmp_path / "net.py").write_text(code)
    command = [sys.executable, "-m", "gridkit.compat", tmp_path / "net.py"]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == code.rpartition("# ")[2]


def test_the_exported_drop_in_prints_what_its_comment_says():
    code = read_sample("migration.md", "export")
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert printed == code.rpartition("# ")[2]


def test_the_refused_install_is_the_one_that_a_real_pip_is_compared_with():
    assert_excerpt(README, "refused", read_sample("installing.md", "failed-install"))


def test_the_picture_shows_the_measured_times():
    drawn = runpy.run_path(str(DOCS / "figure.py"))["draw"]()
    assert (DOCS / "h100.svg").read_text("utf-8") == drawn, "Run python docs/figure.py"
