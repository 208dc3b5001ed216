import subprocess
import sys

from tests.native import endless
from tests.support.helpers import ROOT


def test_a_signal_handler_stops_kernels_that_would_run_for_many_minutes():
    command = [sys.executable, "-m", endless.__name__]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    names = [*(call.__name__ for call in endless.CALLS), "patient"]
    cases = [f"{name} {threads}" for threads in (1, 2) for name in names]
    cases += ["worker", "beside a thread"]
    assert result.stdout.splitlines() == [f"{case} True" for case in cases]
