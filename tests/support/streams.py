"""Ways to call a function on a GPU that show whether it respects the current stream."""

import warnings

import torch

from gridkit.testing import _gpu_checks


def filled_late(function, inputs):
    function(*inputs)  # Loading a kernel may wait for the whole device, which would hide a fault.
    return _gpu_checks.filled_late(function, inputs)


@torch.no_grad()
def captured(function, placeholders, inputs):
    function(*placeholders)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*placeholders)
    for to, source in zip(placeholders, inputs, strict=True):
        to.copy_(source)
    graph.replay()
    return result.clone()


def without_synchronising(function, inputs):
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = function(*inputs)
        result.backward(torch.ones_like(result))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return result


def waits_in(function, *args):
    """How often a call waits for the GPU, as torch reports it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)
