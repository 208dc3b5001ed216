"""Kernel calls that would take many minutes, and a program that interrupts each."""

import math
import mmap
import signal
import threading
import warnings

import torch
from torch.utils.data import DataLoader

import gridkit
from gridkit.native.launch import launch

MANY = 10**12


def zeros(*shape, dtype=torch.float32):
    """A mapping that cannot be written takes no memory, however long it is."""
    size = math.prod(shape) * dtype.itemsize
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return torch.frombuffer(pages, dtype=dtype).view(shape)


def gridding():
    gridkit.gridding(zeros(1, MANY, 3), 4)


def splat():
    gridkit.splat(zeros(1, MANY, 3), zeros(1, MANY, 1), 4)


def sampling_gradient():
    points, gradient = zeros(1, MANY // 8, 3), zeros(1, MANY // 8, 8, 1)
    torch.ops.gridkit.cubic_feature_sampling_backward(points, gradient, 4, 1)


def chamfer():
    """All of a sphere is about equally near its middle, so no search can skip any of it."""
    sphere = torch.nn.functional.normalize(torch.randn(1, 2_000_000, 3), dim=2)
    gridkit.chamfer_distance(sphere / 10**4, sphere)


def convolution():
    offsets, rows, channels = 2**16, 256, 2**15
    launch(
        "conv_forward",
        features=zeros(1, channels),
        weight=zeros(offsets, channels, 64),
        strides=[channels * 64, 64, 1],
        bias=None,
        table=zeros(offsets, rows, dtype=torch.int32),
        order=torch.arange(rows, dtype=torch.int32),
        plan=None,
        **dict.fromkeys(["mean", "variance", "gain", "shift", "residual"]),
        eps=0.0,
        relu=False,
        out=torch.empty(rows, 64),
    )


def weight_gradient():
    rows = 2**30
    launch(
        "conv_weight_gradient",
        features=zeros(1, 512),
        grad_out=zeros(rows, 512),
        table=zeros(2, rows, dtype=torch.int32),
        order=zeros(rows, dtype=torch.int32),
        pairs=None,
        plan=[0, 1, False, False],
        out=torch.empty(2, 512, 512),
    )


def coordinate_check():
    coords, verdict = zeros(MANY, 4, dtype=torch.int32), torch.empty(2, dtype=torch.int64)
    bounds = {"low": [0] * 4, "high": [0] * 4}
    launch("check_sites", coords=coords, **bounds, distinct=False, copy=None, verdict=verdict)


def uneven_sums():
    """The calling thread takes the short list, and then has only to wait for the other."""
    launch(
        "gather_rows",
        values=zeros(1, 2**20),
        sources=torch.tensor([-1, 0]).repeat_interleave(2**20),
        each=2**20,
        weights=None,
        divisors=None,
        out=torch.empty(2, 2**20),
    )


def backward():
    leaf = torch.ones(1, requires_grad=True)
    leaf.register_hook(lambda _: gridding())
    (leaf * 2).backward()


def is_stopped(call, error=KeyboardInterrupt, patience=0):
    """The handler raises once it has let `patience` signals pass inside a kernel."""
    passed = []

    def handler(_, frame):
        if frame.f_code is launch.__code__:
            signal.setitimer(signal.ITIMER_REAL, 0)
            if len(passed) == patience:
                raise error
            passed.append(gridkit.gridding(torch.full((1, 9000, 3), 0.5), 4).max())
        signal.setitimer(signal.ITIMER_REAL, 0.05)

    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    try:
        call()
    except error:
        return passed == [9000] * patience
    return False


class OwnError(ValueError):
    """It must not be taken for a kernel's complaint about its arguments."""


class InWorker:
    def __len__(self):
        return 1

    def __getitem__(self, _):
        return is_stopped(gridding)


CALLS = (
    gridding,
    splat,
    sampling_gradient,
    chamfer,
    convolution,
    weight_gradient,
    coordinate_check,
    uneven_sums,
    backward,
)

if __name__ == "__main__":
    gridkit.gridding(torch.rand(1, 5, 3), 4)  # Loads the binary.
    for threads in (1, 2):
        torch.set_num_threads(threads)
        for call in CALLS:
            print(call.__name__, threads, is_stopped(call), flush=True)
        print("patient", threads, is_stopped(splat, OwnError, patience=1), flush=True)
    loader = DataLoader(InWorker(), None, num_workers=1, multiprocessing_context="fork")
    print("worker", *loader, flush=True)
    # A signal is not for this thread's kernel, which still runs when Python exits.
    other = threading.Thread(target=gridding, daemon=True)
    other.start()
    print("beside a thread", is_stopped(splat, patience=1) and other.is_alive(), flush=True)
