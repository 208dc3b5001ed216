"""Puts an operator of gridkit through the checks of gridkit.testing, with its own tolerances."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gridkit.base.difference import Difference
from gridkit.build.check.compare import compare
from gridkit.testing._check_op import CHECKS
from gridkit.testing._runs import Results, as_array, dtype_name
from gridkit.testing._subject import Skip, Subject, wrong


@dataclass(frozen=True)
class Sample:
    native: Callable[..., Tensor]
    twin: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]  # On the CPU. Those that require a gradient have it compared.


def differences(found: Results, expected: Results) -> Iterator[Difference]:
    """Within the tolerances of gridkit's own kernels."""
    for name, wanted in expected.items():
        if name not in found:
            yield wrong(f"{name} is missing")
        elif found[name].dtype != wanted.dtype:
            yield wrong(f"{name} is {found[name].dtype}, not {wanted.dtype}")
        else:
            ours, theirs = as_array(found[name]), as_array(wanted)
            yield compare(f"{name} at ", ours, theirs, dtype_name(wanted))


class _OwnOperator(Subject):
    def compare(
        self, found: Results, expected: Results, precision: str | None = None
    ) -> Iterator[Difference]:
        return differences(found, expected)


def measure(sample: Sample, gpu: torch.device | None) -> Iterator[Difference]:
    """A GPU against the CPU, or without one the CPU against the twin."""
    twin = None if gpu else sample.twin
    subject = _OwnOperator(sample.native, sample.inputs, twin, gpu=gpu, strict=True)
    checks = ("values", "layout", "repeat") if gpu else ("values", "layout")
    for check in checks:
        for trial in CHECKS[check](subject):
            try:
                yield from trial.differences()
            except Skip:
                continue
