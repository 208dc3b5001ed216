"""Captures a padded run as a CUDA graph, and replays it on new arguments."""

import enum
import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from gridkit.sparse._graphed import padded
from gridkit.sparse._graphed.learning import Lesson
from gridkit.sparse._graphed.packing import Packed
from gridkit.sparse._graphed.refusals import Refusal
from gridkit.sparse._graphed.rows import Ledger

_TABLES = "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"


class Miss(enum.Enum):
    """Why a replay has no result."""

    OUTDATED = "there is too little room, or the model has changed"
    UNUSUAL = "the input is bad, or leads the function another way"


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, as cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


class _Snapshot:
    """Tells whether a module was changed, as by `train`, `half`, a new weight or a new hook."""

    def __init__(self, surroundings: padded.Surroundings) -> None:
        modules = {inner for module in surroundings.modules for inner in module.modules()}
        self._tables = [vars(module) for module in modules]
        self._tables += [getattr(module, name) for module in modules for name in _TABLES]
        self._values = list(self._current())
        self._numbers = [
            (module, name, value)
            for module in modules
            for name, value in vars(module).items()
            if isinstance(value, int | float)
        ]
        self._tensors = list(surroundings.tensors.values())
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        # So a replay may start before `holds` is asked, and that takes none of the GPU's time.
        self._memory = [tensor.untyped_storage() for tensor in self._tensors]

    def _current(self) -> Iterable[object]:
        return itertools.chain.from_iterable(map(operator.methodcaller("values"), self._tables))

    def refuse_changed_numbers(self) -> None:
        """A replay runs no Python, so a module's count of its calls would stand still."""
        for module, name, value in self._numbers:
            if repr(getattr(module, name, None)) != repr(value):
                where, advice = f"{type(module).__name__}.{name}", "Keep it outside the function."
                raise RuntimeError(*Refusal("a number that each call changes", advice, where).args)

    def holds(self) -> bool:
        values = list(self._current())
        is_same = len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        return is_same and list(map(Tensor.data_ptr, self._tensors)) == self._addresses


class Recording:
    def __init__(self, function: Callable[..., Any], given: Packed, lesson: Lesson) -> None:
        self._device, self._changing = given.tensors[0].device, lesson.inputs
        self._capacities = [source.capacity for source in lesson.sources]
        self._shapes = [list(tensor.shape) for tensor in given.tensors]
        for axes, capacity in zip(lesson.inputs, self._capacities, strict=False):
            for number, axis in axes:
                self._shapes[number][axis] = capacity
        self.last_counts: list[int] = []
        self._stream = torch.cuda.current_stream(self._device)
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.device(self._device):
            self._inputs = list(map(Tensor.new_zeros, given.tensors, self._shapes))
            self._counts = torch.zeros(len(lesson.inputs), dtype=torch.int64, device=self._device)
            self._load(given)
            self._capture(function, given._replace(tensors=self._inputs), lesson)

    def _capture(self, function: Callable[..., Any], inputs: Packed, lesson: Lesson) -> None:
        self._surroundings, side = padded.Surroundings(self._device), _side_stream(self._device)
        # The rehearsal finds what is refused, and lets every library load its kernels.
        side.wait_stream(self._stream)
        try:
            with torch.cuda.stream(side):
                padded.run(function, inputs, Ledger(lesson, self._counts), self._surroundings)
        finally:
            self._stream.wait_stream(side)
        self._surroundings.end_rehearsal()
        self._graph, rehearsed = torch.cuda.CUDAGraph(), _Snapshot(self._surroundings)
        # Other threads, such as a DataLoader's, may go on using the GPU.
        with torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
            ledger = Ledger(lesson, self._counts)
            self._result = padded.run(function, inputs, ledger, self._surroundings)
            self._report = ledger.report(self._device)
        rehearsed.refuse_changed_numbers()
        self._snapshot = _Snapshot(self._surroundings)
        self._conditions, self._count_places = ledger.conditions, ledger.count_places
        self._capacities = [rows.capacity for rows in ledger.rows]
        self._cuts = [self._cuts_of(ledger, tensor) for tensor in self._result.tensors]
        self._passed_on = {id(tensor): number for number, tensor in enumerate(self._inputs)}

    @staticmethod
    def _cuts_of(ledger: Ledger, tensor: Tensor) -> list[tuple[int, int, int]]:
        """For each axis of rows: the axis, the source of its count, and a row's entries."""
        sizes = [(axis, size, ledger.of_size(size)) for axis, size in enumerate(tensor.shape)]
        return [(axis, rows.number, size // rows.capacity) for axis, size, rows in sizes if rows]

    def _load(self, given: Packed) -> bool:
        """Copies the arguments in, if they fit."""
        expected, counts = [list(shape) for shape in self._shapes], []
        for axes, capacity in zip(self._changing, self._capacities, strict=False):
            counts.append(count := given.tensors[axes[0][0]].shape[axes[0][1]])
            for number, axis in axes:
                expected[number][axis] = min(count, capacity)
        if expected != [list(tensor.shape) for tensor in given.tensors]:
            return False
        for room, tensor in zip(self._inputs, given.tensors, strict=True):
            room.as_strided(tensor.shape, room.stride()).copy_(tensor.detach())
        for at, count in enumerate(counts):
            self._counts[at].fill_(count)
        return True

    def replay(self, given: Packed) -> Packed | Miss:
        """The results are copies, cut to their true sizes."""
        stream = torch.cuda.current_stream(self._device)
        if stream != self._stream:  # The last call's results may not have been copied out yet.
            stream.wait_stream(self._stream)
            self._stream = stream
        if not self._load(given):
            return Miss.OUTDATED
        with torch.cuda.device(self._device):
            self._graph.replay()
        is_current = self._snapshot.holds()
        report = self._report.tolist()
        counts = self.last_counts = [report[place] for place in self._count_places]
        if not is_current or any(map(operator.gt, counts, self._capacities)):
            return Miss.OUTDATED
        if not all(condition(report, counts) for condition in self._conditions):
            return Miss.UNUSUAL
        results = []
        for tensor, cuts in zip(self._result.tensors, self._cuts, strict=True):
            if id(tensor) in self._passed_on:
                results.append(given.tensors[self._passed_on[id(tensor)]])
                continue
            for axis, source, factor in cuts:
                tensor = tensor.narrow(axis, 0, counts[source] * factor)
            results.append(tensor.clone())
        return self._result._replace(tensors=results, counts=counts)
