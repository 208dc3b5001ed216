import textwrap

import pytest

from gridkit.diagnose.explain import unknown
from gridkit.diagnose.explain.noise import NOISE
from gridkit.diagnose.explain.phrase import Phrase
from gridkit.diagnose.explain.rule import Says
from gridkit.diagnose.explain.rules import RULES
from tests.diagnose.explain.examples import (
    EXAMPLES,
    HARMLESS,
    codes,
    examples_of,
    explained,
    findings,
)


@pytest.mark.parametrize(("rule", "text", "words"), EXAMPLES, ids=[text for _, text, _ in EXAMPLES])
def test_each_example_gets_the_causes_of_its_rule(rule, text, words):
    found = findings(text)
    assert [finding.code for finding in found] == [cause.code for cause in rule.causes]
    assert found[0].message.startswith(rule.causes[0].message.partition("{")[0])
    assert found[0].is_error == (rule.says != Says.HINT)
    assert words in str(found[0])


def test_every_pattern_has_an_example():
    without = [
        phrase.pattern
        for rule in (*RULES, *NOISE, unknown.REAL, unknown.REPEATED)
        for phrase in rule.phrases
        if not any(
            phrase.search(line.replace("\u2018", "'").replace("\u2019", "'"))
            for text, _ in examples_of(rule)
            for line in text.splitlines()
        )
    ]
    assert without == []


@pytest.mark.parametrize("text", HARMLESS)
def test_warnings_probes_and_quoted_source_give_nothing(text):
    assert findings(text) == []


@pytest.mark.parametrize(
    "line",
    [
        "RuntimeError: CUDA error: no kernel image is available for execution on the device",
        "ImportError: libcudart.so: cannot open shared object file: No such file or directory",
        "RuntimeError: The detected CUDA version (12.1) mismatches the version that was used to",
    ],
)
def test_a_message_counts_wherever_it_is_wrapped(line):
    expected = codes(line)
    assert len(expected) == 1
    for at in range(1, len(line)):
        assert codes(f"  {line[:at]}\n  {line[at:]}") == expected, at
    boxed = "".join(f"\u2502 {row:40} \u2502\n" for row in textwrap.wrap(line, 40))
    assert codes(boxed) == expected


@pytest.mark.parametrize(
    ("pattern", "keywords"),
    [
        (r"Can(?:not|'t) open \w+ files?", [b"open", b"file"]),
        (r"c\+\+ [a-z(]+ \(old\)", [b"(old)"]),
        (r"(a(b|c)longer)? text.*more{2}", [b"text"]),
    ],
)
def test_the_keywords_are_text_that_every_match_has(pattern, keywords):
    assert Phrase(pattern).keywords == keywords


@pytest.mark.parametrize("pattern", ["first|second", r"(?:grouped) \w+"])
def test_a_pattern_without_a_keyword_is_refused(pattern):
    with pytest.raises(ValueError, match="Write"):
        Phrase(pattern)


@pytest.mark.parametrize("text", [*unknown.REAL.examples, *unknown.REPEATED.examples])
def test_without_a_known_cause_the_first_real_error_is_shown(text):
    explanation = explained(f"Collecting ops\n{text}\nerror: metadata-generation-failed\n")
    assert explanation.findings == []
    assert explanation.unexplained.line == text.splitlines()[-1]


def test_a_symptom_counts_only_without_its_cause():
    symptom = "ModuleNotFoundError: No module named 'ops._C'\n"
    assert codes(symptom) == ["extension_missing"]
    assert codes(symptom + "/bin/sh: nvcc: not found\n") == ["host_toolchain"]


def test_a_hint_is_an_error_only_if_the_build_fails():
    hint = "UserWarning: Error checking compiler version for cl\n"
    assert [finding.severity for finding in findings(hint)] == ["warning"]
    assert [finding.severity for finding in findings(hint + "Failed to build ops")] == ["error"]


def test_a_failure_that_was_caught_is_an_error_only_beside_one():
    caught = "ops.py:9: UserWarning: _C.so: undefined symbol: _ZN3c105ErrorD1Ev\n"
    assert [finding.severity for finding in findings(caught)] == ["warning"]
    later = "NameError: name '_C' is not defined"
    assert [(f.code, f.severity) for f in findings(caught + later)] == [("torch_abi", "error")]


def test_one_package_that_builds_does_not_excuse_another():
    error = "k.cu(3): error: expected a ';'\n"
    assert codes(error + "Successfully built six\nFailed to build ops\n") == ["source_or_headers"]
    assert codes("Successfully installed six\n" + error) == ["source_or_headers"]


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


def test_a_project_named_after_torch_is_not_taken_for_its_headers():
    log = "/src/Ops-PyTorch/include/ops.h:37:48: error: no matching function for call to 'f()'"
    (finding,) = findings(log)
    assert "torch's own headers" not in finding.message
