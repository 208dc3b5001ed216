"""Puts an operator of gridkit through the checks of gridkit.testing, with its own tolerances."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gridkit.reference.compare import Difference
from gridkit.testing._check_op import CHECKS
from gridkit.testing._subject import Skip, Subject


@dataclass(frozen=True)
class Sample:
    native: Callable[..., Tensor]
    twin: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]  # On the CPU. Those that require a gradient have it compared.


def measure(sample: Sample, gpu: torch.device | None) -> Iterator[Difference]:
    """A GPU against the CPU, or without one the CPU against the twin."""
    twin = None if gpu else sample.twin
    subject = Subject(sample.native, sample.inputs, twin, gpu=gpu, strict=True)
    for check in ("values", "layout", "repeat") if gpu else ("values", "layout"):
        for trial in CHECKS[check](subject):
            try:
                yield from trial.differences()
            except Skip:
                continue
