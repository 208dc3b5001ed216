"""Sums over very many rows. The terms are equal, so that their rounding errors never cancel."""

import functools

import pytest
import torch

from gridkit import sparse
from gridkit.native.launch import runs_cuda_code
from gridkit.sparse._ops import conv_plans, tiles
from gridkit.sparse._ops.conv import convolve_rows, sparse_conv_weight_gradient
from gridkit.sparse._ops.pool import sparse_pool_sum
from gridkit.sparse._ops.segments import reduce_rows, sparse_total, take_rows
from gridkit.testing._runs import evaluate
from tests.support.helpers import assert_agree

ROWS = 1_000_000


def line(features):
    coords = torch.zeros(len(features), 2, dtype=torch.int32)
    coords[:, 1] = torch.arange(len(features))
    return sparse.SparseTensor(features, coords.to(features.device))


def assert_all_near(found, expected, rtol=1e-5):
    found = found.detach().cpu().double()
    torch.testing.assert_close(found, torch.full_like(found, expected), rtol=rtol, atol=0)


@pytest.mark.parametrize("kind", [sparse.InstanceNorm, functools.partial(sparse.GroupNorm, 2)])
def test_a_constant_channel_is_normalised_to_zero(device, kind):
    features = torch.tensor([100.1, 100.1, -54321.7, -54321.7], device=device).repeat(50_001, 1)
    assert not kind(4, affine=False)(line(features)).features.any()


@pytest.mark.parametrize("channels", [1, 9])
def test_the_mean_of_equal_rows_is_that_row(backend, channels):
    rows = (torch.randn(40, channels) * 100).to(backend)
    target = torch.arange(40).repeat_interleave(torch.randint(1, 700, (40,))).to(backend)
    assert torch.equal(reduce_rows(rows[target], target, 40, "mean"), rows)


def test_a_sum_of_rows_and_the_gradient_of_a_broadcast(device):
    target = torch.zeros(ROWS, dtype=torch.int64, device=device)
    values = torch.full((ROWS, 1), 0.7, device=device)
    assert_all_near(reduce_rows(values, target, 1, "sum"), 0.7 * ROWS)
    row = torch.ones(1, 1, device=device, requires_grad=True)
    take_rows(row, target).backward(values)
    assert_all_near(row.grad, 0.7 * ROWS)


def test_a_vast_pooling_window(device):
    table = torch.arange(100_000, dtype=torch.int32, device=device)[:, None]
    features = torch.full((100_000, 2), 0.7, device=device)
    assert_all_near(sparse_pool_sum(features, table, table[0], None, None), 70_000)


def weight_gradient(features, grad_out, groups, offsets=1):
    """Of a layer in which every offset reads the output's own row."""
    order = torch.arange(len(features), dtype=torch.int32, device=features.device)
    return sparse_conv_weight_gradient(
        features, grad_out, order.repeat(offsets, 1), order, groups, False, None
    )


