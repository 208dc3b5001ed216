"""Plain eager calls skip the dispatcher, all others reach it, and both give the same."""

import contextlib
import sys
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from gridkit import sparse
from gridkit.sparse._ops.conv import sparse_conv
from tests.sparse.networks import ones, random_tensor, three_sites, values

CONV = torch.ops.gridkit.sparse_conv.default
GRADIENTS = {"sparse_conv_input_gradient", "sparse_conv_weight_gradient"}


@contextlib.contextmanager
def dispatched():
    """The names of gridkit's operators that this thread gives to the dispatcher.

    Python's own profiling hook sees them, as torch's means would turn the short cut off.
    """
    names = set()

    def hook(frame, event, _):
        if event == "call" and frame.f_code is type(CONV).__call__.__code__:
            namespace, name = frame.f_locals["self"].name().split("::")
            if namespace == "gridkit":
                names.add(name)

    sys.setprofile(hook)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield names
    finally:
        sys.setprofile(None)


class FunctionMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


class DispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **(kwargs or {}))


class Subclass(torch.Tensor):
    pass


def operands(device="cpu"):
    """For `sparse_conv`, which gives [3, 3, 4] with them."""
    x, layer = three_sites(device), ones(sparse.Conv3d(1, 1, 3), device)
    link = layer._link(x._sites, x._sites)
    bias = torch.zeros(1, device=device)
    return [x.features, layer.weight.detach(), bias, *link.map(), None, None, link.mirror, None]


def network(bias):
    return sparse.Sequential(
        sparse.Conv3d(4, 6, 3, bias=bias),
        sparse.Conv3d(6, 1, 3, bias=bias, region="cross"),
        sparse.Conv3d(1, 4, 2, 2, bias=bias),
        sparse.Conv3d(4, 4, 3, groups=2, bias=bias),
        sparse.MaxPool(3, 1),
        sparse.AvgPool(3, 1),
        sparse.ConvTranspose3d(4, 4, 2, 2, bias=bias),
    )


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_plain_calls_skip_the_dispatcher_and_keep_their_bits(device, bias, autocast):
    x, net = random_tensor(40, 4, device), network(bias).to(device)

    def step():
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            out = net(x).features
        return [out, *torch.autograd.grad(out.square().sum(), [x.features, *net.parameters()])]

    with dispatched() as names, DispatchMode():
        expected = step()
    assert {"sparse_conv", "sparse_pool_sum", "sparse_pool_max", *GRADIENTS} <= names
    with dispatched() as names:
        found = step()
    assert not names
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_skips_it_too(real_device, mode):
    layer = ones(sparse.Conv3d(1, 1, 3), real_device)
    with mode():
        x = layer(three_sites(real_device))
        with dispatched() as names:
            out = layer(x)
    assert not names and values(out) == [6, 6, 4] and not out.features.requires_grad


@pytest.mark.parametrize("watcher", [FunctionMode, DispatchMode, torch.autograd.profiler.profile])
def test_whatever_watches_the_thread_sees_the_call(real_device, watcher):
    given = operands(real_device)
    with dispatched() as names, watcher():
        out = sparse_conv(*given)
    assert names == {"sparse_conv"} and out.flatten().tolist() == [3, 3, 4]


def test_the_profiler_names_the_operator_and_its_gradients():
    x, layer = random_tensor(9, 2), sparse.Conv3d(2, 2, 3)
    before = layer(x).features  # Its gradients are seen although its forward pass was not.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(x)
        before.sum().backward()
    names = {event.name.removeprefix("gridkit::") for event in profile.events()}
    assert {"sparse_conv", *GRADIENTS} <= names


UNUSUAL = {
    "subclass": lambda tensor: tensor.as_subclass(Subclass),
    "wrapper": lambda tensor: TwoTensor(tensor, tensor.clone()),
    "negated": lambda tensor: torch._neg_view(-tensor),
}


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("kind", UNUSUAL)
def test_an_unusual_tensor_among_the_operands_reaches_the_dispatcher(kind, place):
    given = operands()
    given[place] = UNUSUAL[kind](given[place])
    with dispatched() as names:
        out = sparse_conv(*given)
    assert names == {"sparse_conv"}
    assert getattr(out, "a", out).flatten().tolist() == [3, 3, 4]


