"""`arch` and `doctor` on the saved reports of other machines."""

import itertools
import json

import pytest

from gridkit.base.findings import UsageError
from gridkit.system.machine import reports
from tests.support.helpers import python


def report(*capabilities, cuda="13.0", **fields):
    gpus = [{"name": "Card", "capability": c, "index": 0, "uuid": None} for c in capabilities]
    return {"schema": 1, "driver": {"version": None, "cuda": cuda}, "gpus": gpus} | fields


A, B = (json.dumps(r, indent=2) + "\n" for r in (report("8.6"), report("9.0", cuda="12.4")))
LABELLED = "".join(
    f" 9: {a}\n10: {b}\n" for a, b in itertools.zip_longest(A.split("\n"), B.split("\n"))
)
SAVED = {
    "back to back": (A + B).encode(),
    "on one line": (A + B).replace("\n", "").encode(),
    "srun --label": LABELLED.encode(),
    "with srun's own lines": f"srun: job 5 queued\n{A}[1/48] gridding\n{B}".encode(),
    "pdsh": LABELLED.replace(" 9: ", "gpu-9.a: ").encode(),
    "windows": (A + B).replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": (A + B).encode("utf-16"),
    "a list": f"[{A},{B}]".encode(),
    "ranks": json.dumps({"schema": 1, "ranks": [json.loads(A), report(), json.loads(B)]}).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_gpu_and_the_oldest_driver(tmp_path, form):
    (tmp_path / "nodes").write_bytes(SAVED[form])
    machine, warnings = reports.read([str(tmp_path / "nodes")])
    assert ([str(gpu.capability) for gpu in machine.gpus], str(machine.cuda)) == (
        ["8.6", "9.0"],
        "12.4",
    )
    assert len(warnings) == (form in ("ranks", "with srun's own lines"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "found none"),
        (A + B[:-30], "cut short"),
        (A[40:] + B, "damaged"),
        (json.dumps(report("8.6", schema=2)), "schema 1 or older, found 2"),
        ('{"gpus": []}', "schema"),
        ('{"schema": 1}', "lacks 'gpus'"),
        (json.dumps(report("eight")), "no capability"),
        (json.dumps(report(8.6)), "damaged"),
        (json.dumps(report("8.6", cuda="new")), "damaged"),
    ],
)
def test_a_bad_report_is_refused_by_name(tmp_path, text, words):
    (tmp_path / "good.json").write_text(A)
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(UsageError, match=f"bad.json: .*{words}"):
        reports.read([str(tmp_path / "good.json"), str(tmp_path / "bad.json")])


def test_the_list_is_that_of_one_machine_with_all_the_gpus(fake_driver, tmp_path):
    files = [tmp_path / "a.json", tmp_path / "b.json"]
    files[0].write_text(
        python("-m", "gridkit", "arch", "--json", env=fake_driver.env(120, 86)).stdout
    )
    files[1].write_text(python("-m", "gridkit.selftest", "--json", env=fake_driver.env(90)).stdout)
    together = python("-m", "gridkit", "arch", env=fake_driver.env(120, 86, 90)).stdout
    merged = python("-m", "gridkit", "arch", *files, env=fake_driver.env(75)).stdout
    assert merged == together == "8.6;9.0;12.0+PTX\n"
    judged = python("-m", "gridkit", "doctor", "--json", "numpy", *files, env=fake_driver.env(75))
    assert {gpu["capability"] for gpu in json.loads(judged.stdout)["gpus"]} == {
        "8.6",
        "9.0",
        "12.0",
    }
    missing = python("-m", "gridkit", "arch", tmp_path / "c.json")
    assert (missing.returncode, missing.stdout) == (2, "") and "c.json" in missing.stderr
