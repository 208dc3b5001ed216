"""Makes a cached tensor safe to read on any CUDA stream.

A program can order the tensors that it passes between streams, but not those that gridkit keeps out
of its sight. So whoever caches a tensor calls `publish`, and whoever reads it calls `acquire`.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

# The note is on the storage, which views and saved tensors share, and pickling leaves notes out.
_NOTE = "_gridkit_publication"


@dataclass
class _Publication:
    written: torch.cuda.Event
    readers: set[int]  # The streams that need not wait for it again.


def _is_on_a_gpu(value: object) -> bool:
    """Traced and fake tensors have no memory, and so no stream."""
    if not (isinstance(value, Tensor) and value.is_cuda):
        return False
    return not torch.compiler.is_compiling() and type(value) is Tensor


def capturing(device: torch.device) -> bool:
    """Whether work on this device is being recorded in a CUDA graph, and does not run yet."""
    if device.type != "cuda" or torch.compiler.is_compiling():
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def publish(tensor: Tensor) -> None:
    """Notes that the work queued so far on the current stream completes this tensor."""
    if not _is_on_a_gpu(tensor):
        return
    storage = tensor.untyped_storage()
    # An event that is recorded in a graph cannot be waited for outside it.
    if hasattr(storage, _NOTE) or capturing(tensor.device):
        return
    stream = torch.cuda.current_stream(tensor.device)
    setattr(storage, _NOTE, _Publication(stream.record_event(), {stream.cuda_stream}))


def current(index: int) -> int:
    """The handle of a GPU's current stream. torch.cuda.current_stream builds an object for it."""
    return torch._C._cuda_getCurrentRawStream(index)


def acquire(tensor: Tensor) -> Tensor:
    """If another stream published it, the current one waits for it and keeps its memory alive."""
    if _is_on_a_gpu(tensor):
        acquire_all([tensor])
    return tensor


def acquire_all(tensors: Iterable[Tensor]) -> None:
    """The same for tensors that are known to be in a GPU's memory, as a kernel's are."""
    for tensor in tensors:
        publication: _Publication | None = getattr(tensor.untyped_storage(), _NOTE, None)
        if publication is None or current(tensor.get_device()) in publication.readers:
            continue
        # A graph may not wait for work outside it, and torch.cuda.graph begins by finishing it all.
        if not capturing(tensor.device):
            stream = torch.cuda.current_stream(tensor.device)
            stream.wait_event(publication.written)
            tensor.record_stream(stream)
            publication.readers.add(stream.cuda_stream)