def test_a_lazily_negated_gradient_keeps_its_sign(real_device):
    x, layer = random_tensor(9, 2, real_device), sparse.Conv3d(2, 2, 3, device=real_device)
    out, leaves = layer(x).features, [x.features, layer.weight]
    gradient = torch.randn_like(out)
    expected = torch.autograd.grad(out, leaves, -gradient, retain_graph=True)
    found = torch.autograd.grad(out, leaves, torch._neg_view(gradient))
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("convert", [FakeTensorMode().from_tensor, lambda t: t.to("meta")])
def test_tensors_without_values_get_a_shape(convert):
    given = [convert(arg) if isinstance(arg, torch.Tensor) else arg for arg in operands()]
    out = sparse_conv(*given)
    assert (out.shape, type(out), out.device) == ((3, 1), type(given[0]), given[0].device)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_functorch_and_batched_gradients_work():
    features, *rest = operands()

    def convolve(features):
        return sparse_conv(features, *rest).flatten()

    batch = torch.stack([features, 2 * features])
    assert torch.vmap(convolve)(batch).tolist() == [[3, 3, 4], [6, 6, 8]]
    assert torch.func.functionalize(convolve)(features).tolist() == [3, 3, 4]
    jacobian = torch.autograd.functional.jacobian(convolve, features, vectorize=True)
    assert jacobian.squeeze().tolist() == [[1, 1, 0], [1, 1, 0], [0, 0, 1]]


@pytest.mark.filterwarnings("ignore:`torch.jit.trace", "ignore::torch.jit.TracerWarning")
def test_jit_trace_is_refused_with_a_cached_map():
    features, *rest = operands()
    with pytest.raises(RuntimeError, match=r"sparse_conv: torch\.jit\.trace is not supported"):
        torch.jit.trace(lambda features: sparse_conv(features, *rest), features)


def test_a_compiled_graph_holds_the_operator():
    counter = CompileCounterWithBackend("eager")
    compiled = torch.compile(lambda *given: sparse_conv(*given), backend=counter, fullgraph=True)
    assert compiled(*operands()).flatten().tolist() == [3, 3, 4]
    assert CONV in [node.target for node in counter.graphs[0].graph.nodes]


def test_dynamo_does_not_enter_the_kernel_from_a_frame_that_it_gave_up():
    counter, given = CompileCounterWithBackend("eager"), operands()
    torch._dynamo.eval_frame.skip_code(sparse_conv.__code__)
    untraced = torch.compiler.disable(lambda *given: sparse_conv(*given), recursive=False)
    try:
        out = torch.compile(lambda *given: untraced(*given), backend=counter)(*given)
    finally:
        torch._dynamo.eval_frame.reset_code(sparse_conv.__code__)
    assert out.flatten().tolist() == [3, 3, 4] and counter.frame_count == 0


def test_nothing_is_recorded_below_autograd():
    features, *rest = operands()
    with torch._C._AutoDispatchBelowAutograd():
        assert not sparse_conv(features.requires_grad_(), *rest).requires_grad


def test_a_changed_input_is_refused():
    x, layer = random_tensor(9, 2), sparse.Conv3d(2, 2, 3)
    out = layer(x).features
    x.features.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_saved_tensor_hooks_hold_all_that_the_gradient_needs():
    x, layer = three_sites(), ones(sparse.Conv3d(1, 1, 2, 2))
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
        out = layer(x)
    (link,) = next(iter(out._sites._links.values()))
    originals = [weakref.ref(tensor) for tensor in (x.features, *link.map())]
    features = out.features
    del x, out, link
    assert [original() for original in originals] == [None] * 3
    features.sum().backward()
    assert layer.weight.grad.sum() == 7


def test_module_hooks_and_parametrizations_apply():
    class Doubled(nn.Module):
        def forward(self, weight):
            return 2 * weight

    x, layer = three_sites(), ones(sparse.Conv3d(1, 1, 3))
    assert values(layer(x)) == [3, 3, 4]
    parametrize.register_parametrization(layer, "weight", Doubled())
    layer.register_forward_pre_hook(lambda _, args: args[0].with_features(args[0].features + 1))
    assert values(layer(x)) == [10, 10, 10]


@pytest.mark.gpu
def test_a_layer_runs_on_its_own_gpu_whichever_is_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x, layer = three_sites("cuda:1"), ones(sparse.Conv3d(1, 1, 3), "cuda:1")
    with torch.cuda.device(0):
        out = layer(x)
        out.features.sum().backward()
        assert torch.cuda.current_device() == 0
    assert values(out) == [3, 3, 4] and layer.weight.grad.sum() == 10
