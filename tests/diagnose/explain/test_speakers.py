"""The same words get another answer from another tool, or from a program that went on."""

import pytest

from tests.diagnose.explain.examples import codes, explained, findings

IN_TRITON = '  File "/env/triton/backends/nvidia/compiler.py", line 295, in make_cubin\n'
BY_NVCC = "/usr/local/cuda/bin/nvcc -c k.cu\n"
XFORMERS = (
    "WARNING[XFORMERS]: xFormers can't load C++/CUDA extensions. xFormers was built for:\n"
    "    PyTorch 2.1.2+cu121 with CUDA 1201 (you have 2.3.1+cu121)\n"
)


def verdicts(text):
    return [(finding.code, finding.severity) for finding in findings(text)]


@pytest.mark.parametrize(
    "line",
    [
        "ptxas fatal   : Value 'sm_121a' is not defined for option 'gpu-name'",
        "ptxas k.ptx, line 5; fatal   : Unsupported .version 8.6; current version is '8.5'",
    ],
)
def test_tritons_ptxas_is_not_taken_for_nvccs(line):
    (of_triton,), (of_nvcc,) = findings(IN_TRITON + line), findings(BY_NVCC + line)
    assert "TRITON_PTXAS_PATH" in of_triton.fix
    assert "nvcc" not in str(of_triton)
    assert "triton" not in str(of_nvcc).lower()


def test_triton_compiles_for_the_gpu_and_has_no_list():
    line = "ptxas k.ptx, line 9; error : Feature '.bf16' requires .target sm_80 or higher"
    assert codes(IN_TRITON + line) == ["gpu_unsupported"]
    assert codes(BY_NVCC + line) == ["arch_request"]


@pytest.mark.parametrize(
    ("capability", "expected"),
    [("12.1", []), ("13.0", ["arch_missing"]), ("6.1", ["arch_missing"])],
)
def test_torchs_range_covers_the_family_of_its_newest_gpu(capability, expected):
    log = (
        f"Found GPU0 X which is of cuda capability {capability}.\n"
        "Minimum and Maximum cuda capability supported by this version of PyTorch is\n"
        "(8.0) - (12.0)\n"
    )
    assert codes(log) == expected


def test_a_warning_is_the_cause_only_of_a_failure_that_it_can_lead_to():
    assert verdicts(XFORMERS) == [("torch_abi", "warning")]
    lacking = XFORMERS + "RuntimeError: No such operator xformers::attention"
    assert verdicts(lacking) == [("torch_abi", "error")]
    other = XFORMERS + "RuntimeError: CUDA error: misaligned address"
    assert verdicts(other) == [("illegal_access", "error"), ("torch_abi", "warning")]
    unrelated = explained(XFORMERS + "KeyError: 'image'")
    assert not unrelated.has_error
    assert unrelated.unexplained.line == "KeyError: 'image'"


def test_what_was_caught_once_is_an_error_when_it_is_raised():
    symbol = "_C.so: undefined symbol: _ZN3c105ErrorD1Ev\n"
    (finding,) = findings(f"UserWarning: {symbol}\nImportError: {symbol}")
    assert (finding.severity, finding.subject) == ("error", "line 3")


def test_a_fallback_is_no_error():
    assert (
        verdicts("Could not load the custom kernel for attention: Ninja is required to load") == []
    )
    recovered = "Error running attention: no kernel image is available, using sdpa instead."
    assert verdicts(recovered) == [("arch_missing", "warning")]


def test_source_is_recognised_behind_a_servers_prefix():
    prefix = "(Worker pid=12) ERROR 01-28 06:36:45 [core.py:946]     "
    assert codes(prefix + 'raise RuntimeError("Not compiled with GPU support")') == []


@pytest.mark.parametrize(
    ("context", "error", "words"),
    [
        (
            '  File "/src/tiny-cuda-nn/bindings/torch/setup.py", line 9',
            "nvcc fatal   : Unsupported gpu architecture 'compute_120'",
            "TCNN_CUDA_ARCHITECTURES=",
        ),
        ("The build backend returned an error", "No module named 'torch'", "[tool.uv]"),
        (
            '  File "/tmp/pip-build-env-x/overlay/torch/utils/cpp_extension.py", line 9',
            "RuntimeError: The detected CUDA version (12.1) mismatches the version",
            "a torch of its own",
        ),
    ],
)
def test_a_fix_adds_what_the_tool_or_project_needs(context, error, words):
    assert words in findings(f"{context}\n{error}")[0].fix
    assert words not in findings(error)[0].fix


@pytest.mark.parametrize(
    "line",
    [
        "k.cu(3): error: no such member, try using size instead",
        "Cannot find a working triton installation. You can suppress this and fall back to eager",
        "Could not run 'ops::nms' with arguments from the 'CUDA' backend. [backend fallback]",
    ],
)
def test_advice_in_an_error_is_no_fallback(line):
    assert explained(line).has_error
