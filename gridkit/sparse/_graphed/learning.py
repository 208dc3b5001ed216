"""Watches eager calls, and chooses a capacity for each size that changes.

Every capacity is a prime that divides no size which the function used. So a tensor's shape alone
tells which of its axes are rows, and whose, wherever the tensor came from.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from gridkit.sparse._graphed import packing
from gridkit.sparse._graphed.packing import Packed

_HEADROOM, _LEAST_SPARE = 1.25, 64
# If so many replays in a row would all fit in half the room, the graph is recorded again.
_REVIEW_AFTER = 256

_LEVELS = [f"gridkit::sparse_{name}" for name in ("distinct", "voxels", "reach", "parents")]
Axis = tuple[int, int]  # The number of an input tensor, and one of its axes.


class Source(NamedTuple):
    """What a number of rows comes from: an operator, or some axes of the inputs."""

    name: str
    watched: int  # The count in the eager call.
    capacity: int = 0


class Lesson(NamedTuple):
    inputs: list[list[Axis]]  # Those that change, and have always been equal. Each is a source.
    sources: list[Source]
    answers: list[object]  # What Python has read from the GPU, in order.


def selecting_masks(name: str, args: Sequence[Any]) -> list[Tensor]:
    """Those by which an operator chooses rows."""
    if name == "aten::nonzero":
        return [args[0]] if args[0].is_cuda else []
    if name != "aten::index":
        return []
    return [t for t in args[1] if t is not None and t.is_cuda and t.dtype == torch.bool]


def is_a_question(name: str, args: Sequence[Any]) -> bool:
    """Whether Python reads a yes or a no from the GPU, as for `torch.equal` or `if mask.any()`."""
    if name == "aten::_local_scalar_dense":
        return bool(args[0].is_cuda and args[0].dtype == torch.bool)
    return name == "aten::equal" and args[0].is_cuda


class _Watcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.sources: list[Source] = []
        self.answers: list[object] = []
        self.sizes: set[int] = set()
        self.has_parameters = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        for leaf in pytree.tree_leaves((args, kwargs, result)):
            if isinstance(leaf, Tensor):
                self.sizes.update(leaf.shape)
                self.has_parameters |= leaf.requires_grad
            elif isinstance(leaf, int):
                self.sizes.add(abs(leaf))
        name = op._schema.name
        if name in _LEVELS and args[0].is_cuda:
            sites = result if isinstance(result, Tensor) else result[0]
            self.sources.append(Source(name, len(sites)))
        elif name == "gridkit::sparse_batch" and args[0].is_cuda:
            self.answers.append(len(result))
        elif is_a_question(name, args):
            self.answers.append(result)
        for mask in selecting_masks(name, args):
            self.sources.append(Source("a mask", int(mask.count_nonzero())))
        return result


def _capacity(peak: int, taken: set[int]) -> int:
    def suits(number: int) -> bool:
        is_prime = all(number % factor for factor in range(2, math.isqrt(number) + 1))
        return is_prime and all(size % number for size in taken if size)

    return next(filter(suits, itertools.count(int(peak * _HEADROOM) + _LEAST_SPARE)))


class Learner:
    def __init__(self, given: Packed) -> None:
        self._first_sizes = self._sizes(given)
        self._groups: dict[Axis, int] = dict.fromkeys(self._first_sizes, 0)
        self._changing: set[Axis] = set()
        self._calls = 0
        self._peaks: dict[object, int] = {}
        self._keys: list[list[object]] = []  # For each source, its entries in the peaks.
        self._recent: list[int] = []
        self._replays = 0
        self.has_parameters = False

    @staticmethod
    def _sizes(given: Packed) -> dict[Axis, int]:
        tensors = enumerate(given.tensors)
        return {(n, axis): size for n, t in tensors for axis, size in enumerate(t.shape)}

    def _changing_inputs(self, sizes: dict[Axis, int]) -> list[list[Axis]]:
        """A size that has never changed, such as that of a pose, needs no spare rows."""
        numbers: dict[tuple[int, int], int] = {}
        for axis, size in sizes.items():
            self._groups[axis] = numbers.setdefault((self._groups[axis], size), len(numbers))
            if size != self._first_sizes[axis]:
                self._changing.add(axis)
        groups: dict[int, list[Axis]] = {}
        for axis in sorted(self._changing):
            groups.setdefault(self._groups[axis], []).append(axis)
        return list(groups.values())

    def watch(self, function: Callable[..., Any], given: Packed) -> tuple[Packed, Lesson | None]:
        """Calls it. There is no lesson from the first call, which cannot tell what changes."""
        with _Watcher() as watcher:
            result = packing.call(function, given)
        self._calls += 1
        self.has_parameters = watcher.has_parameters
        sizes = self._sizes(given)
        inputs = self._changing_inputs(sizes)
        sources = [Source("an input", sizes[axes[0]]) for axes in inputs] + watcher.sources
        self._keys = [list(axes) for axes in inputs]
        self._keys += [[(source.name, at)] for at, source in enumerate(watcher.sources)]
        seen = [
            *sizes.items(),
            *((k[0], s.watched) for k, s in zip(self._keys, sources, strict=True)),
        ]
        for key, count in seen:
            self._peaks[key] = max(self._peaks.get(key, 0), count)
        self._recent, self._replays = [0] * len(sources), 0
        if self._calls == 1:
            return result, None
        taken = watcher.sizes | set(sizes.values())
        for at, keys in enumerate(self._keys):
            taken.add(capacity := _capacity(self._peaks[keys[0]], taken))
            sources[at] = sources[at]._replace(capacity=capacity)
        return result, Lesson(inputs, sources, watcher.answers)

    def has_shrunk(self, counts: Sequence[int]) -> bool:
        """Takes a replay's counts. One huge cloud should not slow all the later ones."""
        self._recent = list(map(max, self._recent, counts))
        self._replays += 1
        if self._replays % _REVIEW_AFTER:
            return False
        recent = dict(zip(map(tuple, self._keys), self._recent, strict=True))
        self._recent = [0] * len(counts)
        if all(self._peaks[keys[0]] <= 2 * most + _LEAST_SPARE for keys, most in recent.items()):
            return False
        self._peaks = {key: most for keys, most in recent.items() for key in keys}
        return True
