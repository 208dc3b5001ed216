import json

import pytest

from gridkit.toolchain.record import CudaStatus, Record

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
