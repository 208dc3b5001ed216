"""check_op gives the same verdict whatever the units of the inputs and the results."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gridkit.testing import assert_op, check_op
from tests.testing.test_check_op import failed, ignoring_strides, noise, with_backward

X = noise(8, 12)
SCALES = [(1, 1), (1e-6, 1), (1e4, 1), (1, 1e-6), (1, 1e4)]


def scaled(x, factor):
    return (x.detach() * factor).requires_grad_()


def only_float32(op):
    def refusing(x):
        if x.dtype != torch.float32:
            raise TypeError("expected float32")
        return op(x)

    return refusing


FORMS = {
    "any dtype": lambda op: op,
    "only float32": only_float32,
    "float32 inside": lambda op: lambda x: op(x.float()).to(x.dtype),
}


def gradient_times(y, factor):
    return y.detach() + factor * (y - y.detach())


def gradient_status(op, x=X):
    return check_op(op, (x,), checks="gradient").results[0].status


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("size", "gain"), SCALES)
@pytest.mark.parametrize("function", [F.leaky_relu, lambda x: x.square().mean()])
def test_a_wrong_gradient_fails_at_every_scale(function, size, gain, form):
    def status(factor):
        op = FORMS[form](lambda x: gradient_times(function(x) * gain, factor))
        return gradient_status(op, scaled(X, size))

    assert [status(factor) for factor in (1, 0, -1, 1.05)] == ["passed", *["failed"] * 3]


@pytest.mark.parametrize("form", FORMS)
def test_one_wrong_element_of_many_fails(form):
    def backward(gradient):
        result = gradient * 2
        result[41, 57] = 0
        return result

    assert gradient_status(FORMS[form](with_backward(backward)), noise(100, 100)) == "failed"


def test_a_large_output_hides_no_wrong_gradient_of_a_small_one():
    assert gradient_status(lambda x: (x * 1e6, gradient_times(x.sin() / 1e6, -1))) == "failed"


def test_a_masks_constant_hides_nothing():
    def masked(x):
        return x.masked_fill(torch.eye(8, 12, dtype=torch.bool), -1e30)

    assert gradient_status(only_float32(lambda x: masked(gradient_times(x, 2)))) == "failed"
    assert failed(lambda x: masked(x * 1.01), (X.detach(),), masked, checks="values") == {"values"}


def test_an_input_that_is_left_out_of_the_graph_fails():
    assert failed(lambda x, y: x * y.detach(), (X, scaled(X, 2)), checks="gradient") == {"gradient"}
    assert gradient_status(lambda x: x.detach() * 2) == "failed"
    assert gradient_status(lambda x: x.detach() * 2, X.detach()) == "unsupported"
    assert gradient_status(lambda x: x.detach().round()) == "unsupported"
    assert failed(lambda x: x.detach() * 2, (X,), lambda x: x * 2) == {"gradient"}


def test_what_finite_differences_cannot_see_is_skipped_and_not_passed():
    assert gradient_status(only_float32(lambda x: 1e6 + gradient_times(x, -1) / 1e6)) == "skipped"


@pytest.mark.parametrize(("size", "gain"), SCALES)
def test_a_gradient_that_ignores_strides_fails_at_every_scale(size, gain):
    doubles = with_backward(lambda gradient: ignoring_strides(gradient * gain) * 2)
    assert failed(doubles, (scaled(X, size),), checks="layout") == {"layout"}


@pytest.mark.parametrize(("size", "gain"), SCALES)
def test_a_wrong_16_bit_kernel_fails_at_every_scale(size, gain):
    def op(x):
        return x.flip(0) * gain if x.dtype == torch.bfloat16 else x * gain

    assert failed(op, (scaled(X, size),), checks="values") == {"values"}


SOUND = {
    "a sum that cancels": lambda x: (x - x.mean()).sum(),
    "a gradient that cancels": lambda x: x.softmax(1).sum(1),
    "saturation": torch.sigmoid,
    "kinks": lambda x: F.max_pool1d(x.relu(), 2),
    "a staircase": lambda x: (x / x.detach().abs().max()).round(decimals=3),
    "a pole": lambda x: 1 / x,
}


@pytest.mark.parametrize("size", [1e-6, 1, 1e4])
@pytest.mark.parametrize("name", SOUND)
def test_no_false_alarm_at_any_scale(name, size):
    assert_op(SOUND[name], (scaled(X, size),), checks=["values", "layout", "gradient", "repeat"])


def test_a_bias_before_a_batch_norm_has_only_noise_for_a_gradient():
    torch.manual_seed(0)
    assert_op(nn.Sequential(nn.Linear(12, 5), nn.BatchNorm1d(5)), (X,))


def test_written_arguments_are_compared_beside_a_result():
    def step(x, total, share=1.0):
        total.add_(x, alpha=share)
        return x * 2

    inputs, options = (X.detach(), torch.ones(8, 12)), {"mutates": 1, "checks": "values"}
    (failure,) = check_op(lambda *given: step(*given, 0.5), inputs, step, **options).failures
    assert failure.detail.startswith("argument 1 at")
    assert failed(step, inputs, step, **options) == set()
    assert failed(step, inputs, lambda x, total: x * 2, **options) == set()


def test_a_python_number_among_the_outputs_is_compared():
    def op(x):
        return x * 2, float(ignoring_strides(x.detach())[0, 1])

    assert failed(op, checks=["layout", "dtype"]) == {"layout"}


def test_a_parameters_gradient_is_compared_between_layouts():
    class ReadsRawInput(nn.Linear):
        def forward(self, x):
            misread = F.linear(ignoring_strides(x.detach()), self.weight)
            return F.linear(x, self.weight.detach()) + (misread - misread.detach())

    failures = check_op(ReadsRawInput(12, 3), (X,), checks="layout").failures
    assert failures and all(f.detail.startswith("gradient of weight") for f in failures)


def test_inputs_of_different_layouts():
    def add(x, y):
        return x + (y.as_strided(y.shape, x.stride()) if x.T.is_contiguous() else y)

    failures = check_op(add, (X.detach(), X.detach() * 2), checks="layout").failures
    assert [failure.case for failure in failures] == ["only tensor 0 permuted"]


def test_a_result_in_a_static_buffer():
    buffer = torch.empty(8, 12)
    assert failed(buffer.copy_, (X.detach(),), checks="repeat") == {"repeat"}
