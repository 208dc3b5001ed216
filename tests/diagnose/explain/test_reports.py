"""The command on lines from public reports, whose labels do not come from the rules."""

import json
import re
from pathlib import Path

import pytest

from gridkit.cli import main

# Of failures.txt. Raise them as rules improve. Some lines do not tell their cause.
RIGHT_AT_LEAST = 217
WRONG_AT_MOST = 9


def reports(name):
    text = (Path(__file__).parent / "reports" / name).read_text(encoding="utf-8")
    _, *parts = re.split(r"^== (\S+) (\S+)\n", text, flags=re.MULTILINE)
    return list(zip(parts[::3], parts[1::3], parts[2::3], strict=True))


@pytest.fixture
def run(tmp_path, capsys):
    def run(log):
        (tmp_path / "log").write_text(log, encoding="utf-8")
        status = main(["explain", "--json", str(tmp_path / "log")])
        return status, json.loads(capsys.readouterr().out)["findings"]

    return run


def test_the_first_finding_names_the_cause(run):
    right, wrong, silent = [], [], []
    for code, url, log in reports("failures.txt"):
        _, found = run(log)
        (silent if not found else right if found[0]["code"] == code else wrong).append(url)
    assert len(right) >= RIGHT_AT_LEAST, wrong + silent
    assert len(wrong) <= WRONG_AT_MOST, wrong


@pytest.mark.parametrize(
    ("expected", "log"),
    [pytest.param(expected, log, id=url) for expected, url, log in reports("harmless.txt")],
)
def test_a_harmless_log_raises_no_alarm(run, expected, log):
    status, found = run(log)
    assert status == 0
    assert {finding["severity"] for finding in found} <= {expected}
