"""Runs gridkit's CUDA kernels in the emulator, and holds each launch to CUDA's rules.

The installed cuda.so is still read and judged against the GPU. Only its code is replaced.
"""

import ctypes
import functools
import sys
import threading
import types

from simulated_gpu.imports import BACKEND, part

launches = 0
_this_thread = threading.local()


class LaunchFault(BaseException):
    """Not an Exception, so that no handler for a failed kernel can hide it."""


@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_size_t)
def _observe(device, stream):
    """The emulator calls this for each kernel and each memset that it is given."""
    vars(_this_thread).setdefault("queued", []).append((device, stream))


def _is_tensor(value):
    return hasattr(value, "data_ptr")


def _by_address(value):
    """An array as (address, dtype, shape), which keeps no memory alive. Nor does a graph."""
    tensor = getattr(value, "tensor", value)  # Of a Strided.
    if not _is_tensor(tensor):
        return value
    code = sys.modules["gridkit.native.launch"].DTYPE_CODES.get(tensor.dtype)
    return tensor.data_ptr(), code, tensor.shape


def _run(kernel, context, given):
    """Returns the device and the stream of each piece of work that the kernel queued."""
    _this_thread.queued = []
    kernel(context, given)
    return _this_thread.queued


def _replay(name, kernel, context, given, blocks):
    if any(block.freed for block in blocks):
        raise LaunchFault(f"A graph replays {name} on memory that has been freed.")
    _run(kernel, context, given)


def _check_and_run(name, kernel, context, given):
    global launches
    backend = sys.modules.get(BACKEND)
    # The binding would make these copies, at addresses that could not be seen here.
    given = {key: v.contiguous() if _is_tensor(v) else v for key, v in given.items()}
    raw = {key: _by_address(value) for key, value in given.items()}
    # An empty array has no address.
    addresses = [value[0] for value in raw.values() if isinstance(value, tuple) and value[0]]
    blocks = [backend.block_at(address) for address in addresses] if backend else []
    if not backend or (addresses and _allocated.issuperset(addresses)):
        _run(kernel, context, given)  # The self-test of an install, which uses no torch.
        return
    device = backend.current_device()
    stream = backend.current_stream(device)
    for block in blocks:
        if block is None or block.device != device:
            owner = "the host" if block is None else f"cuda:{block.device}"
            raise LaunchFault(f"{name} got memory of {owner} while cuda:{device} is current.")
    backend.queue(functools.partial(_replay, name, kernel, context, raw, blocks))
    for used_device, used_stream in _run(kernel, context, given):
        launches += 1
        if used_device != device:
            raise LaunchFault(f"{name} ran on cuda:{used_device}, not on cuda:{device}.")
        if used_stream != stream:
            raise LaunchFault(f"{name} ran on stream {used_stream}, not on the current {stream}.")


_allocated = set()  # Addresses that came from the binary itself, and not from torch.


def _as_cuda_binary(emulator):
    def allocate(context, size):
        address = emulator.allocate(context, size)
        _allocated.add(address)
        return address

    def release(context, address):
        _allocated.discard(address)
        emulator.release(context, address)

    checked = {
        name: functools.partial(_check_and_run, name, getattr(emulator, name))
        for name in emulator.KERNELS
    }
    replaced = {"BACKEND": "cuda", "allocate": allocate, "release": release, **checked}
    return types.SimpleNamespace(**vars(emulator) | replaced)


def emulate_cuda_binary(binaries):
    load_file = binaries.load_file

    def load_or_emulate(path):
        if path.name != "cuda.so":
            return load_file(path)
        emulator = load_file(part("emulator"))
        ctypes.CDLL(str(part("emulator"))).emulator_observe(_observe)
        return _as_cuda_binary(emulator)

    binaries.load_file = load_or_emulate
