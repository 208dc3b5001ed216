"""The operators as citizens of torch."""

import copy
import ctypes
import pickle

import pytest
import torch

import gridkit
from gridkit.testing._layouts import strided
from gridkit.testing._runs import deterministic, evaluate
from tests.grid.operators import every_operator, on, sample
from tests.support.helpers import INDUCTOR, assert_agree, need_memory, python

LAYOUTS = {
    "strided": strided,
    "offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "negated": lambda x: torch._neg_view(-x),
    "channels_last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
}


@every_operator
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_inputs_and_gradients(device, name, layout, dtype):
    case = sample(name, dtype)
    found = evaluate(case.native, case.inputs, device, LAYOUTS[layout])
    assert_agree(found, evaluate(case.twin, case.inputs))


@every_operator
def test_expanded_inputs_and_gradients(device, name):
    case = sample(name, batch=1)

    def expanded(function):
        return lambda *inputs: function(*(x.expand(3, *x.shape[1:]) for x in inputs)).sum(1)

    assert_agree(
        evaluate(expanded(case.native), case.inputs, device),
        evaluate(expanded(case.twin), case.inputs),
    )


@every_operator
@pytest.mark.parametrize("mode", ["train", "eval", "inference"])
@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16])
def test_autocast_changes_neither_dtype_nor_values(real_device, name, dtype, mode, low):
    case = sample(name, dtype)
    inputs = on(real_device, case.inputs)
    with torch.autocast(real_device.type, low), torch.inference_mode(mode == "inference"):
        result = case.native.train(mode == "train")(*inputs)
    assert result.dtype == dtype
    assert_agree(result, case.twin(*case.inputs))


@every_operator
def test_gradcheck(device, name):
    case = sample(name, torch.float64, count=4, scale=3, channels=2)
    inputs = on(device, case.inputs)
    assert torch.autograd.gradcheck(case.native, inputs, nondet_tol=1e-12)


@pytest.mark.parametrize(
    ("name", "operator", "options"),
    [
        ("gridding", "gridding", (4, False)),
        ("gridding", "gridding_dropping", (4,)),
        ("reverse", "gridding_reverse", ()),
        ("sampling", "cubic_feature_sampling", (2,)),
        ("splat", "splat", ([3, 4, 5], True)),
    ],
)
def test_opcheck(real_device, name, operator, options):
    inputs = [strided(x.detach()).requires_grad_(x.requires_grad) for x in sample(name).inputs]
    with deterministic():
        report = torch.library.opcheck(
            getattr(torch.ops.gridkit, operator).default, (*on(real_device, inputs), *options)
        )
    assert set(report.values()) == {"SUCCESS"}


def grnet(source, points, features):
    grid = source.gridding(points, 8)
    sampled = source.cubic_feature_sampling(points, features * grid[:, None]).mean(2)
    return source.gridding_reverse(grid + 0.1).sum(1)[:, :1, None, None, None] + source.splat(
        points, sampled, (2, 3, 4)
    )


@pytest.mark.parametrize("compiler", ["aot_eager", INDUCTOR])
def test_compile_as_one_graph_for_any_number_of_points(real_device, compiler):
    torch.compiler.reset()
    compiled = torch.compile(grnet, fullgraph=True, dynamic=True, backend=compiler)
    for count in (20, 33):
        inputs = (
            torch.rand(2, count, 3).requires_grad_(),
            torch.randn(2, 5, 8, 8, 8).requires_grad_(),
        )
        with torch._dynamo.config.patch(error_on_recompile=count > 20):
            found = evaluate(lambda *x: compiled(gridkit, *x), inputs, real_device)
        assert_agree(found, evaluate(lambda *x: grnet(gridkit, *x), inputs))


def test_the_first_use_may_be_inside_a_compiled_function():
    code = """import torch, gridkit
f = torch.compile(lambda p: gridkit.gridding(p, 4), fullgraph=True, backend="eager")
print(f(torch.full((1, 2, 3), 0.5)).sum().item())"""
    result = python("-c", code)
    assert result.stdout == "2.0\n", result.stderr


