import json
import shlex

import pytest

from gridkit.base.findings import Code
from gridkit.build import location
from gridkit.build.record import CudaStatus, Record
from tests.support.projects import write

TOOLKIT = {"version": "13.0", "nvcc": "/usr/local/cuda/bin/nvcc", "host_compiler": "gcc 12.2"}
NOTICE = {"code": "driver", "severity": "note", "subject": "s", "message": "m", "fix": ""}


@pytest.mark.parametrize(("toolkit", "cuda"), [(TOOLKIT, "no-gpu"), (None, "skipped")])
def test_a_record_in_the_first_format_loads_and_is_saved_unchanged(tmp_path, toolkit, cuda):
    plan = {
        "arch_list": "8.0",
        "reasons": {"8.0": "requested"},
        "toolkit": toolkit,
        "compiler": "gcc 12.2",
        "instruction_sets": ["portable"],
        "jobs": 2,
    }
    fields = {
        "source_hash": "f4dc256a66eeca7f",
        "plan": plan,
        "holds": {"cubins": ["8.0"], "ptx": []},
        "notices": [NOTICE],
        "selftest": {"cuda": cuda, "message": "words"},
    }
    text = json.dumps(fields, indent=1)
    (tmp_path / "build.json").write_text(text)
    record = Record.load(tmp_path)
    assert record.selftest.cuda is CudaStatus(cuda)
    record.save(tmp_path)
    assert (tmp_path / "build.json").read_text() == text


def test_a_damaged_installation_names_its_own_source(tmp_path, monkeypatch):
    (tmp_path / "my clone").mkdir()
    info = tmp_path / "gridkit_torch-1.dist-info"
    write(info, {"direct_url.json": json.dumps({"url": (tmp_path / "my clone").as_uri()})})
    monkeypatch.syspath_prepend(tmp_path)
    (finding,) = location.unusable(Code.UNREADABLE, "damaged").findings
    assert shlex.split(finding.fix)[-1] == str(tmp_path / "my clone")
