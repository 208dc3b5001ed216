import weakref

import pytest
import torch

from gridkit.native import memory
from tests.support.streams import waits_in

VALUES = (0.1, 0.0, -3.0)


def test_nothing_keeps_a_constant(real_device):
    """So none stays in a CUDA graph's pool, is shared between streams, or piles up."""
    made = memory.constant(VALUES, torch.float64, real_device)
    assert (tuple(made.tolist()), made.device) == (VALUES, real_device)
    storage = weakref.ref(made.untyped_storage())
    del made
    assert storage() is None


@pytest.mark.gpu
def test_new_values_do_not_wait_for_the_gpu():
    assert waits_in(memory.constant, (0.37, 41.0), torch.float32, torch.device("cuda", 0)) == 0


@pytest.mark.gpu
def test_each_replay_of_a_graph_writes_its_constants():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        made = memory.constant((0.7, 0.0, -5.0), torch.float64, torch.device("cuda", 0))
    for _ in range(2):
        made.fill_(9)
        graph.replay()
        assert made.tolist() == [0.7, 0, -5]
