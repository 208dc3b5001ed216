"""Supplies the functions that a CUDA build has in torch._C, so that torch.cuda runs as it is."""

import os
import types
import uuid
from dataclasses import dataclass

import torch

from simulated_gpu import backend, streams

_MEMORY = 8 << 30
_forked_after_start = False


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    major: int
    minor: int
    uuid: uuid.UUID
    total_memory: int = _MEMORY
    multi_processor_count: int = 108
    warp_size: int = 32
    regs_per_multiprocessor: int = 65536
    max_threads_per_multi_processor: int = 2048
    gcnArchName: str = ""


def _properties(index):
    major, minor = divmod(int(os.environ["FAKE_GPU_0"]), 10)
    return DeviceProperties(os.environ["FAKE_NAME"], major, minor, uuid.UUID(int=index))


def _note_fork():
    global _forked_after_start
    _forked_after_start = True


def _start():
    if backend.device_count() == 0:
        raise RuntimeError("No CUDA GPUs are available")
    os.register_at_fork(after_in_child=_note_fork)
    torch.cuda._get_device_properties = _properties
    generators = [torch.Generator(f"cuda:{index}") for index in range(backend.device_count())]
    for index, generator in enumerate(generators):
        backend.set_default_generator(index, generator._cdata)
    torch.cuda.default_generators = tuple(generators)


def _exchange_device(index):
    if index < 0:
        return -1
    torch.cuda._lazy_init()
    before = backend.current_device()
    backend.set_device(index)
    return before


def _set_stream(stream_id, device_index, device_type):
    backend.set_device(device_index)
    backend.set_stream((device_index, stream_id))


def _memory_statistics(index):
    counts = {"current": backend.bytes_held(index), "peak": backend.peak_bytes(index)}
    return {"allocated_bytes": {"all": counts}, "reserved_bytes": {"all": counts}}


def _free_and_total_memory(index):
    return _MEMORY - backend.bytes_held(index), _MEMORY


def supply(native):
    """Before torch.cuda is imported. Dynamo refuses one function object under two names."""
    supplied = {
        "_has_cuda": True,
        "_cudart": types.SimpleNamespace(cudaMemGetInfo=_free_and_total_memory),
        "_CudaDeviceProperties": DeviceProperties,
        "_CudaStreamBase": streams.StreamBase,
        "_CudaEventBase": streams.EventBase,
        "_CUDAGraph": streams.GraphBase,
        "_graph_pool_handle": streams.new_pool,
        "_cuda_init": _start,
        "_cuda_isInBadFork": lambda: _forked_after_start,
        "_cuda_getArchFlags": lambda: f"sm_{os.environ['FAKE_GPU_0']}",
        "_cuda_getDeviceCount": backend.device_count,
        "_cuda_getDevice": backend.current_device,
        "_cuda_setDevice": backend.set_device,
        "_cuda_exchangeDevice": _exchange_device,
        "_cuda_maybeExchangeDevice": lambda index: _exchange_device(index),
        "_cuda_hasPrimaryContext": lambda index: torch.cuda.is_initialized(),
        "_cuda_getCurrentRawStream": backend.current_stream,
        "_cuda_getCurrentStream": lambda index: (
            backend.current_stream(index),
            index,
            streams.CUDA,
        ),
        "_cuda_getDefaultStream": lambda index: (0, index, streams.CUDA),
        "_cuda_setStream": _set_stream,
        "_cuda_isCurrentStreamCapturing": backend.is_capturing,
        "_cuda_synchronize": backend.synchronize,
        "_cuda_get_sync_debug_mode": backend.debug_mode,
        "_cuda_set_sync_debug_mode": backend.set_debug_mode,
        "_cuda_memoryStats": _memory_statistics,
        "_cuda_resetPeakMemoryStats": backend.reset_peak,
        # Work takes no time, and nothing is cached.
        "_cuda_sleep": lambda cycles: None,
        "_cuda_emptyCache": lambda: None,
        "_host_emptyCache": lambda: None,
        "_cuda_clearCublasWorkspaces": lambda: None,
        "_set_cached_tensors_enabled": lambda enabled: None,
    }
    vars(native).update(supplied)
    for function in vars(backend).values():  # Or they would pass for a program's own extension.
        if isinstance(function, types.BuiltinFunctionType):
            function.__module__ = native.__name__
    # torch.compiler.reset imports this name.
    vars(native).setdefault("_cuda_CUDAAllocator_AllocatorState", type("AllocatorState", (), {}))


def _new_storage(cls, *args, **options):
    """torch's own constructor asks for the real CUDA allocator. Pickle and deepcopy call it."""
    device = torch.device(options.get("device") or "cpu")
    if device.type != "cuda" or (args and not isinstance(args[0], int)):
        return torch._C.StorageBase.__new__(cls, *args, **options)
    with torch.utils._python_dispatch._disable_current_modes():
        return torch.empty(args or (0,), dtype=torch.uint8, device=device).untyped_storage()


def finish(_):
    """After torch is imported."""
    torch.version.cuda = torch.version.cuda or "13.0"
    torch.UntypedStorage.__new__ = _new_storage
