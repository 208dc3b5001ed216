"""Runs an operator on copies of its inputs, and names what it computed."""

import contextlib
import copy
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from gridkit.base import poisoning
from gridkit.testing._layouts import Layout, contiguous

Results = dict[str, Tensor]  # By names such as "result", "argument 1" and "gradient 0".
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


@dataclasses.dataclass
class Returned:
    """What an operator returned, and by name the arguments that it was meant to write to."""

    value: object
    written: Results


def held_by(value: object, depth: int = 4) -> list[Tensor]:
    """Also in the attributes of objects, and in containers that torch does not know."""
    found = []
    for leaf in pytree.tree_leaves(value):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif depth and not (callable(leaf) or isinstance(leaf, ModuleType | np.ndarray | str)):
            slots = [vars(kind).get("__slots__", ()) for kind in type(leaf).__mro__]
            names = [name for each in slots for name in ([each] if isinstance(each, str) else each)]
            parts = [getattr(leaf, name, None) for name in names]
            parts += getattr(leaf, "__dict__", {}).values()
            parts += leaf.values() if isinstance(leaf, Mapping) else ()
            parts += leaf if isinstance(leaf, list | tuple) else ()
            found += held_by(parts, depth - 1)
    return found


def outputs_in(returned: object) -> Results:
    """Every output by name. Python's numbers and NumPy's arrays follow the tensors."""
    if isinstance(returned, Returned):
        return outputs_in(returned.value) | returned.written
    outputs = held_by(returned)
    for leaf in pytree.tree_leaves(returned):
        if isinstance(leaf, int | float | complex | np.generic | np.ndarray):
            array = np.array(leaf)
            if array.dtype.kind in "bifc":
                outputs.append(torch.from_numpy(array))
    return {f"result {n}" if n else "result": out for n, out in enumerate(outputs)}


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
    function: Callable[..., Any],
    args: Sequence[Any],
    gradient_layout: Layout = contiguous,
    module: torch.nn.Module | None = None,
    meanwhile: Callable[[], object] = lambda: None,
) -> Results:
    """The results, and the gradients for a seeded gradient of them, on the CPU.

    With `module`, also its parameters' gradients and its buffers. `meanwhile` is called between the
    forward pass and the first look at its results.
    """
    leaves = {f"{_GRADIENT} {n}": x for n, x in enumerate(tensors_in(args))}
    if module is not None:
        leaves |= {f"{_GRADIENT} of {name}": x for name, x in module.named_parameters()}
    wanted = {name: x for name, x in leaves.items() if x.requires_grad}
    with poisoning.poisoned():
        outputs = outputs_in(function(*args))
        meanwhile()
        differentiable = [out for out in outputs.values() if out.requires_grad]
        if module is not None:
            outputs |= {f"buffer {name}": x for name, x in module.named_buffers()}
        results = {name: x.detach().to_dense().to("cpu", copy=True) for name, x in outputs.items()}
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
    return widened.numpy(force=True)


def dtype_name(tensor: Tensor) -> str:
    dtype = tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype
    return str(dtype).removeprefix("torch.")


@contextlib.contextmanager
def deterministic(warn_only: bool = False) -> Iterator[None]:
    enabled = torch.are_deterministic_algorithms_enabled()
    warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warned)
