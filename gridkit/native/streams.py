"""Makes a cached tensor safe to read on any CUDA stream.

A program can order the tensors that it passes between streams, but not those that gridkit keeps out
of its sight. So whoever caches a tensor calls `publish`, and whoever reads it calls `acquire`.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

# The note is on the storage, which views and saved tensors share, and pickling leaves notes out.
NOTE = "_gridkit_publication"


@dataclass
class _Publication:
    written: torch.cuda.Event
    readers: set[int]  # The streams that need not wait for it again.


def capturing(device: torch.device) -> bool:
    """Whether work on this device is being recorded in a CUDA graph, and does not run yet."""
    if device.type != "cuda" or torch.compiler.is_compiling():
        return False
    if device.index == torch._C._cuda_getDevice():  # Switching takes far longer than asking.
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


@functools.lru_cache
def _stream(index: int, handle: int) -> torch.cuda.Stream:
    """A GPU's current stream, which has that handle. torch is slow to make the object."""
    return torch.cuda.current_stream(index)


def publish(*tensors: Tensor) -> None:
    """Notes that the work queued so far on the current stream completes these tensors."""
    first = tensors[0]
    # Traced and fake tensors have no memory, and so no stream.
    if type(first) is not Tensor or not first.is_cuda or torch.compiler.is_compiling():
        return
    # An event that is recorded in a graph cannot be waited for outside it.
    if hasattr(first.untyped_storage(), NOTE) or capturing(first.device):
        return
    index = first.get_device()
    handle = torch._C._cuda_getCurrentRawStream(index)
    written = _stream(index, handle).record_event()
    for tensor in tensors:
        setattr(tensor.untyped_storage(), NOTE, _Publication(written, {handle}))


def acquire(tensor: Tensor) -> Tensor:
    """If another stream published it, the current one waits for it and keeps its memory alive."""
    if type(tensor) is not Tensor or not tensor.is_cuda or torch.compiler.is_compiling():
        return tensor
    publication: _Publication | None = getattr(tensor.untyped_storage(), NOTE, None)
    if publication is None:
        return tensor
    index = tensor.get_device()
    handle = torch._C._cuda_getCurrentRawStream(index)
    # A graph may not wait for work outside it, and torch.cuda.graph begins by finishing it all.
    if handle not in publication.readers and not capturing(tensor.device):
        stream = _stream(index, handle)
        stream.wait_event(publication.written)
        tensor.record_stream(stream)
        publication.readers.add(handle)
    return tensor