@pytest.fixture
def few_parts(monkeypatch):
    """Plans as for a wide layer, whose sums are hardly divided. Those take too long to test."""
    plan_gradient = conv_plans.plan_gradient

    def in_one_run(*layer):
        plan = plan_gradient(*layer)
        return plan if plan.side else plan._replace(shares=1)

    monkeypatch.setattr(conv_plans, "plan_gradient", in_one_run)
    monkeypatch.setattr(conv_plans, "EMULATED", tiles.Gpu(1))
    monkeypatch.setattr(conv_plans, "gpu_of", lambda device: tiles.Gpu(1))


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_a_weight_gradient(device, few_parts, groups):
    rows = 100_000 if runs_cuda_code(device) and groups < 4 else ROWS  # Emulated tiles are slow.
    features, grad_out = (torch.full((rows, 4), value, device=device) for value in (0.1, 0.7))
    assert_all_near(weight_gradient(features, grad_out, groups), 0.07 * rows, 2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_every_leg_of_a_long_weight_gradient_counts_once(device, dtype, few_parts):
    """Whole numbers leave nothing to round."""
    features, grad_out = (torch.randint(-1, 2, (70_000, width)).double() for width in (3, 5))
    found = weight_gradient(features.to(device, dtype), grad_out.to(device, dtype), 1, offsets=2)
    assert torch.equal(found.cpu(), (features.T @ grad_out).to(dtype).expand(2, 3, 5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_whole_offsets_add_their_legs_in_the_gradient_itself(device, dtype, few_parts):
    features, grad_out = (torch.randint(-1, 2, (3000, width)).double() for width in (3, 5))
    found = weight_gradient(features.to(device, dtype), grad_out.to(device, dtype), 1, offsets=7)
    assert torch.equal(found.cpu(), (features.T @ grad_out).to(dtype).expand(7, 3, 5))


def test_the_weight_gradient_of_a_pointwise_layer():
    weight = torch.ones(1, 4, 4, requires_grad=True)
    out = convolve_rows(torch.full((ROWS, 4), 0.1), weight, None)
    out.backward(torch.full_like(out, 0.7))
    assert_all_near(weight.grad, 0.07 * ROWS)


def test_a_long_pointwise_layer_is_a_linear_one(device, dtype):
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in ([1100, 3], [1, 3, 5], 5)]
    linear = evaluate(lambda x, w, b: (x.double() @ w[0].double() + b.double()).to(dtype), inputs)
    assert_agree(evaluate(convolve_rows, inputs, device), linear)


def test_a_bias_gradient(device):
    assert_all_near(sparse_total(torch.full((ROWS, 2), 0.7, device=device)), 0.7 * ROWS)


@pytest.mark.hardware_on_cuda
@pytest.mark.parametrize("kind", [sparse.BatchNorm, sparse.InstanceNorm, sparse.LayerNorm])
def test_the_gradients_of_a_norm(real_device, kind):
    signs = torch.tensor([[1.0, -1], [-1, 1]], device=real_device).repeat(ROWS // 2, 1)
    features, layer = (signs + 64).requires_grad_(), kind(2, eps=1e-12).to(real_device)
    layer(line(features)).features.backward(0.7 + 0.3 * signs)
    weight, bias = layer.parameters()
    assert_all_near(weight.grad, 0.3 * ROWS)
    assert_all_near(bias.grad, 0.7 * ROWS)
    # Neither a shift nor a stretch of the features changes the output.
    assert features.grad.abs().max() < 1e-5


@pytest.mark.parametrize(
    "make",
    [
        lambda: sparse.Conv1d(1, 1, 3, bias=True),
        lambda: sparse.Conv1d(6, 6, 3, groups=2, bias=True),
        lambda: sparse.Conv1d(37, 37, 3, groups=37, bias=True),
        lambda: sparse.InstanceNorm(1),
        lambda: sparse.GroupNorm(1, 37),
        lambda: sparse.LayerNorm(5),
        lambda: sparse.BatchNorm(1),
    ],
)
def test_the_bits_do_not_depend_on_the_threads(make, few_parts):
    layer, before, runs = make(), torch.get_num_threads(), []
    parameters = list(layer.parameters())
    features, grad_out = torch.randn(2, 70_001, len(parameters[-1]))
    x = line(features.requires_grad_())
    try:
        for threads in (1, 8):
            torch.set_num_threads(threads)
            out = layer(x).features
            runs.append([out, *torch.autograd.grad(out, [features, *parameters], grad_out)])
    finally:
        torch.set_num_threads(before)
    assert [torch.equal(*pair) for pair in zip(*runs, strict=True)] == [True] * 4


def test_a_layer_with_a_kernel_of_one():
    layer = sparse.Conv1d(4, 4, 1)
    out = layer(line(torch.full((ROWS, 4), 0.1))).features
    out.backward(torch.full_like(out, 0.7))
    assert_all_near(layer.weight.grad, 0.07 * ROWS)


def test_a_constant_group_of_any_size_is_normalised_to_zero():
    for channels in (3, 5, 7, 24):
        for value in (99.9, 100.3, 100.7):
            x = line(torch.full((10, channels), value))
            assert not sparse.GroupNorm(1, channels, affine=False)(x).features.any()


@pytest.mark.parametrize("how", ["hooked", "compiled"])
def test_batch_norm_without_its_own_kernels(how):
    signs = torch.tensor([[1.0, -1], [-1, 1]]).repeat(ROWS // 2, 1)
    layer = sparse.BatchNorm(2, eps=1e-12)
    if how == "hooked":
        layer.bn.register_forward_hook(lambda *_: None)
    else:
        layer = torch.compile(layer, fullgraph=True)
    with torch.no_grad():
        torch.testing.assert_close(layer(line(signs + 64.1)).features, signs, rtol=1e-4, atol=0)
