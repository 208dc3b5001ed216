"""One CUDA graph for a function whose clouds change in size. See docs/graphed.md.

A graph has fixed shapes, so every changing size gets a *capacity*, and the rows beyond its true
*count* are *spare*. The counts stay on the GPU until the replay has ended. The parts are:

    packing    takes arguments and results apart into tensors and the rest
    writes     hands the caller what the function has changed in its copy of the arguments
    learning   watches eager calls, and chooses the capacities
    rows       the capacities and the counts of one run, and what must hold of them
    operators  gridkit's operators on spare rows, without their waits
    rowwise    which of torch's operators can run on spare rows, and `indexing` those with indices
    padded     runs the function under those rules, and `counts` guards the sizes that Python reads
    recording  captures that run, and replays it
    reach      finds the Python state that the run read, and `snapshot` tells if that has changed
"""

import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from gridkit.native import arguments
from gridkit.sparse._graphed import packing
from gridkit.sparse._graphed.learning import Learner
from gridkit.sparse._graphed.packing import Packed
from gridkit.sparse._graphed.recording import Miss, Recording

_MOST_GRAPHS = 4
_MOST_WASTED = 3  # Graphs in a row that a change has spoilt before their first replay.
_FOR_INFERENCE = (
    "graphed: expected inference, found {}.\nTo train, call the function itself. Otherwise detach "
    "the tensor, or use torch.no_grad()."
)


class _NoGradient(torch.autograd.Function):
    """Marks a result that would have a gradient, so that no backward pass silently ends at it."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, anchor: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> NoReturn:
        raise RuntimeError(_FOR_INFERENCE.format("a backward pass through its result"))


def _settings() -> tuple[object, ...]:
    """Those of torch's that decide which kernels a function runs."""
    matmul = torch.backends.cuda.matmul
    return (
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        getattr(matmul, "fp32_precision", None) or matmul.allow_tf32,
        torch.are_deterministic_algorithms_enabled(),
    )


class _Variant:
    """The calls whose arguments differ only in their tensors' values and sizes."""

    def __init__(self, function: Callable[..., Any], given: Packed) -> None:
        self.function, self.learner = function, Learner(given)
        self.recording: Recording | None = None
        self.misses = self.wasted = 0
        self.patience = 2  # The misses in a row for which the graph is kept.

    def replayed(self, given: Packed) -> Packed | None:
        if self.recording is None:
            return None
        result = self.recording.replay(given)
        if isinstance(result, Packed):
            self.misses = self.wasted = 0
            if self.learner.has_shrunk(self.recording.last_counts):
                self.recording = None
            return result
        self.misses += 1
        if result is Miss.CHANGED:
            change, self.recording = self.recording.change, None
            self.wasted += 1
            if self.wasted == _MOST_WASTED + 1:  # The first may have served.
                warnings.warn(
                    f"graphed: expected a function whose state stays the same, found that {change} "
                    "changes between calls, each of which records a new graph.\nPass whatever "
                    "changes as a tensor on the GPU, or copy it into one in place.",
                    stacklevel=3,
                )
        elif result is Miss.OUTDATED:
            self.recording = None
        elif self.misses > self.patience:  # The function has taken another way for good.
            self.recording, self.misses, self.patience = None, 0, 2 * self.patience
        return None

    def eager(self, given: Packed) -> Packed:
        """The result, or the error that the function raises. It records a graph if it can."""
        if self.recording is not None:
            return packing.call(self.function, given)
        result, lesson = self.learner.watch(self.function, given)
        if lesson is not None:
            self.recording = Recording(self.function, given, lesson)
        return result


class Graphed:
    """What `graphed` returns. `replays` counts the calls that a graph has served."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.replays = function, 0
        self._variants: OrderedDict[object, _Variant] = OrderedDict()
        self._lock = threading.Lock()  # A graph has one set of inputs and outputs.

    def __reduce__(self) -> tuple[Any, ...]:
        return graphed, (self.function,)

    def _variant(self, given: Packed) -> _Variant:
        key = given.signature(), _settings()
        if key not in self._variants:
            self._variants[key] = _Variant(self.function, given)
        self._variants.move_to_end(key)
        if len(self._variants) > _MOST_GRAPHS:
            self._variants.popitem(last=False)
            warnings.warn(
                f"graphed: expected at most {_MOST_GRAPHS} kinds of call, found more, which run "
                "without a graph.\nPass whatever changes as a tensor on the GPU, and leave out "
                "what the function does not read, such as a scan's name.",
                stacklevel=3,
            )
        return self._variants[key]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A compiler or a mode, such as that of an outer `graphed`, has to see the function itself.
        is_watched = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack()
        if is_watched or not torch.cuda.is_initialized():
            return self.function(*args, **kwargs)
        given = packing.pack((args, kwargs))
        if not given.tensors:
            return self.function(*args, **kwargs)
        wants_gradient = torch.is_grad_enabled()
        if wants_gradient and any(tensor.requires_grad for tensor in given.tensors):
            raise RuntimeError(_FOR_INFERENCE.format("an argument that requires a gradient"))
        if len({tensor.device for tensor in given.tensors}) > 1:
            arguments.same_device(
                "graphed", **{f"tensor {n}": t for n, t in enumerate(given.tensors)}
            )
        with self._lock:
            variant = self._variant(given)
            result = variant.replayed(given)
            self.replays += result is not None
            result = result or variant.eager(given)
        if wants_gradient and variant.learner.has_parameters:
            result = _without_backward(result, given)
        return packing.deliver(result, args, kwargs)


def _without_backward(result: Packed, given: Packed) -> Packed:
    anchor, inputs = torch.empty(0, requires_grad=True), set(map(id, given.tensors))
    tensors = [
        _NoGradient.apply(t, anchor) if t.is_floating_point() and id(t) not in inputs else t
        for t in result.tensors
    ]
    return result._replace(tensors=tensors)


def graphed(function: Callable[..., Any]) -> Graphed:
    """Runs a network's inference as one CUDA graph, on clouds of any size.

    The first two calls run as usual, and show the sizes. Each later one is one replay and one wait,
    with voxels, maps and layers. A cloud that outgrows the graph runs as usual too, and gets a
    larger one. If no argument is on a GPU, the function is simply called.

    Code that would see the graph's spare rows raises RuntimeError with its line.

    Args:
        function: A module or any function. Its arguments and results may be tensors, sparse tensors
            of gridkit or of a drop-in, plain values, and containers or dataclasses of those.

    Returns:
        A callable with the same arguments and results. Its `replays` counts the calls that a graph
        has served.

    Examples:
        >>> model = sparse.Conv3d(1, 4, 3).eval()
        >>> fast = sparse.graphed(lambda points: model(sparse.voxelize(points, 1.0)[0]).features)
        >>> with torch.no_grad():
        ...     fast(torch.eye(3)).shape
        torch.Size([3, 4])
    """
    if not callable(function):
        raise TypeError(
            f"graphed: expected a module or a function, found {type(function).__name__}.\n"
            "Write fast = sparse.graphed(model), and then call fast(points)."
        )
    return Graphed(function)
