"""Registers operators with torch's dispatcher, as torch.ops.gridkit.*."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from gridkit.native import arguments, shortcut, streams

_LIBRARY = torch.library.Library("gridkit", "FRAGMENT")
_DEFINED: list[str] = []


def save_tensors(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """Keeps the tensor arguments for the backward pass, and the others as `ctx.options`."""
    ctx.save_for_backward(*(arg for arg in inputs if isinstance(arg, torch.Tensor)))
    ctx.options = [arg for arg in inputs if not isinstance(arg, torch.Tensor)]


def _refusing_freed(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """FSDP frees a tensor's memory and leaves its shape, and neither torch nor a kernel notices."""

    def call(*args: Any) -> Any:
        for arg in args:
            # Such a tensor's address is its offset alone, so most need no second look.
            is_suspect = isinstance(arg, torch.Tensor) and arg.data_ptr() < 2**40
            if is_suspect and arg.untyped_storage().nbytes() == 0 and arg.numel():
                raise RuntimeError(
                    f"gridkit.{name}: expected tensors with memory, found one of {list(arg.shape)} "
                    "whose storage was freed.\nUnder FSDP, let each sharded module return its "
                    "tensors alone, or in tuples, dicts or dataclasses."
                )
        return kernel(*args)

    return call


def _for_cuda(name: str, kernel: Callable[..., Any], cached: bool) -> Callable[..., Any]:
    """The kernel, with the care that only a GPU needs. It runs in compiled graphs too."""
    schema = getattr(torch.ops.gridkit, name).default._schema
    names = [argument.name for argument in schema.arguments]

    def call(*args: Any) -> Any:
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        device = tensors[0].device
        for tensor in tensors:
            if tensor.device != device:
                given = zip(names, args, strict=False)  # torch leaves out trailing defaults.
                named = {key: value for key, value in given if isinstance(value, torch.Tensor)}
                arguments.same_device(name, **named)
        streams.acquire_all(tensors)
        result = kernel(*args)
        if cached:
            for tensor in result if isinstance(result, tuple) else [result]:
                streams.publish(tensor)
        return result

    return call


def _hidden_from_dynamo(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break, torch.compile would go on tracing inside the kernel's own Python."""
    disabled: Callable[..., Any] | None = None

    def call(*args: Any) -> Any:
        nonlocal disabled
        # Importing Dynamo takes a second, and without it nothing is traced.
        if "torch._dynamo" not in sys.modules:
            return kernel(*args)
        if torch.compiler.is_dynamo_compiling():  # It is looking at this very function.
            getattr(torch._dynamo, "skip_frame", torch._dynamo.graph_break)()
        if disabled is None:
            disabled = torch.compiler.disable(kernel)
        return disabled(*args)

    return call


def refuse_jit_trace(prefix: str) -> None:
    """For the operators whose names start so. A trace would record their sizes as constants."""

    def refuse(name: str, *args: Any) -> NoReturn:
        raise RuntimeError(
            f"gridkit.{name}: torch.jit.trace is not supported, as it would fix the sizes of this "
            "input in the graph.\nUse torch.export or torch.compile."
        )

    for name in _DEFINED:
        if name.startswith(prefix):
            _LIBRARY.impl(name, functools.partial(refuse, name), "Tracer")


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    setup: Callable[..., None] | None = None,
    *,
    waits: bool = False,
    reads_host: bool = False,
    cached: bool = False,
) -> Callable[..., Any]:
    """Returns a function to call in place of `torch.ops.gridkit.<name>`: see shortcut.py.

    Each keyword keeps the operator out of the CUDA graphs of torch.compile.

    `waits`: it may wait for the GPU, which a graph cannot. `reads_host`: it reads a tensor on the
    CPU, whose values a graph would fix. `cached`: its results outlive the step, and a graph's next
    replay would overwrite them.
    """
    name = schema.partition("(")[0]

    # Without a rule, torch would only warn and go on with a gradient of zero.
    def refuse(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise NotImplementedError(
            f"gridkit.{name} has no derivative. If it is an operator's gradient, that operator can "
            "be differentiated once.\nDetach the gradient, or drop create_graph=True."
        )

    tags = [torch.Tag.pt2_compliant_tag]
    if (waits or reads_host or cached) and hasattr(torch.Tag, "cudagraph_unsafe"):
        tags.append(torch.Tag.cudagraph_unsafe)
    _DEFINED.append(name)
    _LIBRARY.define(schema, tags=tuple(tags))
    kernel = _refusing_freed(name, kernel)
    on_cuda, backward = _for_cuda(name, kernel, cached), backward or refuse
    _LIBRARY.impl(name, _hidden_from_dynamo(kernel), "CPU")
    _LIBRARY.impl(name, _hidden_from_dynamo(on_cuda), "CUDA")
    torch.library.register_fake(f"gridkit::{name}", fake, lib=_LIBRARY)
    torch.library.register_autograd(f"gridkit::{name}", backward, setup_context=setup, lib=_LIBRARY)
    return shortcut.around(name, kernel, on_cuda, backward, setup)
