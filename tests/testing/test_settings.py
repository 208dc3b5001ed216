"""The checks under the global settings of a user's program."""

import json

import pytest
import torch
from torch import nn

from gridkit.selftest import grid_samples, sparse_samples, through_torch
from gridkit.system.machine.arch import Arch
from gridkit.system.machine.gpus import Gpu
from gridkit.testing import (
    CrossCheckError,
    DtypeError,
    assert_op,
    check_op,
    cross_check,
    trace_dtypes,
)
from tests.support.helpers import python

SETTINGS = [
    "pass",
    "torch.backends.cuda.matmul.allow_tf32 = True",
    "torch.backends.cudnn.allow_tf32 = False",
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.fp32_precision = 'tf32'",
    "torch.backends.fp32_precision = 'ieee'",
    "torch.backends.cudnn.fp32_precision = 'tf32'",
    "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    "torch.backends.cudnn.conv.fp32_precision = 'tf32'",
    "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    "torch.backends.mkldnn.matmul.fp32_precision = 'bf16'",
]


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
@pytest.mark.parametrize("order", [1, -1])
def test_precision_settings_are_overridden_and_restored(real_device, order):
    """In a process of its own, as torch's first state cannot be set again. The settings add up."""
    statements = ["pass", *SETTINGS[1:][::order]]
    done = python("-m", "tests.testing.under_settings", real_device, *statements)
    assert done.returncode == 0, done.stderr
    for statement, seen in zip(statements, json.loads(done.stdout), strict=True):
        assert seen["problems"] == [], statement
        assert seen["inside"] == ["ieee"], statement
        assert seen["after"] == seen["before"], statement


def test_an_operator_may_read_the_older_switches():
    def op(x):
        assert not torch.backends.cuda.matmul.allow_tf32
        assert not (torch.backends.cudnn.allow_tf32 and torch.backends.cudnn.enabled)
        return x * 2

    torch.backends.cuda.matmul.allow_tf32 = True
    report = assert_op(op, (torch.randn(5),), lambda x: x + x, checks="values")
    assert "unsupported" not in {result.status for result in report.results}
    assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.enabled


@pytest.fixture
def cuda_by_default():
    torch.set_default_device("cuda")
    yield
    torch.set_default_device(None)


class WrongGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3


@pytest.mark.gpu
@pytest.mark.usefixtures("cuda_by_default")
class TestCudaAsTheDefaultDevice:
    @pytest.mark.parametrize("own", ["cpu", "cuda"])
    def test_a_sound_operator_passes(self, own):
        x = torch.randn(3, 4, device=own, requires_grad=True)
        report = assert_op(nn.Linear(4, 2, device=own), (x,))
        assert "unsupported" not in {result.status for result in report.results}
        assert torch.empty(0).is_cuda

    @pytest.mark.parametrize("own", ["cpu", "cuda"])
    def test_a_wrong_gradient_is_found(self, own):
        x = torch.randn(3, 4, device=own, requires_grad=True)
        (failure,) = check_op(WrongGradient.apply, (x,), checks="gradient").failures
        assert "finite differences" in failure.detail

    @pytest.mark.parametrize("isolate", [False, True])
    def test_the_operator_keeps_that_default(self, isolate):
        x = torch.randn(4)
        report = check_op(lambda x: x + torch.ones(4), (x,), checks="repeat", isolate=isolate)
        assert {result.status for result in report.results} == {"passed"}

    def test_cross_check_reports_and_saves(self, tmp_path):
        @torch.library.custom_op("planted::by_device", mutates_args=[])
        def by_device(x: torch.Tensor) -> torch.Tensor:
            return x + x.is_cuda

        with pytest.raises(CrossCheckError, match="by_device") as caught, cross_check(tmp_path):
            by_device(torch.arange(6.0).square()[::2])
        assert torch.load(caught.value.path)["args"][0].tolist() == [0, 4, 16]

    def test_trace_dtypes_finds_the_origin(self):
        net = nn.Linear(4, 2)
        with pytest.raises(DtypeError, match=r"aten\.ones"), trace_dtypes(net):
            net(torch.ones(3, 4, dtype=torch.float64))

    @pytest.mark.parametrize("own", ["cpu", "cuda:0"])
    def test_the_self_test_passes(self, own, monkeypatch):
        monkeypatch.setattr(through_torch, "FLOATS", ["float32"])
        gpu = None if own == "cpu" else Gpu("a GPU", Arch(*torch.cuda.get_device_capability()), 0)
        checks = list(through_torch.check_device(gpu, torch.device(own), False, lambda *_: None))
        assert len(checks) == len(grid_samples.OPERATORS + sparse_samples.OPERATORS)
        assert [check.failure for check in checks if check.failure] == []
