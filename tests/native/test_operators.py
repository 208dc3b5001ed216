"""What holds for every operator that gridkit registers."""

import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gridkit.native.launch import launch
from tests.support.every_operator import recorded_calls, run_everything
from tests.support.streams import waits_in

# They never wait, but a graph's next replay would overwrite the maps that are cached from them.
MAP_MAKERS = {f"gridkit::sparse_{name}" for name in ("neighbors", "parent_map", "invert", "sorted")}

# The operators whose CUDA kernels for real numbers torch compiles at run time, with NVRTC.
JITERATOR = re.compile(
    r"(prod|gcd|lcm|exp2|sinc|erfc|erfinv|i0|(l|di|poly|mvl)gamma|kaiser_window|special_.*)_?"
)


@pytest.mark.gpu
@pytest.mark.skipif(not hasattr(torch.Tag, "cudagraph_unsafe"), reason="torch lacks the tag")
def test_the_operators_that_wait_are_kept_out_of_cuda_graphs():
    calls = recorded_calls("cuda")
    waiting = {operator.name() for operator, args in calls if waits_in(operator, *args)}
    tagged = {
        operator.name() for operator, _ in calls if torch.Tag.cudagraph_unsafe in operator.tags
    }
    assert tagged == waiting | MAP_MAKERS | {"gridkit::sparse_cell_size"}  # It reads the host.
    assert not waiting & MAP_MAKERS


@pytest.mark.gpu
@torch.no_grad()
def test_every_operator_that_does_not_wait_can_be_captured():
    with torch.enable_grad():
        calls = recorded_calls("cuda")
    for operator, args in calls:
        if waits_in(operator, *args):
            continue
        expected, graph = operator(*args), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            found = operator(*args)
        graph.replay()
        torch.testing.assert_close(found, expected, msg=operator.name())


@pytest.mark.gpu
def test_an_argument_on_another_device_is_named():
    for operator, args in dict(recorded_calls("cuda")).items():
        positions = [
            n for n, arg in enumerate(args) if isinstance(arg, torch.Tensor) and arg.is_cuda
        ]
        for stray in positions if len(positions) > 1 else []:
            mixed = [arg.cpu() if n == stray else arg for n, arg in enumerate(args)]
            name = operator._schema.arguments[stray].name
            with pytest.raises(ValueError, match=f"{name} on cpu") as caught:
                operator(*mixed)
            assert "on cuda:0" in str(caught.value)


def test_a_launch_names_mixed_devices():
    with pytest.raises(ValueError, match="grid on cpu, points on meta"):
        launch(
            "reverse_forward",
            grid=torch.ones(1, 2, 2, 2),
            points=torch.empty(1, 8, 3, device="meta"),
        )


class TorchOperators(TorchDispatchMode):
    """Those that run, inside gridkit's operators too."""

    def __init__(self, device):
        super().__init__()
        self.key, self.names = getattr(torch.DispatchKey, device.type.upper()), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "gridkit":
            with self:
                return operator._op_dk(self.key, *args, **(kwargs or {}))
        self.names.add(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


def test_no_operator_needs_a_compiler_at_run_time(device):
    with TorchOperators(device) as seen:
        run_everything(device)
    assert "narrow_copy" in seen.names  # Only called inside an operator.
    assert not [name for name in seen.names if JITERATOR.fullmatch(name)]
