"""Gives a kernel to each checker, at several scales."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from detection.kernels import Fault, Kernel
from gridkit.testing import CrossCheckError, check_op, cross_check

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
# The checks that find most come first, as the first failure ends a case.
_CHECKS = (
    "inputs_unchanged",
    "gradient",
    "layout",
    "repeat",
    "dtype",
    "values",
    "autocast",
    "empty",
)


@dataclass(frozen=True)
class Scale:
    inputs: float
    gain: float  # The kernel multiplies its results by this.

    def __str__(self) -> str:
        return f"inputs {self.inputs:g}, gain {self.gain:g}"


SCALES = (Scale(1, 1), Scale(1e-6, 1), Scale(1e4, 1), Scale(1, 1e-6), Scale(1e-2, 1e4))


def _inputs(kernel: Kernel, scale: Scale, seed: int) -> list[Tensor]:
    random = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=random) * scale.inputs for shape in kernel.shapes]


def _amplified(results: Any, gain: float) -> tuple[Any, ...]:
    def times_gain(x: Tensor | None) -> Tensor | None:
        if x is None or not x.is_floating_point() or gain == 1:
            return x
        # In place where autograd allows, or a fault in where a result lives would be mended.
        return x * gain if x.requires_grad else x.mul_(gain)

    return tuple(map(times_gain, results if isinstance(results, tuple) else (results,)))


def _operator(fault: Fault, gain: float, only_float32: bool) -> Callable[..., Any]:
    def forward(*inputs: Tensor) -> tuple[Any, ...]:
        dtypes = {x.dtype for x in inputs}
        if only_float32 and dtypes != {torch.float32}:
            raise TypeError(f"expected float32, found {dtypes}")
        if inputs[0].numel() == 0:  # An empty input is no fault's subject.
            raise ValueError("expected at least one row")
        with torch.autocast("cpu", enabled=False):
            return _amplified(fault.kernel(inputs[0].dtype).forward(*inputs), gain)

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Tensor) -> Any:
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx: Any, gradient: Tensor) -> Any:
            inputs = ctx.saved_tensors
            backward = fault.kernel(inputs[0].dtype).backward
            assert backward is not None
            with torch.autocast("cpu", enabled=False):
                return _amplified(backward(gradient, *inputs), gain)

    return Function.apply if fault.sound.backward else forward


def given_to_check_op(fault: Fault, scale: Scale, only_float32: bool, seed: int) -> tuple[str, str]:
    """The first failure without a reference, and the first with one. Each is "" if it passes."""
    sound = fault.sound
    inputs = [x.requires_grad_(bool(sound.backward)) for x in _inputs(sound, scale, seed)]
    operator = _operator(fault, scale.gain, only_float32)

    def reference(*given: Tensor) -> tuple[Any, ...]:
        return _amplified(sound.forward(*given), scale.gain)

    def failure(check: str, reference: Callable[..., Any] | None = None) -> str:
        report = check_op(operator, inputs, reference, checks=check, mutates=sound.mutates)
        # Alone, a check may have nothing to try, which is no fault of the kernel.
        failures = [f for f in report.failures if f.case != "any trial"]
        return next((f"{f.check}, {f.case}: {f.detail}" for f in failures), "")

    alone = next(filter(None, map(failure, _CHECKS)), "")
    return alone, alone or failure("values", reference)


_passes: list[Callable[..., Any]] = []  # The faulty one and the sound one of the case in hand.


def _is_plain(x: Tensor) -> bool:
    return x.is_contiguous() and not x.storage_offset()


@torch.library.custom_op("planted::kernel", mutates_args=["inputs"])
def _kernel(inputs: list[Tensor]) -> list[Tensor]:
    """The faulty pass stands for a GPU's kernel: cross_check's plain copies get the sound one."""
    return _passes[all(map(_is_plain, inputs))](*inputs)  # type: ignore[no-any-return]


def _views(inputs: list[Tensor]) -> Iterator[list[Tensor]]:
    """Of a wider tensor: some of its columns, every second element, and that transposed."""

    def columns(x: Tensor) -> Tensor:
        return torch.cat([x.new_ones(1, *x.shape), x[None]], -1)[0, ..., x.shape[-1] :]

    def alternate(x: Tensor) -> Tensor:
        return torch.stack([-x, x], -1)[..., 1]

    def transposed(x: Tensor) -> Tensor:
        return alternate(x.transpose(0, -1)).transpose(0, -1)

    yield [transposed(inputs[0]), *map(alternate, inputs[1:])]
    yield [columns(x) if x.dim() else alternate(x) for x in inputs]


def _differ(found: list[Tensor], expected: list[Tensor]) -> bool:
    return len(found) != len(expected) or any(
        x.dtype != y.dtype or x.shape != y.shape or not torch.allclose(x, y, 0, 0, equal_nan=True)
        for x, y in zip(found, expected, strict=True)
    )


def given_to_cross_check(fault: Fault, scale: Scale, dtype: torch.dtype, seed: int) -> bool | None:
    """Whether it raises. None if the fault changed no bit of a result or an argument."""
    inputs = [x.to(dtype) for x in _inputs(fault.sound, scale, seed)]
    if fault.backward:
        shape, random = fault.sound.forward(*inputs).shape, torch.Generator().manual_seed(seed + 99)
        inputs.insert(0, torch.randn(shape, generator=random).to(dtype))
    showed = False

    def computed(kernel: Kernel, given: Any) -> list[Tensor]:
        chosen = kernel.backward if fault.backward else kernel.forward
        assert chosen is not None
        results = _amplified(chosen(*given), scale.gain)
        return [x.clone() for x in results if x is not None]

    def faulty(*given: Tensor) -> list[Tensor]:
        nonlocal showed
        copies = [_like(x) for x in given]
        expected, found = computed(fault.sound, copies), computed(fault.kernel(dtype), given)
        showed |= _differ([*found, *given], [*expected, *copies])
        return found

    _passes[:] = faulty, lambda *given: computed(fault.sound, given)
    for views in _views(inputs):
        try:
            with tempfile.TemporaryDirectory() as folder, cross_check(folder):
                _kernel(views)
        except CrossCheckError:
            return True
        if showed:
            return False
    return None


def _like(x: Tensor) -> Tensor:
    """With the same strides, so that the sound pass rounds as the faulty one does."""
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x)
