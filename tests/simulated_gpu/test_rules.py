"""The simulated GPU refuses what CUDA refuses. Each fault here is planted, and must be caught."""

import os

import pytest
import torch

import gridkit
from gridkit.native import launch
from tests.support.helpers import ROOT, python
from tests.support.streams import captured, without_synchronising

pytestmark = pytest.mark.usefixtures("simulated")


def cloud(device="cuda:0"):
    return torch.rand(1, 20, 3, device=device) - 0.5


def grid(points):
    return gridkit.gridding(points, 4, "drop")


def test_tensors_are_plain_and_the_devices_cannot_be_taken_for_hardware():
    values = torch.ones(3, device="cuda:1")
    assert type(values) is torch.Tensor and str(values.device) == "cuda:1"
    assert torch.cuda.device_count() == 2
    assert "SIMULATED" in torch.cuda.get_device_name(1)


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_devices_do_not_mix(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3, device="cuda:0") + torch.ones(3, device=other)


def test_the_host_cannot_read_device_memory():
    with pytest.raises(TypeError, match="to numpy"):
        torch.ones(3, device="cuda").numpy()


def test_a_sound_launch_passes_on_any_device_and_stream(simulated):
    points, before = cloud("cuda:1"), simulated.launches()
    with torch.cuda.stream(torch.cuda.Stream("cuda:1")), torch.cuda.device(0):
        found = grid(points)
    assert simulated.launches() > before
    torch.testing.assert_close(found.cpu(), grid(points.cpu()))


def plant_context(monkeypatch, context):
    """Gives the gridding kernel this (device, stream, threads), whatever gridkit asks for."""
    binary = launch.binary_for(torch.device("cuda", 1))
    kernel = binary.gridding_forward
    monkeypatch.setattr(binary, "gridding_forward", lambda _, *rest: kernel(context, *rest))


def test_a_launch_on_the_wrong_device_is_caught(simulated, monkeypatch):
    plant_context(monkeypatch, (0, 0, 1))
    with pytest.raises(simulated.LaunchFault, match="ran on cuda:0, not on cuda:1"):
        grid(cloud("cuda:1"))


def test_a_launch_on_stream_0_is_caught(simulated, monkeypatch):
    plant_context(monkeypatch, (0, 0, 1))
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(simulated.LaunchFault) as caught:
        grid(cloud())
    assert "ran on stream 0" in str(caught.value)


def test_a_launch_without_a_device_guard_is_caught(simulated, monkeypatch):
    points = cloud("cuda:1")
    monkeypatch.setattr(torch.cuda.device, "__enter__", lambda self: None)
    monkeypatch.setattr(torch.cuda.device, "__exit__", lambda self, *error: False)
    with pytest.raises(simulated.LaunchFault, match="memory of cuda:1 while cuda:0 is current"):
        grid(points)


HIDDEN_WAITS = {
    "item": lambda x: x.sum().item(),
    "if": lambda x: bool(x.any()),
    "mask": lambda x: x[x > 0],
    "to the host": lambda x: x.cpu(),
    "from the host": lambda x: x.new_tensor([1.0, 2.0]),
    "unique": torch.unique,
    "synchronize": lambda x: torch.cuda.current_stream().synchronize(),
}


@pytest.mark.parametrize("name", HIDDEN_WAITS)
def test_a_hidden_wait_is_counted_and_cannot_be_captured(simulated, name):
    def faulty(points):
        HIDDEN_WAITS[name](points)
        return grid(points)

    points, before = cloud().requires_grad_(), simulated.waits()
    faulty(points)
    assert simulated.waits() == before + 1
    with pytest.raises(RuntimeError, match="synchronizing"):
        without_synchronising(faulty, [points])
    with pytest.raises(RuntimeError, match="captur"):
        captured(faulty, [points.detach()], [cloud()])


def test_a_graph_does_its_work_at_the_replay_and_not_before():
    total, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += 1
    assert total.item() == 0
    graph.replay()
    graph.replay()
    assert total.item() == 2


def test_memory_that_a_graph_has_freed_can_be_used_again():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(2000):
            torch.empty(500, device="cuda")
    del graph
    # These lie across the graph's small blocks, and each view starts far inside one of them.
    clouds = [torch.full((2000, 1, 3), 0.25, device="cuda") for _ in range(200)]
    assert all(grid(points[-1:]).sum() == 1 for points in clouds)


def test_the_books_show_a_stream_that_has_not_waited(simulated):
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(first):
        torch.ones(3, device="cuda")
    assert not simulated.is_ordered_after(second, first)
    second.wait_stream(first)
    assert simulated.is_ordered_after(second, first)


RANK = """
import os, torch, gridkit
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
mass = gridkit.gridding(torch.full((1, 5, 3), 0.25, device=device), 4).sum()
print(f"{mass.item():.0f} on {mass.device}")
"""


def test_the_ranks_of_torchrun_get_the_devices(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    flags = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    result = python("-m", "torch.distributed.run", *flags, tmp_path / "rank.py")
    assert "5 on cuda:0" in result.stdout and "5 on cuda:1" in result.stdout, result.stderr


def test_a_program_under_compat_gets_the_devices(tmp_path):
    program = "import spconv.pytorch, torch; print(torch.ones(1).cuda(1).device)"
    (tmp_path / "program.py").write_text(program)
    result = python("-m", "gridkit.compat", tmp_path / "program.py")
    assert result.stdout == "cuda:1\n", result.stderr


def test_a_child_reads_cuda_visible_devices():
    count = "-c", "import torch; print(torch.cuda.device_count(), torch.cuda.is_available())"
    assert python(*count, env=os.environ | {"CUDA_VISIBLE_DEVICES": "1"}).stdout == "1 True\n"
    assert python(*count, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}).stdout == "0 False\n"


SKIPS = """
import pytest
from tests.support.helpers import MissingTool

@pytest.mark.gpu
def test_lacks_a_gpu():
    pytest.skip("no GPU")

def test_lacks_nvcc():
    raise MissingTool("no CUDA toolkit")

@pytest.mark.hardware
def test_needs_hardware():
    raise AssertionError
"""


def test_only_a_test_that_needs_hardware_may_skip(tmp_path):
    (tmp_path / "test_skips.py").write_text(SKIPS)
    flags = "-p", "tests.conftest", "-c", ROOT / "pyproject.toml", "-p", "no:cacheprovider", "-q"
    result = python("-m", "pytest", *flags, tmp_path / "test_skips.py")
    assert "2 failed, 1 skipped" in result.stdout
    assert result.stdout.count("This run allows no such skip") >= 2
    assert "SIMULATED, not hardware" in result.stdout
