"""Runs an operator on copies of its inputs, and compares two such runs."""

import contextlib
import copy
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from gridkit.testing._layouts import Layout, contiguous
from gridkit.toolchain import poisoning
from gridkit.toolchain.difference import Difference

Results = dict[str, Tensor]  # By names such as "result", "result 1" and "gradient 0".
_GRADIENT = "gradient"
NO_DERIVATIVE = re.compile("derivative for .* is not implemented|no autograd formula")
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def is_gradient(name: str) -> bool:
    return name.startswith(_GRADIENT)


def tensors_in(value: object) -> list[Tensor]:
    found = []
    for leaf in pytree.tree_leaves(value):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            found += tensors_in([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
    return found


def copy_of(module: torch.nn.Module) -> torch.nn.Module:
    # deepcopy refuses computed tensors, such as the weight that weight_norm keeps.
    copied = {}
    for part in module.modules():
        for value in vars(part).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                copied[id(value)] = value.detach().clone()
    return copy.deepcopy(module, memo=copied)


def prepare(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    device: torch.device | str | None = None,
    layout: Layout = contiguous,
    dtype: torch.dtype | None = None,
) -> tuple[Callable[..., Any], list[Any]]:
    """Copies, of a module too, so that no run changes what the next one gets."""

    def leaf(tensor: Tensor) -> Tensor:
        moved = tensor.detach().to(
            device=device, dtype=dtype if tensor.is_floating_point() else None
        )
        laid_out = layout(moved) if moved.layout == torch.strided else moved.clone()
        return laid_out.requires_grad_(tensor.requires_grad)

    if isinstance(function, torch.nn.Module):
        function = copy_of(function).to(device=device, dtype=dtype)
    return function, pytree.tree_map_only(Tensor, leaf, list(inputs))


def _gradients(outputs: list[Tensor], leaves: Results, layout: Layout) -> Results:
    if not (outputs and leaves):
        return {}
    # With 8 bits of precision, so that every dtype and TF32 hold them exactly.
    random = torch.Generator("cpu").manual_seed(1)
    drawn = [torch.randn(out.shape, generator=random, device="cpu").bfloat16() for out in outputs]
    seeds = [layout(values.to(out)) for values, out in zip(drawn, outputs, strict=True)]
    try:
        found = torch.autograd.grad(outputs, list(leaves.values()), seeds, allow_unused=True)
    except RuntimeError as error:
        if NO_DERIVATIVE.search(str(error)):
            return {}
        raise
    return {n: g.to_dense().cpu() for n, g in zip(leaves, found, strict=True) if g is not None}


def run(
    function: Callable[..., Any], args: Sequence[Any], gradient_layout: Layout = contiguous
) -> Results:
    """The results, and the gradients for a seeded gradient of them, on the CPU."""
    wanted = {f"{_GRADIENT} {n}": x for n, x in enumerate(tensors_in(args)) if x.requires_grad}
    with poisoning.poisoned():
        returned = function(*args)
        if isinstance(returned, int | float):
            returned = torch.tensor(returned, device="cpu")
        outputs = tensors_in(returned)
        results = {}
        for n, out in enumerate(outputs):
            name = "result" if n == 0 else f"result {n}"
            results[name] = out.detach().to_dense().to("cpu", copy=True)
        differentiable = [out for out in outputs if out.requires_grad]
        gradients = _gradients(differentiable, wanted, gradient_layout)
    return results | gradients


def evaluate(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    device: torch.device | str | None = None,
    layout: Layout = contiguous,
) -> Results:
    return run(*prepare(function, inputs, device, layout), layout)


def as_array(tensor: Tensor) -> Any:
    tensor = tensor.detach().cpu().resolve_conj()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    widened = tensor.double() if tensor.is_floating_point() else tensor.long()
    return widened.resolve_neg().numpy()


def dtype_name(tensor: Tensor) -> str:
    dtype = tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype
    return str(dtype).removeprefix("torch.")


# For operators whose algorithm is not known, and may change with the layout or the device.
ROUNDING = {"float64": 1e-8, "float32": 2e-4, "float16": 2e-2, "bfloat16": 1e-1}


def largest(tensor: Tensor) -> float:
    values = torch.from_numpy(as_array(tensor)).abs()
    return float(values[values.isfinite()].max()) if values.isfinite().any() else 0.0


def beyond_rounding(
    name: str, found: Tensor, expected: Tensor, tolerance: float, scale: float = 0
) -> Difference:
    """The error is relative to the largest value, or to `scale`. NaN agrees with NaN."""
    if found.shape != expected.shape:
        shapes = f"{list(found.shape)}, not {list(expected.shape)}"
        return Difference(torch.inf, tolerance, f"{name} has shape {shapes}")
    if found.numel() == 0:
        return Difference(0.0, tolerance)
    ours, theirs = (torch.from_numpy(as_array(tensor)) for tensor in (found, expected))
    errors = (ours - theirs).abs().double() / (max(largest(expected), scale) or 1.0)
    if not (ours.is_floating_point() or theirs.is_floating_point()):
        errors = torch.full_like(errors, torch.inf)
    same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    errors = torch.where(same, 0.0, errors.nan_to_num(torch.inf, torch.inf))
    at: tuple[int, ...] = ()
    if errors.dim() > 0:
        at = tuple(int(i) for i in torch.unravel_index(errors.argmax(), errors.shape))
    worst = f"{name} at {list(at)} is {ours[at].item():.7g}, expected {theirs[at].item():.7g}"
    return Difference(float(errors[at]), tolerance, worst)


def rounding_of(*tensors: Tensor) -> float:
    """That of the least precise."""
    return max((ROUNDING.get(dtype_name(tensor), 0.0) for tensor in tensors), default=0.0)


@contextlib.contextmanager
def deterministic(warn_only: bool = False) -> Iterator[None]:
    enabled = torch.are_deterministic_algorithms_enabled()
    warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warned)
