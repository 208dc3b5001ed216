"""Ways to call a function on a GPU that show whether it respects the current stream."""

import torch


def filled_late(function, inputs):
    function(*inputs)  # Loading a kernel may wait for the whole device, which would hide a fault.
    late = [torch.zeros_like(x) for x in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
        torch.cuda._sleep(100_000_000)
        for to, source in zip(late, inputs, strict=True):
            to.copy_(source)
        result = function(*late)
    torch.cuda.synchronize()
    return result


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
