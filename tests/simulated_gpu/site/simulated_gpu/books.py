"""What tests can ask the simulated GPU. The `simulated` fixture gives them this module."""

import torch

from simulated_gpu import backend, kernels

LaunchFault = kernels.LaunchFault


def lose_context():
    """As a kernel's wild write does, it makes every later wait for the GPU raise."""

    def synchronize():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    torch._C._cuda_synchronize = synchronize


def waits():
    """How often the host has waited for a GPU."""
    return backend.waits()


def launches():
    """How many kernels and memsets gridkit's binary has queued."""
    return kernels.launches


def operators():
    """How many of torch's operators have queued work. Views and allocations queue none."""
    return backend.operators()


def _awaited(stream, other):
    return backend.awaited(*((s.device_index, s.stream_id) for s in (stream, other)))


def position(stream):
    """How much work has been queued on a stream."""
    return _awaited(stream, stream)


def has_waited_for(stream, other, position):
    """Whether `other` is certain to reach that position before more work on `stream` starts."""
    return _awaited(stream, other) >= position


def is_ordered_after(stream, other):
    return has_waited_for(stream, other, position(other))


def streams_keeping(tensor):
    """The handles of the streams that record_stream was told of."""
    block = backend.block_at(tensor.untyped_storage().data_ptr())
    return block.kept_for if block else set()
