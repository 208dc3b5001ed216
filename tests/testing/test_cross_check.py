"""What cross_check compares in one call, and what it lets differ."""

import contextlib

import pytest
import torch
from torch.nn import functional as F

from gridkit.testing import CrossCheckError, _defined, cross_check
from tests.testing.test_check_op import ignoring_strides, noise

X = noise(60, 50).detach().T


@pytest.fixture
def run(tmp_path):
    """Registers a kernel, and calls it under cross_check."""

    def run(schema, kernel, *args, **options):
        with torch.library._scoped_library("once", "DEF") as library:
            library.define(f"op{schema}")
            library.impl("op", kernel, "CPU")
            with cross_check(tmp_path, **options) as counts:
                torch.ops.once.op(*args)
        assert counts.checked == 1

    return run


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(("size", "gain"), [(1, 1e-9), (1e4, 1e-6), (1e-6, 1), (1e-6, 1e4)])
def test_a_wrong_result_of_any_size(run, size, gain, dtype):
    x = (X * size).to(dtype)
    run("(Tensor x) -> Tensor", lambda x: x.sum(1) * gain, x)
    with pytest.raises(CrossCheckError, match="result 0"):
        run("(Tensor x) -> Tensor", lambda x: ignoring_strides(x).sum(1) * gain, x)


def test_a_sum_that_cancels_may_differ_by_its_terms_rounding(run):
    def in_memory_order(x):
        return x.as_strided([x.numel()], [1]).numpy().cumsum()[-1]

    x = X - X.mean()
    assert abs(in_memory_order(x) / in_memory_order(x.contiguous()) - 1) > 0.01
    run("(Tensor x) -> Tensor", lambda x: torch.tensor(in_memory_order(x)), x)


@pytest.mark.parametrize("total", ["Tensor(a!) total", "Tensor total"])
def test_a_wrong_written_argument_beside_a_result(run, total):
    def kernel(x, total):
        total.add_(ignoring_strides(x))
        return x * 2

    with pytest.raises(CrossCheckError, match="input 1 afterwards"):
        run(f"(Tensor x, {total}) -> Tensor", kernel, X, torch.zeros(X.shape))


@pytest.mark.parametrize(
    ("returns", "second"),
    [
        ("Tensor", lambda x: ignoring_strides(x) / 1e9),
        ("Tensor", lambda x: x.float() * 1 if x.is_contiguous() else x.double()),
        ("int", lambda x: int(ignoring_strides(x).argmax())),
        ("Tensor[]", lambda x: [x * 1] * (1 + x.is_contiguous())),
        ("Tensor", lambda x: torch.empty(1000)),
    ],
)
def test_every_output_is_compared(run, returns, second):
    with pytest.raises(CrossCheckError):
        run(f"(Tensor x) -> (Tensor, {returns})", lambda x: (x * 2, second(x)), X)
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_given_tolerance_holds(run):
    def kernel(x):
        return x * (1 if x.is_contiguous() else 1.01)

    run("(Tensor x) -> Tensor", kernel, X, tolerance=0.02)
    with pytest.raises(CrossCheckError):
        run("(Tensor x) -> Tensor", kernel, X, tolerance=0.005)


def test_an_argument_that_is_a_view_of_the_written_one():
    x = X.clone()
    with cross_check() as counts:
        x.add_(x)
        x.mul_(x.view_as(x))
    assert counts.checked == 2


LINEAR_ALGEBRA = {
    name: getattr(torch.linalg, name)
    for name in ["det", "slogdet", "inv", "svdvals", "eigvals", "qr", "lu", "lu_factor", "pinv"]
} | {
    "solve": lambda a: torch.linalg.solve(a, a[0]),
    "eigh": lambda a: torch.linalg.eigh((a + a.T).T).eigenvalues,
}


