"""Runs gridkit's CUDA kernels in the emulator, and holds each launch to CUDA's rules.

The installed cuda.so is still read and judged against the GPU. Only its code is replaced.
"""

import ctypes
import functools
import sys
import threading
import types
from typing import NamedTuple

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


class _Array(NamedTuple):
    """As the binding takes one. It keeps no memory alive, and nor does a graph."""

    address: int
    dtype: int
    shape: tuple


def _by_address(value):
    tensor = value[0] if isinstance(value, tuple) and value else value
    if not _is_tensor(tensor):
        return value
    code = sys.modules["gridkit.native.launch"].DTYPE_CODES.get(tensor.dtype)
    return _Array(tensor.data_ptr(), code, tensor.shape)


def _run(kernel, *arguments):
    """Returns the device and the stream of each piece of work that the kernel queued."""
    _this_thread.queued = []
    kernel(*arguments)
    return _this_thread.queued


def _replay(name, kernel, context, given, workspaces, blocks):
    if any(block.freed for block in blocks):
        raise LaunchFault(f"A graph replays {name} on memory that has been freed.")
    waiting = list(workspaces)
    _run(kernel, context, given, lambda like, size: waiting.pop(0))


def _check_and_run(name, kernel, context, given, workspace):
    global launches
    backend = sys.modules.get(BACKEND)
    # The binding would make these copies, at addresses that could not be seen here.
    given = {key: v.contiguous() if _is_tensor(v) else v for key, v in given.items()}
    raw = {key: _by_address(value) for key, value in given.items()}
    arrays = [value for value in raw.values() if isinstance(value, _Array)]
    if not arrays:  # The self-test of an install, which uses no torch.
        _run(kernel, context, given, workspace)
        return
    device = backend.current_device()
    stream = backend.current_stream(device)
    blocks, workspaces = [], []

    def note(array):
        if not array.address:  # An empty array has none.
            return
        blocks.append(block := backend.block_at(array.address))
        if block is None or block.device != device:
            owner = "the host" if block is None else f"cuda:{block.device}"
            raise LaunchFault(f"{name} got memory of {owner} while cuda:{device} is current.")

    def noted_workspace(like, size):
        made = workspace(like, size)
        workspaces.append(_by_address(made))
        note(workspaces[-1])
        return made

    for array in arrays:
        note(array)
    queued = _run(kernel, context, given, noted_workspace)
    backend.queue(functools.partial(_replay, name, kernel, context, raw, workspaces, blocks))
    for used_device, used_stream in queued:
        launches += 1
        if used_device != device:
            raise LaunchFault(f"{name} ran on cuda:{used_device}, not on cuda:{device}.")
        if used_stream != stream:
            raise LaunchFault(f"{name} ran on stream {used_stream}, not on the current {stream}.")


def _as_cuda_binary(emulator):
    checked = {
        name: functools.partial(_check_and_run, name, getattr(emulator, name))
        for name in emulator.KERNELS
    }
    replaced = {"BACKEND": "cuda", **checked}
    return types.SimpleNamespace(**vars(emulator) | replaced)


def emulate_cuda_binary(loader):
    load_file = loader.load_file

    def load_or_emulate(path):
        if path.name != "cuda.so":
            return load_file(path)
        emulator = load_file(part("emulator"))
        ctypes.CDLL(str(part("emulator"))).emulator_observe(_observe)
        return _as_cuda_binary(emulator)

    loader.load_file = load_or_emulate
