import io

import pytest

from gridkit.diagnose.explain.engine import explain
from tests.diagnose.explain.cases import CASES, HARMLESS


def findings(text):
    return [finding for finding, _ in explain(io.BytesIO(text.encode())).findings]


def codes(text):
    return [finding.code for finding in findings(text)]


@pytest.mark.parametrize(("line", "causes", "words"), CASES)
def test_each_kind_of_failure(line, causes, words):
    found = findings(line)
    assert [finding.code for finding in found] == causes.split()
    assert words in str(found[0])


def test_warnings_quoted_source_and_other_errors_give_nothing():
    assert findings(HARMLESS) == []


def test_an_index_error_counts_only_inside_torchs_builder():
    traceback = '  File "torch/utils/cpp_extension.py", line 1, in _get_cuda_arch_flags\n'
    assert codes(traceback + "IndexError: list index out of range") == ["arch_request"]


def test_the_first_error_among_warnings_leads_and_what_follows_from_it_is_left_out():
    warnings = "ops.h:9:5: warning: unused variable 'error'\n" * 30_000
    log = (
        warnings + "k.cu(3): error: identifier is undefined\n" + warnings + "k.cu(9): error: too\n"
    )
    assert [finding.subject for finding in findings(log)] == ["line 30001"]
    assert codes("nvcc: not found\nld: undefined reference to `k'\n") == ["host_toolchain"]
    assert codes("Found no NVIDIA driver\nk.cu(3): error: no\n") == ["driver", "source_or_headers"]


@pytest.mark.parametrize(
    ("nvcc", "expected"),
    [
        ("10.0.130", [("cuda_version_mismatch", "error"), ("arch_missing", "error")]),
        ("10.1.243", [("arch_missing", "error"), ("cuda_version_mismatch", "note")]),
        ("Could not collect", [("arch_missing", "error"), ("cuda_version_mismatch", "error")]),
    ],
)
def test_a_collect_env_block_decides_between_causes(nvcc, expected):
    log = "RuntimeError: CUDA error: invalid device function\n\nPyTorch version: 1.5.1\n"
    log += f"CUDA used to build PyTorch: 10.1\nCUDA runtime version: {nvcc}\n"
    found = findings(log)
    assert [(finding.code, finding.severity) for finding in found] == expected
    assert "torch 1.5.1, torch's CUDA 10.1" in " ".join(map(str, found))


def test_text_from_the_log_is_quoted_in_a_command():
    (finding,) = findings("ImportError: lib$(reboot){0}.so: cannot open shared object file")
    assert "-name 'lib$(reboot){0}.so'" in finding.fix