@pytest.mark.parametrize("name", LINEAR_ALGEBRA)
def test_factors_of_a_transposed_matrix_are_no_alarm(name, real_device, tmp_path):
    matrix = noise(7, 7).detach().to(real_device).requires_grad_()
    # On CUDA, torch 2.11's eigvals overwrites a transposed input. That alarm is right.
    probe = matrix.detach().clone().requires_grad_()
    LINEAR_ALGEBRA[name](probe.T)
    if not torch.equal(probe, matrix):
        assert (name, real_device.type) == ("eigvals", "cuda")
        with pytest.raises(CrossCheckError, match="input 0 afterwards"), cross_check(tmp_path):
            LINEAR_ALGEBRA[name](matrix.T)
        return
    with cross_check() as counts:
        results = LINEAR_ALGEBRA[name](matrix.T)
        results = results if isinstance(results, tuple) else (results,)
        sum(x.abs().sum() for x in results if x.requires_grad).backward()
    assert counts.checked > 0


TIES = torch.tensor([[3.0, 1.0, 3.0, 2.0]])


@pytest.mark.parametrize(
    ("indices", "is_right"), [([0, 2], True), ([2, 0], True), ([0, 3], False), ([0, 0], False)]
)
def test_indices_may_differ_only_among_ties(indices, is_right):
    rule, values = _defined.rule_for("aten::topk", False), torch.tensor([[3.0, 3.0]])
    found, expected = (
        rule({"self": TIES, "dim": 1}, [values, torch.tensor([chosen])])
        for chosen in (indices, [0, 2])
    )
    assert all(map(torch.equal, found, expected)) == is_right


@pytest.mark.filterwarnings("ignore:.*[Oo]verrid")
@pytest.mark.parametrize("is_wrong", [False, True])
def test_of_two_writes_to_one_element_either_may_win(is_wrong, tmp_path):
    def index_copy(self, dim, index, source):
        out, pairs = self.clone(), list(zip(index.tolist(), source, strict=True))
        for row, values in pairs if source.is_contiguous() else pairs[::-1][is_wrong:]:
            out[row] = values
        return out

    outcome = pytest.raises(CrossCheckError) if is_wrong else contextlib.nullcontext()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("index_copy", index_copy, "CPU")
        with outcome, cross_check(tmp_path):
            torch.zeros(3, 60).index_copy(0, torch.tensor([1, 1, 2]), X[:3])


@pytest.mark.parametrize("fault", [None, "cudnn_batch_norm", "cudnn_batch_norm_backward"])
def test_cudnns_batch_normalisation_is_compared_with_the_cpus(fault, tmp_path):
    """Plain formulas stand for cuDNN, which saves the mean and the inverse deviation."""

    def forward(x, weight, bias, running_mean, running_var, training, momentum, eps):
        mean, inverse = x.mean(0), (x.var(0, correction=0) + eps).rsqrt()
        running_mean.lerp_(mean, momentum), running_var.lerp_(x.var(0), momentum)
        out = (x - mean) * inverse * weight + bias + (fault == "cudnn_batch_norm")
        return out, mean, inverse, x.new_empty(0, dtype=torch.uint8)

    def backward(x, grad, weight, running_mean, running_var, mean, inverse, eps, reserve):
        unit = (x - mean) * inverse
        grad_x = (grad - grad.mean(0) - unit * (grad * unit).mean(0)) * inverse * weight
        return grad_x, (grad * unit).sum(0), grad.sum(0) + (fault == "cudnn_batch_norm_backward")

    x, layer = noise(20, 3).detach().float().requires_grad_(), torch.nn.BatchNorm1d(3)
    state = layer.weight, layer.bias, layer.running_mean, layer.running_var
    outcome = (
        pytest.raises(CrossCheckError, match=rf"{fault}\.") if fault else contextlib.nullcontext()
    )
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("cudnn_batch_norm", forward, "CPU")
        library.impl("cudnn_batch_norm_backward", backward, "CPU")
        with outcome, cross_check(tmp_path) as counts:
            torch.cudnn_batch_norm(x, *state, True, 0.1, 1e-5)[0].sin().sum().backward()
    assert not [name for name in counts.unchecked if "norm" in name]


def test_pooling_with_ties_and_running_statistics(real_device):
    image = noise(2, 6, 6, 3).detach().round().to(real_device).permute(0, 3, 1, 2)
    with cross_check() as counts:
        F.max_pool2d(torch.nn.BatchNorm2d(3, device=real_device)(image), 2, return_indices=True)
    assert not [name for name in counts.unchecked if "norm" in name or "pool" in name]
