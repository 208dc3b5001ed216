"""Captures a padded run as a CUDA graph, and replays it on new arguments."""

import enum
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gridkit.sparse._graphed import padded
from gridkit.sparse._graphed.learning import Lesson
from gridkit.sparse._graphed.packing import Packed
from gridkit.sparse._graphed.reach import Reach
from gridkit.sparse._graphed.rows import Ledger
from gridkit.sparse._graphed.snapshot import Snapshot


class Miss(enum.Enum):
    """Why a replay has no result."""

    OUTDATED = "there is too little room"
    CHANGED = "something that the function reads has changed"
    UNUSUAL = "the input is bad, or leads the function another way"


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, as cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


class Recording:
    def __init__(self, function: Callable[..., Any], given: Packed, lesson: Lesson) -> None:
        self._device, self._changing = given.tensors[0].device, lesson.inputs
        self._capacities = [source.capacity for source in lesson.sources]
        self._shapes = [list(tensor.shape) for tensor in given.tensors]
        for axes, capacity in zip(lesson.inputs, self._capacities, strict=False):
            for number, axis in axes:
                self._shapes[number][axis] = capacity
        self.last_counts: list[int] = []
        self.change: str | None = None  # What has made a replay miss with CHANGED.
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
        roots, trace = (function, *inputs.objects), self._surroundings.trace
        self._graph, rehearsed = torch.cuda.CUDAGraph(), Snapshot(Reach(roots, trace))
        rehearsed.refuse_kept_arguments(self._inputs)
        # Other threads, such as a DataLoader's, may go on using the GPU.
        with torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
            ledger = Ledger(lesson, self._counts)
            self._result = padded.run(function, inputs, ledger, self._surroundings)
            self._report = ledger.report(self._device)
        rehearsed.refuse_changes(self._surroundings.tensors)
        self._snapshot = Snapshot(Reach(roots, trace))
        self._snapshot.allow_rewrites_since(rehearsed)
        self._read = list(self._surroundings.tensors.values())
        self._addresses = list(map(Tensor.data_ptr, self._read))
        # Held, so that no other tensor can come to have one of these addresses.
        self._memory = [tensor.untyped_storage() for tensor in self._read]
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
        if list(map(Tensor.data_ptr, self._read)) != self._addresses:
            self.change = "the memory of a weight or of another tensor"
            return Miss.CHANGED
        if not self._load(given):
            return Miss.OUTDATED
        with torch.cuda.device(self._device):
            self._graph.replay()
        # Its memory is in place, so even a stale graph does no harm. The GPU works meanwhile.
        self.change = self._snapshot.change()
        report = self._report.tolist()
        if self.change is not None:
            return Miss.CHANGED
        counts = self.last_counts = [report[place] for place in self._count_places]
        if any(map(operator.gt, counts, self._capacities)):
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
