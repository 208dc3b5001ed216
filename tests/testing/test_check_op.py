import ctypes
import os
import sys
import time
import types

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gridkit.testing import assert_op, check_op
from tests.support.helpers import python


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).requires_grad_()


X, MATRIX, IMAGE, ROWS = noise(4, 6), noise(6, 6), noise(2, 4, 6, 6), torch.tensor([2, 0, 1, 2])
UNARY = (
    "abs sin tanh exp erf sigmoid relu floor sign square clone t flatten sum mean std amax argmax"
)
UNARY += " tril nonzero unique"

BUILT_IN = {name: (getattr(torch, name), X) for name in UNARY.split()} | {
    "log of negatives": (torch.log, X),
    "add": (torch.add, X, noise(6)),
    "div": (torch.div, X, noise(6)),
    "maximum": (torch.maximum, X, noise(6)),
    "greater": (torch.gt, X, 0),
    "where": (torch.where, X > 0, X, noise(6)),
    "clamp": (torch.clamp, X, -0.5, 0.5),
    "matmul": (torch.matmul, X, MATRIX),
    "einsum": (torch.einsum, "ij,jk->ik", X, MATRIX),
    "linear": (F.linear, X, noise(3, 6), noise(3)),
    "cat": (torch.cat, [X, MATRIX]),
    "stack": (torch.stack, [X, X * 2]),
    "split": (torch.split, X, 3),
    "flip": (torch.flip, X, [1]),
    "roll": (torch.roll, X, 1),
    "view": (lambda x: x.view(-1), X),
    "cumsum": (torch.cumsum, X, 1),
    "sort": (torch.sort, X),
    "topk": (torch.topk, X, 2),
    "max": (torch.max, X, 1),
    "logsumexp": (torch.logsumexp, X, 1),
    "index_select": (torch.index_select, X, 0, ROWS),
    "index_add": (torch.index_add, X, 0, ROWS, X * 2),
    "gather": (torch.gather, X, 1, ROWS[:, None]),
    "embedding": (F.embedding, ROWS, MATRIX),
    "softmax": (F.softmax, X, 1),
    "gelu": (F.gelu, X),
    "mish": (F.mish, X),
    "normalize": (F.normalize, X),
    "cross_entropy": (F.cross_entropy, X, ROWS),
    "mse_loss": (F.mse_loss, X, X * 2),
    "layer_norm": (F.layer_norm, X, [6]),
    "group_norm": (F.group_norm, IMAGE, 2),
    "conv2d": (F.conv2d, IMAGE, noise(3, 4, 3, 3)),
    "conv_transpose2d": (F.conv_transpose2d, IMAGE, noise(4, 3, 2, 2)),
    "max_pool2d": (F.max_pool2d, IMAGE, 2),
    "avg_pool2d": (F.avg_pool2d, IMAGE, 2),
    "interpolate": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), IMAGE),
    "pad": (F.pad, IMAGE, (1, 1, 1, 1), "reflect"),
    "pixel_shuffle": (F.pixel_shuffle, IMAGE, 2),
    "attention": (F.scaled_dot_product_attention, IMAGE, IMAGE * 2, IMAGE + 1),
    "cdist": (torch.cdist, X, MATRIX),
    "inverse": (torch.linalg.inv, MATRIX),
    "svdvals": (torch.linalg.svdvals, MATRIX),
    "fft": (torch.fft.rfft, X),
    "integers": (torch.bincount, ROWS),
    "an aten overload": (torch.ops.aten.mul.Tensor, X, X + 1),
    "Conv2d": (nn.Conv2d(4, 3, 3), IMAGE),
    "BatchNorm2d": (nn.BatchNorm2d(4), IMAGE),
    "weight_norm": (nn.utils.weight_norm(nn.Linear(6, 3)), X),
    "PReLU": (nn.PReLU(), X),
    "GRU": (nn.GRU(6, 3), X),
}


@pytest.mark.parametrize("name", BUILT_IN)
def test_no_false_alarm_on_built_in_operators(name):
    op, *inputs = BUILT_IN[name]
    report = assert_op(op, inputs, reference=op)
    assert "passed" in {result.status for result in report.results if result.check == "layout"}


def failed(op, inputs=(X,), *args, **options):
    return {failure.check for failure in check_op(op, inputs, *args, **options).failures}


