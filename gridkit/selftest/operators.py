"""Runs an operator forward and backward through torch, and compares two such runs."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gridkit.native import memory
from gridkit.selftest.compare import Difference, compare


@dataclass(frozen=True)
class Sample:
    native: Callable[..., Tensor]
    twin: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]  # On the CPU. Those that require a gradient have it compared.


def strided(tensor: Tensor) -> Tensor:
    """The same values with the axes reversed in memory, gaps between them, and an offset."""
    axes = list(reversed(range(tensor.dim())))
    storage = tensor.new_zeros(*tensor.permute(axes).shape, 2)
    return storage[..., 1].permute(axes).copy_(tensor)


def evaluate(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    device: torch.device | str = "cpu",
    layout: Callable[[Tensor], Tensor] = Tensor.contiguous,
) -> dict[str, Tensor]:
    """The result, and the gradients for a seeded gradient of the result."""
    leaves = [layout(x.detach().to(device)).requires_grad_(x.requires_grad) for x in inputs]
    wanted = {f"gradient {n}": leaf for n, leaf in enumerate(leaves) if leaf.requires_grad}
    with memory.poisoned():
        results = {"result": (result := function(*leaves))}
        if wanted:
            seeded = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
            # With 8 bits of precision, so that TF32 holds it exactly.
            gradient = layout(seeded.bfloat16().to(device, result.dtype))
            gradients = torch.autograd.grad(result, list(wanted.values()), gradient)
            results |= zip(wanted, gradients, strict=True)
    return {name: value.detach().cpu() for name, value in results.items()}


def differences(found: dict[str, Tensor], expected: dict[str, Tensor]) -> Iterator[Difference]:
    for name, wanted in expected.items():
        if found[name].dtype != wanted.dtype:
            yield Difference(torch.inf, 0, f"{name} is {found[name].dtype}, not {wanted.dtype}")
        else:
            arrays = (value.detach().cpu().double().numpy() for value in (found[name], wanted))
            dtype = str(wanted.dtype).removeprefix("torch.")
            yield compare(f"{name} at ", next(arrays), next(arrays), dtype)


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


def against_twin(sample: Sample) -> Iterator[Difference]:
    expected = evaluate(sample.twin, sample.inputs)
    for layout in (Tensor.contiguous, strided):
        yield from differences(evaluate(sample.native, sample.inputs, "cpu", layout), expected)


def against_cpu(sample: Sample, device: torch.device) -> Iterator[Difference]:
    expected = evaluate(sample.native, sample.inputs)
    for layout in (Tensor.contiguous, strided):
        yield from differences(evaluate(sample.native, sample.inputs, device, layout), expected)
    with deterministic():
        yield from differences(evaluate(sample.native, sample.inputs, device), expected)