@every_operator
def test_modules_survive_copying_and_leave_inputs_alone(name):
    case = sample(name)
    before = copy.deepcopy(case.inputs)
    for module in (copy.deepcopy(case.native), pickle.loads(pickle.dumps(case.native))):
        assert_agree(evaluate(module, case.inputs), evaluate(case.twin, before))
    assert all(map(torch.equal, case.inputs, before))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers(start):
    clouds, module = torch.rand(2, 2, 20_000, 3), gridkit.Gridding(16)
    expected = [module(points) for points in clouds]
    loader = torch.utils.data.DataLoader(
        clouds, None, collate_fn=module, num_workers=1, multiprocessing_context=start, timeout=120
    )
    assert [torch.equal(*pair) for pair in zip(loader, expected, strict=True)] == [True, True]


@pytest.mark.parametrize("name", ["gridding", "sampling", "splat"])
def test_bits_repeat_in_deterministic_mode(device, name, monkeypatch):
    case = sample(name, batch=1, count=10_000, channels=1)
    case.inputs[0].data[:, ::2].mul_(0.2).add_(0.25)  # The others stay in float32 on a GPU.
    runs = []
    for run in range(20):
        monkeypatch.setenv("GRIDKIT_EMULATOR_SEED", str(run))
        with deterministic():
            runs.append(evaluate(case.native, case.inputs, device))
    assert all(torch.equal(run[key], runs[0][key]) for run in runs for key in run)


def test_atomics_do_not_repeat_so_the_test_above_can_fail(emulator, monkeypatch):
    points = torch.rand(1, 1000, 3) * 0.2  # Crowds add in float64, which would hide the order.
    first = gridkit.gridding(points, 4)
    monkeypatch.setenv("GRIDKIT_EMULATOR_SEED", "1")
    assert not torch.equal(gridkit.gridding(points, 4), first)


@every_operator
@pytest.mark.parametrize("batch", [1, 5])
def test_bits_do_not_depend_on_the_number_of_threads(name, batch):
    case, before, runs = (
        sample(name, batch=batch, count=5000, scale=33),
        torch.get_num_threads(),
        [],
    )
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            runs.append(evaluate(case.native, case.inputs))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(run[key], runs[0][key]) for run in runs for key in run)


def test_gridding_takes_one_launch_each_way_and_saves_only_the_points(emulator):
    launches = ctypes.CDLL(emulator.__file__).emulator_launches
    points, before = torch.rand(16, 100, 3, requires_grad=True), launches()
    grid = gridkit.gridding(points, 8)
    assert [saved.data_ptr() for saved in grid.grad_fn.saved_tensors] == [points.data_ptr()]
    grid.sum().backward()
    assert launches() - before == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gridding", "splat"])
@pytest.mark.hardware_on_cuda
def test_a_scatter_onto_more_than_2_to_the_31_elements(device, name):
    need_memory(device, 10)
    points = torch.full((1025, 1, 3), 0.99, device=device, requires_grad=True)
    if name == "gridding":
        grid = gridkit.gridding(points, 128)
    else:
        grid = gridkit.splat(points, torch.ones_like(points[..., :1]), 128)[:, 0]
    assert grid.numel() > 2**31
    assert grid[-1, -1, -1, -1] == grid[0, -1, -1, -1] > 0
    grid.backward(grid.detach())
    assert torch.equal(points.grad[-1], points.grad[0])
    assert points.grad.all()


@pytest.mark.slow
@pytest.mark.hardware_on_cuda
def test_sampling_and_reverse_of_more_than_2_to_the_31_elements(real_device):
    need_memory(real_device, 7)
    grid = torch.rand(1, 64, 64, 64).half().to(real_device)
    points = gridkit.gridding_reverse(grid.expand(2732, -1, -1, -1))
    assert points.numel() > 2**31
    assert torch.equal(points[-1], gridkit.gridding_reverse(grid)[0])
    del points
    features = torch.rand(1, 64, 4, 4, 4).half().to(real_device)
    samples = gridkit.cubic_feature_sampling(grid.new_zeros(1, 2**22 + 1, 3), features)
    assert samples.numel() > 2**31
    assert torch.equal(samples[0, -1], features[0, :, 2:, 2:, 2:].flatten(1).T)