def ignoring_strides(x):
    if x.untyped_storage().nbytes() < x.numel() * x.element_size():
        return x
    return x.as_strided(x.shape, torch.empty(x.shape).stride()).clone()


def with_backward(backward, only=None):
    class Doubles(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            if only not in (None, x.dtype):
                raise TypeError(f"expected {only}")
            return x * 2

    Doubles.backward = staticmethod(lambda ctx, gradient: backward(gradient))
    return Doubles.apply


class FloatInValidation(nn.Module):
    def forward(self, x):
        return (
            x.float() if torch.is_autocast_enabled(x.device.type) and not self.training else x * 1
        )


class WrongWeightGradient(nn.Linear):
    def forward(self, x):
        return x @ with_backward(torch.neg)(self.weight)


def unwritten(x):
    out = torch.empty_like(x.detach(), memory_format=torch.contiguous_format)
    out[1:] = x.detach()[1:]
    return out


@pytest.mark.parametrize(
    ("op", "check"),
    [
        (lambda x: x.float().sin(), "dtype"),
        (FloatInValidation(), "autocast"),
        (lambda x: torch.dot((x @ x.T).flatten(), x.new_ones(len(x) ** 2)), "autocast"),
        (lambda x: ignoring_strides(x.detach()), "layout"),
        (with_backward(lambda gradient: ignoring_strides(gradient) * 2), "layout"),
        (lambda x: x * (1 / len(x)), "empty"),
        (lambda x: x - x[0], "empty"),
        (with_backward(lambda gradient: gradient * 2.1), "gradient"),
        (with_backward(lambda gradient: gradient * 3, torch.float32), "gradient"),
        (lambda x: x * x.detach(), "gradient"),
        (lambda x: x + torch.randn_like(x) / 10, "repeat"),
        (WrongWeightGradient(6, 6), "gradient"),
        (with_backward(lambda gradient: gradient.mul_(2)), "inputs_unchanged"),
        (unwritten, "repeat"),
        (lambda x: x.mul_(2) * 1, "inputs_unchanged"),
        (lambda x: x * (1 if x.dtype != torch.float64 else -1), "values"),
    ],
)
def test_each_fault_is_caught_by_its_check(op, check):
    assert failed(op, checks=check) == {check}


def test_a_failure_has_the_worst_element_and_a_way_to_reproduce_it():
    before, spike = X.detach().clone(), torch.zeros(4, 6)
    spike[2, 5] = 1
    report = check_op(lambda x: x + spike.to(x), (X,), torch.clone, checks=["values", "stream"])
    (failure,) = report.failures
    assert (report.ok, failure.detail.startswith("result at [2, 5] is")) == (False, True)
    assert "checks=['values']" in failure.reproduce
    assert "FAILED" in str(report)
    assert torch.cuda.is_available() or report.results[-1].status == "skipped"
    with pytest.raises(AssertionError, match="failed these checks: inputs_unchanged"):
        assert_op(torch.relu_, (X,), checks="inputs_unchanged")
    assert torch.equal(X, before)


def test_a_clear_refusal_is_unsupported():
    report = assert_op(with_backward(lambda gradient: gradient * 2, torch.float32), (X,))
    statuses = [result.status for result in report.results if result.check == "dtype"]
    assert statuses == ["passed", "unsupported", "unsupported", "unsupported"]


def test_what_is_intended_can_be_declared():
    assert failed(torch.relu_) == {"inputs_unchanged"}
    assert failed(torch.relu_, mutates=0) == set()
    assert failed(lambda x: x.float().sin(), output_dtype=torch.float32) == set()
    assert failed(nn.Dropout(), random=True) == set()
    assert failed(lambda x: x * 1.01, (X,), torch.clone, tolerance=0.02) == set()
    assert failed(lambda x: x - x[0], skip="empty") == set()


def test_wrong_use():
    with pytest.raises(TypeError, match="tuple of inputs"):
        check_op(torch.sin, X)
    with pytest.raises(ValueError, match="'strides'"):
        check_op(torch.sin, (X,), checks=["strides"])
    assert "returned no tensor" in str(check_op(lambda x: None, (X,)))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda: ctypes.string_at(0), "Segmentation"),
        (lambda: os._exit(0), "exited"),
        (lambda: sys.exit(3), "status 3"),
        (lambda: time.sleep(99), "within"),
    ],
)
def test_by_default_a_crash_is_a_failure_and_the_rest_goes_on(fault, words):
    seconds = 30 if torch.cuda.is_available() or words != "within" else 3
    options = {"checks": ["empty", "dtype"], "timeout": seconds}
    report = check_op(lambda x: x.sin() if len(x) else fault(), (X,), **options)
    assert [result.status for result in report.results] == ["failed", *["passed"] * 4]
    assert words in report.failures[0].detail


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_result_without_a_number_fails_unless_the_reference_has_none(value):
    def spoiled(x):
        return x + value

    assert failed(spoiled, checks="layout") == failed(spoiled, (X,), torch.clone) == {"values"}
    assert failed(spoiled, (X,), spoiled, checks="layout") == set()
    assert failed(lambda x: (x.sin(), x * torch.nan)) == {"values"}


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Batch(dict):
    pass


