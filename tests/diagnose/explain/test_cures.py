import io
import json

import pytest

from gridkit.cli import main
from gridkit.diagnose.explain.engine import explain

IN_SETUP = '  File "/src/ops/setup.py", line 47, in get_extensions\n'


def fixes(text, tmp_path, capsys):
    (tmp_path / "log").write_text(text)
    main(["explain", "--json", str(tmp_path / "log")])
    return [finding["fix"] for finding in json.loads(capsys.readouterr().out)["findings"]]


@pytest.mark.parametrize(
    "log",
    [
        "k.cu:3:10: fatal error: THC/THC.h: No such file or directory",
        'k.cu(9): error: identifier "THCudaCheck" is undefined',
        "op.cpp:7:3: error: 'AT_CHECK' was not declared in this scope",
        'k.cu(5): error: no suitable conversion function from "const '
        'at::DeprecatedTypeProperties" to "c10::ScalarType" exists',
        'k.cu(90): error: identifier "FLT_MAX" is undefined',
        "ValueError: Unknown CUDA arch (3.7+PTX) or GPU not supported",
        "nvcc fatal   : Unsupported gpu architecture 'compute_37'",
        "all.h:4:2: error: #error C++17 or later compatible compiler is required to use PyTorch.",
        IN_SETUP + "NotImplementedError: Cuda is not availabel",
        IN_SETUP + "RuntimeError: Found no NVIDIA driver on your system.",
        "ImportError: _C.so: undefined symbol: _ZN3c105ErrorC2ENS_14SourceLocationESs",
        "RuntimeError: Not compiled with GPU support",
    ],
)
def test_the_cure_is_named_except_in_its_own_report(log, tmp_path, capsys):
    (fix,) = fixes(log, tmp_path, capsys)
    assert "gridkit install <its source>" in fix
    ((finding, _),) = explain(io.BytesIO(log.encode())).findings
    assert "gridkit install" not in finding.fix
    assert fix.endswith(finding.fix)


@pytest.mark.parametrize(
    "log",
    [
        "/THC/k.cu(9): error: expected a ';' before the THREADS",
        "RuntimeError: Found no NVIDIA driver on your system.",
        "RuntimeError: CUDA is not available",
        IN_SETUP + "RuntimeError: this package requires CUDA 11.6 or later",
    ],
)
def test_no_cure_is_promised_for_other_faults(log, tmp_path, capsys):
    assert "gridkit install" not in " ".join(fixes(log, tmp_path, capsys))
