"""The script that measures the checkers still runs, and tells a fault from a sound kernel."""

from tests.support.helpers import python


def test_planted_faults():
    done = python(
        "scripts/benchmarks/detectors.py", "faults", "--only", "inner stride taken as 1|never runs"
    )
    assert "check_op, caught: 20 of 20" in done.stdout, done.stderr
    assert "cross_check, caught in torch.float32: 10 of 10" in done.stdout


def test_torchs_samples():
    done = python("scripts/benchmarks/detectors.py", "alarms", "--only", r"^(linalg\.det|empty)$")
    assert "check_op, samples with an alarm: 0 of 2" in done.stdout, done.stderr
    assert "cross_check, samples with an alarm: 0 of" in done.stdout
    assert "uninitialised memory (1): empty" in done.stdout
