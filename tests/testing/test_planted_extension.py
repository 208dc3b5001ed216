"""The example extension's CPU kernel, compiled with one fault at a time."""

import pytest
import torch
from torch.utils import cpp_extension

from gridkit.testing import check_op
from tests.support.helpers import ROOT

pytestmark = pytest.mark.slow

SOURCE = (ROOT / "examples/extension/softclip/csrc/softclip.cpp").read_text()
FAULTS = {
    "none": ("softclip", "softclip"),
    "values": ("1 + std::abs", "1.01 + std::abs"),
    "dtype": ("return y;", "return y.to(at::kFloat);"),
    "autocast": (
        "return y;",
        "return at::autocast::is_autocast_enabled(at::kCPU) ? y.add(at::empty({7})) : y;",
    ),
    "layout": ("input.contiguous()", "input"),
    "empty": ("int64_t i = 0; i < x.numel();", "int64_t i = 0; i == 0 || i < x.numel();"),
    "gradient": (".square()", ""),
    "repeat": ("int64_t i = 0;", "int64_t i = 1;"),
    "inputs_unchanged": ("out[i] =", "const_cast<scalar_t*>(in)[i] = out[i] ="),
}


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    """All in one file, as torch's headers take most of the time."""
    head, body = SOURCE.partition("PyMODINIT_FUNC")[0].split("namespace softclip {")
    parts = [head, "#include <ATen/autocast_mode.h>\n"]
    for name, (old, new) in FAULTS.items():
        assert old in body
        parts.append(
            f"namespace softclip {{{body.replace(old, new)}".replace("softclip", f"planted_{name}")
        )
    folder = tmp_path_factory.mktemp("planted")
    (folder / "all.cpp").write_text("".join(parts))
    cpp_extension.load(
        "planted", [str(folder / "all.cpp")], build_directory=str(folder), is_python_module=False
    )
    for name in FAULTS:
        ops = getattr(torch.ops, f"planted_{name}")
        torch.library.register_autograd(
            ops.forward.default,
            lambda ctx, gradient, ops=ops: ops.backward(gradient, *ctx.saved_tensors),
            setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
        )
    return {name: getattr(torch.ops, f"planted_{name}").forward.default for name in FAULTS}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_variant_fails_its_own_check(variants, fault):
    x = torch.randn(3, 4, 5, requires_grad=True)
    if torch.cuda.is_available():
        pytest.skip("beside a GPU, the child process would not have these operators")
    report = check_op(variants[fault], (x,), torch.nn.functional.softsign, isolate=True)
    checks = {failure.check for failure in report.failures}
    assert checks == set() if fault == "none" else fault in checks, report
    assert "layout" not in checks or fault in ("layout", "repeat"), report