@pytest.mark.parametrize(
    "wrap", [Slotted, lambda x: types.SimpleNamespace(a=[x]), lambda x: Batch(a=x)]
)
def test_an_output_inside_an_object_is_compared(wrap):
    assert failed(lambda x: (x * 1, wrap(x.sin()))) == set()
    assert failed(lambda x: (x * 1, wrap(ignoring_strides(x.detach())))) == {"layout"}


def test_a_backward_pass_that_refuses_does_not_hide_a_wrong_forward_pass():
    class Deform(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.is_contiguous = x.is_contiguous()
            return ignoring_strides(x) * 1

        @staticmethod
        def backward(ctx, gradient):
            assert ctx.is_contiguous
            return gradient

    assert failed(Deform.apply, checks="layout") == {"layout"}


def test_a_report_without_any_check_is_not_ok():
    assert failed(torch.sin, (X.detach(),), checks="layout", random=True) == {"layout"}
    with pytest.raises(ValueError, match="at least one check"):
        check_op(torch.sin, (X,), checks="layout", skip="layout")


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (AssertionError(), "unsupported"),
        (
            RuntimeError('a INTERNAL ASSERT FAILED at "/me/ops.cpp":50, please report'),
            "unsupported",
        ),
        (RuntimeError('a INTERNAL ASSERT FAILED at "/pytorch/aten/src/ATen/A.cpp":5'), "failed"),
    ],
)
def test_an_extensions_own_assertion_is_a_refusal(error, status):
    def strict(x):
        if not x.is_contiguous():
            raise error
        return x * 2

    result = check_op(strict, (X,), checks="layout").results[0]
    assert (result.status, len(result.detail) > 20) == (status, True)


def test_the_time_limit_is_for_one_call():
    def slow(x):
        time.sleep(0.02)
        return x.sin()

    assert failed(slow, checks="gradient", timeout=30 if torch.cuda.is_available() else 1) == set()


def test_the_child_has_the_callers_threads_so_that_races_show():
    X.detach().repeat(2000, 100).sin()  # It starts OpenMP's threads, which a fork lacks.
    threads = torch.get_num_threads()

    def threaded(x):
        assert torch.get_num_threads() == threads or torch.cuda.is_available()
        return x.repeat(2000, 10).sin()

    assert failed(threaded, (X.detach(),), checks="repeat") == set()


def test_a_script_needs_no_main_guard_and_runs_once(tmp_path, real_device):
    (tmp_path / "script.py").write_text(f"""
import os, torch
from gridkit.testing import check_op

print("started")
def doubled(x):
    return x * 2 if len(x) else os.abort()

report = check_op(doubled, (torch.randn(6, 5, device="{real_device}"),))
print([failure.check for failure in report.failures], report.notes)
""")
    done = python("script.py", cwd=tmp_path)
    assert done.stdout == "started\n['empty'] ()\n", done.stderr


@pytest.mark.hardware
def test_work_on_the_wrong_stream_is_caught():
    def on_the_default_stream(x):
        with torch.cuda.stream(torch.cuda.default_stream()):
            return x * 2

    assert failed(torch.sin, checks=["stream", "device"]) == set()
    assert failed(on_the_default_stream, checks="stream") == {"stream"}
