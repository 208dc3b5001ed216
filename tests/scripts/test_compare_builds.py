import re

import numpy as np
import pytest

from gridkit.build import location
from tests.support.helpers import ROOT, python

SCRIPT = ROOT / "scripts/compare_builds.py"


@pytest.mark.slow
def test_two_installations_are_timed_and_weighed(tmp_path):
    np.save(tmp_path / "cloud.npy", np.random.default_rng(0).random((100, 3)))
    (tmp_path / "gridkit").symlink_to(ROOT / "gridkit")
    (tmp_path / "_gridkit_native").symlink_to(location.find()[0])
    flags = "cloud.npy:0.1", "--only=inference,map", "--rounds=1", "--threads=1"
    result = python(SCRIPT, ".", ".", *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"\d times as fast", result.stdout)) == 2
    assert result.stdout.count("peak memory") == 2
